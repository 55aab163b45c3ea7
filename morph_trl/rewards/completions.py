"""The text of a completion, and the columns that go with it."""

from collections.abc import Iterator, Sequence
from typing import Any

from morph_trl.errors import MorphError

Completion = str | Sequence[dict[str, Any]]


def text_of(completion: Completion | None) -> str:
    """A plain completion as it is; of a conversational one, the assistant's last message."""
    if completion is None:
        return ""
    if isinstance(completion, str):
        return completion
    messages: Any = completion
    if not isinstance(messages, list | tuple) or not all(isinstance(message, dict) for message in messages):
        raise MorphError(f"A completion must be text or a list of messages, not {completion!r:.60}.")
    replies = [message.get("content") for message in messages if message.get("role", "assistant") == "assistant"]
    content = replies[-1] if replies else ""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def rows_of(completions: Sequence[Completion], **columns: Sequence[Any] | None) -> Iterator[tuple[Any, ...]]:
    """Each completion's text with its value from every column. A column that is None gives None throughout."""
    if isinstance(completions, str):
        raise MorphError("`completions` must be a list, with one completion a row.")
    for name, column in columns.items():
        if column is not None and (isinstance(column, str | int | float) or len(column) != len(completions)):
            raise MorphError(f"`{name}` must be a list with one value for each of the {len(completions)} completions.")
    filled = [[None] * len(completions) if column is None else column for column in columns.values()]
    return zip(map(text_of, completions), *filled, strict=True)
