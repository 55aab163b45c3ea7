"""Costs to use beside a reward for the answer. `reward_weights` scales them."""

from collections.abc import Sequence

from morph_trl.rewards.completions import Completion

CALL_COST = TRUNCATION_COST = 0.25


def tool_call_penalty(completions: Sequence[Completion], **_: object) -> list[float]:
    """Subtract 0.25 for each tool call. A model then learns to call only when the answer needs it.

    Args:
        completions: Conversational completions. A plain one has no calls.
    """
    turns = ([] if isinstance(completion, str) else completion for completion in completions)
    return [0.0 - CALL_COST * sum(len(turn.get("tool_calls") or ()) for turn in own) for own in turns]


def truncation_penalty(completions: Sequence[Completion], finished: Sequence[bool], **_: object) -> list[float]:
    """Subtract 0.25 from a completion that was cut off. Without it, a model can unlearn stopping after its answer.

    Args:
        completions: Plain or conversational completions.
        finished: Whether each ended with a stop token. `MorphGRPOTrainer` passes it.
    """
    return [0.0 if ended else -TRUNCATION_COST for _, ended in zip(completions, finished, strict=True)]
