"""A price on tool calls, so that a model learns to call only when the answer needs it."""

from collections.abc import Sequence

from morph_trl.rewards.completions import Completion

CALL_COST = 0.25


def tool_call_penalty(completions: Sequence[Completion], **_: object) -> list[float]:
    """Subtract 0.25 for each tool call. Use it beside a reward for the answer; `reward_weights` scales it.

    Args:
        completions: Conversational completions. A plain one has no calls.
    """
    turns = ([] if isinstance(completion, str) else completion for completion in completions)
    return [0.0 - CALL_COST * sum(len(turn.get("tool_calls") or ()) for turn in own) for own in turns]
