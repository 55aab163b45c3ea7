"""Files to TRL's dataset types; templates, masks and the collator."""
