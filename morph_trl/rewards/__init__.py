"""Reward functions with TRL's signature. They take plain or conversational completions and never import torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from morph_trl.rewards.answers import answer_reward
    from morph_trl.rewards.keywords import keyword_reward, keyword_reward_v2
    from morph_trl.rewards.overlap import chrf_reward
    from morph_trl.rewards.penalties import tool_call_penalty, truncation_penalty

__all__ = [
    "answer_reward",
    "chrf_reward",
    "keyword_reward",
    "keyword_reward_v2",
    "tool_call_penalty",
    "truncation_penalty",
]
# Imported on first use, so that importing `rewards.completions` does not load the graders and sacrebleu.
_MODULES = {
    "answer_reward": "answers",
    "chrf_reward": "overlap",
    "keyword_reward": "keywords",
    "keyword_reward_v2": "keywords",
    "tool_call_penalty": "penalties",
    "truncation_penalty": "penalties",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
