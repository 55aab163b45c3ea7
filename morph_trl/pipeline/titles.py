"""What the log, the closing table and the report call a pipeline's steps: "GRPO", "after GRPO"."""

from collections import Counter

from morph_trl.methods import METHODS
from morph_trl.pipeline.rounds import ROUNDS
from morph_trl.pipeline.spec import Step

_KINDS = {"mine": "mining", "prune": "pruning", "distill": "distillation"}


def step_titles(steps: list[Step]) -> dict[str, str]:
    """By step name. Steps that would have the same title get their stage numbers too."""
    others = [step for step in steps if step.kind != "eval"]
    titles = _numbered({step.name: _action(step, steps) for step in others})
    evaluations = {}
    for step in (step for step in steps if step.kind == "eval"):
        model = f"after {titles[step.source]}" if step.source in titles else "at the start"
        if step.round:
            evaluations[step.name] = f"validation {model}"
        else:
            evaluations[step.name] = model if step.label == step.kind else f"{step.label} ({model})"
    return titles | _numbered(evaluations)


def _action(step: Step, steps: list[Step]) -> str:
    kind = step.kind.upper() if step.kind in METHODS and len(step.kind) <= 4 else _KINDS.get(step.kind, step.kind)
    if step.round:
        return f"{kind} round {step.round.number}"
    if step.kind == ROUNDS:
        method = next(part.kind for part in steps if part.makes_model and part.round and part.round.block == step.name)
        kind = f"{method.upper()} rounds"
    return kind if step.label == step.kind else f"{kind} '{step.label}'"


def _numbered(titles: dict[str, str]) -> dict[str, str]:
    counts = Counter(titles.values())
    return {
        name: f"{title}, stage {name.partition('-')[0]}" if counts[title] > 1 else title
        for name, title in titles.items()
    }
