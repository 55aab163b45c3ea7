"""Generation, grading, confidence intervals and preference mining."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from morph_trl.feature import FUNCTIONS

if TYPE_CHECKING:
    from morph_trl.evaluation.callback import EvaluationCallback
    from morph_trl.evaluation.judge import judge_reward
    from morph_trl.evaluation.mining import mine
    from morph_trl.evaluation.modules import Bleu, Chrf
    from morph_trl.evaluation.results import Evaluation, compare
    from morph_trl.evaluation.running import evaluate

# Imported on first use: plain training needs none of them, and `morph-trl score` must not load torch.
_LAZY = {
    "Bleu": "morph_trl.evaluation.modules:Bleu",
    "Chrf": "morph_trl.evaluation.modules:Chrf",
    "Evaluation": "morph_trl.evaluation.results:Evaluation",
    "EvaluationCallback": "morph_trl.evaluation.callback:EvaluationCallback",
    "compare": "morph_trl.evaluation.results:compare",
    "evaluate": "morph_trl.evaluation.running:evaluate",
    "judge_reward": "morph_trl.evaluation.judge:judge_reward",
    "mine": "morph_trl.evaluation.mining:mine",
    "verifier_reward": FUNCTIONS["verifier_reward"],
}
__all__ = [
    "Bleu",
    "Chrf",
    "Evaluation",
    "EvaluationCallback",
    "compare",
    "evaluate",
    "judge_reward",
    "mine",
    "verifier_reward",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(_LAZY[name])
