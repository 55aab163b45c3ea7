"""The model card: base model, method, measured results, and code that loads the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from huggingface_hub import ModelCardData

from morph_trl.export.files import on_the_hub
from morph_trl.export.snippet import Published, needs_morph, snippet
from morph_trl.methods import METHODS
from morph_trl.models.hooks import tool_names
from morph_trl.utils.logging import with_interval
from morph_trl.utils.types import JsonDict

if TYPE_CHECKING:
    from morph_trl.evaluation.results import Evaluation

_METHODS = {
    **{name: method.title for name, method in METHODS.items()},
    "prune": "pruning of experts",
    "export": "export as a plain model",
}
_ATTACHED = {
    "document_module": ("a document", "--document"),
    "multimodal_fusion": ("an image", "--image"),
    "video_module": ("a video", "--video"),
}
_LOGGED = ("loss", "reward", "rewards/accuracies", "mean_token_accuracy")
_SPEED_METRICS = ("runtime", "per_second", "num_tokens", "preparation_time")


@dataclass(frozen=True)
class Labels:
    """The arguments of TRL's `create_model_card`."""

    model_name: str | None = None
    dataset_name: str | None = None
    tags: str | Sequence[str] | None = None


def evaluated(evaluation: "Evaluation", on: str, model: str = "this model") -> list[JsonDict]:
    """Rows for the record's `measured`: an evaluation's figures, and none of its text."""
    where = {"model": model, "on": f"{evaluation.prompts:,} {on}"}
    figures = evaluation.metrics.items()
    return [where | {"metric": name} | {key: entry[key] for key in ("value", "low", "high")} for name, entry in figures]


def logged(history: list[JsonDict], step: int) -> list[JsonDict]:
    """Rows for the record's `measured`: the last value of each metric that was logged up to `step`."""
    rows: dict[str, JsonDict] = {}
    for entry in (entry for entry in history if entry.get("step", 0) <= step):
        for key, value in entry.items():
            name, held_out = key.removeprefix("eval_"), key.startswith("eval_")
            if isinstance(value, int | float) and (not name.endswith(_SPEED_METRICS) if held_out else name in _LOGGED):
                on = f"{'held-out rows' if held_out else 'training batches'} at step {entry.get('step', 0):,}"
                rows[key] = {"model": "this model", "on": on, "metric": name, "value": value, "low": None, "high": None}
    return list(rows.values())


def model_card(model: Published, labels: Labels) -> str:
    record, base = model.record, model.record.get("base_model")
    tags = [labels.tags] if isinstance(labels.tags, str) else list(labels.tags or ())
    methods = record["methods"]
    metadata = ModelCardData(
        base_model=base if base and on_the_hub(base) else None,
        datasets=labels.dataset_name,
        library_name=None if needs_morph(model) else "peft" if model.adapter else "transformers",
        pipeline_tag="text-generation",
        tags=sorted({"morph-trl", "trl", *(set(methods) & _METHODS.keys() - {"export"}), *tags}),
    )
    facts = [
        ("Base model", code(base) if base else "none" if methods else "not recorded"),
        ("Method", ", then ".join(_METHODS.get(method) or code(method) for method in methods) or "not recorded"),
        ("Weights", _weights(model)),
        ("Components", ", ".join(map(code, model.components))),
        ("Components left out", ", ".join(map(code, record.get("dropped_components", ())))),
        ("Tools", ", ".join(map(code, tool_names(model.tokenizer)))),
        ("Data", code(labels.dataset_name) if labels.dataset_name else ""),
    ]
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {code(labels.model_name or model.repo.rpartition('/')[2])}",
        "\n".join(f"- **{name}:** {text}" for name, text in facts if text),
        "## Use",
        *_notes(model),
        f"```python\n{snippet(model)}\n```",
        *_further_uses(model),
        "## Results",
        _results(record.get("measured") or []),
        *_section("The run", record["results"]),
        *_section("Settings", record["settings"]),
        *_section("Versions", record.get("versions") or {}),
    ]
    return "\n\n".join(parts) + "\n"


def code(value: object) -> str:
    """`value` as a Markdown code span. Characters that could end the span, the line or a table cell are escaped."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    shown = (ascii(c)[1:-1] if not c.isprintable() else f"\\x{ord(c):x}" if c in "`|" else c for c in text)
    return f"`{''.join(shown) or ' '}`"


def _weights(model: Published) -> str:
    if not model.adapter:
        return "the whole model"
    rank = f" of rank {code(model.adapter['r'])}" if "r" in model.adapter else ""
    return f"an adapter{rank}" + (", trained on the base in 4 bits" if model.record.get("four_bit") else "")


def _notes(model: Published) -> list[str]:
    notes, base = [], model.record.get("base_model")
    if reason := needs_morph(model):
        notes.append(f"This model needs the package `morph_trl` to run: {reason}.")
    if model.adapter and base and not on_the_hub(base):
        notes.append(f"Its base model is not included. It must be in the folder {code(base)}.")
    notes += [
        f"The encoder of {code(name)} is a folder that is not in this repository. Put a copy of it at {code(encoder)}."
        for name, options in (model.adapter.get("components") or {}).items()
        if not on_the_hub(encoder := options.get("encoder", ""))
    ]
    return notes


def _further_uses(model: Published) -> list[str]:
    uses = [
        f"To ask about {what}: {code(f'morph-trl chat {model.repo} {flag} FILE')}."
        for name, (what, flag) in _ATTACHED.items()
        if name in model.components
    ]
    if tool_names(model.tokenizer):
        uses.append(
            "`morph_trl` shows the model its tools as in training, and runs its calls. For another server, "
            "`morph-trl export` writes a model whose chat template takes `tools`."
        )
    return uses


def _results(measured: list[JsonDict]) -> str:
    if not measured:
        return "None were measured."
    rows = [(code(row["model"]), code(row["metric"]), with_interval(row), code(row["on"])) for row in measured]
    ranges = "\n\nRanges are 95% intervals." if any(row["low"] is not None for row in measured) else ""
    return _table(("Model", "Metric", "Value", "Measured on"), rows) + ranges


def _section(title: str, values: JsonDict) -> list[str]:
    rows = [(code(name), code(value)) for name, value in values.items()]
    return [f"## {title}", _table(("Name", "Value"), rows)] if rows else []


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
