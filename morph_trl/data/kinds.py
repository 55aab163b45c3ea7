"""TRL's dataset types, told apart by their columns."""

from collections.abc import Iterable


def kind_of(column_names: Iterable[str] | None) -> str | None:
    """One of "preference", "unpaired", "prompt_completion", "messages", "prompt" and "text", or None.

    "unpaired" is prompt, completion and label. Conversations and texts keep their kind when they have a label.
    """
    columns = set(column_names or ())
    if {"chosen", "rejected"} <= columns:
        return "preference"
    if {"prompt", "completion"} <= columns:
        return "unpaired" if "label" in columns else "prompt_completion"
    return next((name for name in ("messages", "prompt", "text") if name in columns), None)
