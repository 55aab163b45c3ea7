"""Generating, scoring, intervals and pair mining."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from morph_trl.evaluation.mining import mine
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.evaluation.running import evaluate

if TYPE_CHECKING:
    from morph_trl.evaluation.callback import EvaluationCallback

__all__ = ["Evaluation", "EvaluationCallback", "compare", "evaluate", "mine"]


def __getattr__(name: str) -> Any:
    # Imported on first use: the callback needs torch, and `morph-trl score` does not.
    if name != "EvaluationCallback":
        raise AttributeError(f"module 'morph_trl.evaluation' has no attribute {name!r}")
    return import_module("morph_trl.evaluation.callback").EvaluationCallback
