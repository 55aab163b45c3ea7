"""What a row brings beside its text: a document, images or videos."""
