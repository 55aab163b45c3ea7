"""A run's report, as one web page."""

from __future__ import annotations

import json
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.ticker import MaxNLocator

from morph_trl.pipeline.pages import write_page
from morph_trl.pipeline.plots import BLUE, ORANGE, History, new_axes, series, svg_uri
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict

if TYPE_CHECKING:
    from morph_trl.evaluation.results import Evaluation

CURVES = ["loss", "rewards/accuracies", "rewards/margins", "mean_token_accuracy", "kl"]
CURVES += ["lm_loss", "infonce_loss", "retrieval_accuracy", "similarity_between_rows", "similarity_between_steps"]
CURVES += ["completions/mean_length", "completions/clipped_ratio", "grad_norm", "learning_rate"]
_TITLES = {"frac_reward_zero_std": "share of flat groups"}


@dataclass
class StageRecord:
    """The results of one stage, for the report.

    Args:
        history: The trainer's `log_history`.
        facts: Counts and timings.
        picture: The path of a PNG to show.
        against: The stage to compare with, in place of the previous one.
        warnings: About its data and its training. The command repeats them at its end.
    """

    name: str
    kind: str
    history: History = field(default_factory=list)
    evaluation: Evaluation | None = None
    facts: JsonDict = field(default_factory=dict)
    settings: JsonDict = field(default_factory=dict)
    picture: str | None = None
    against: str | None = None
    warnings: list[str] = field(default_factory=list)


def write_report(
    path: str | Path, title: str, stages: list[StageRecord], settings: JsonDict, versions: JsonDict
) -> list[str]:
    """Write the page, and return its reward-hacking flags as sentences. The first stage may be the starting model."""
    sections: JsonDict = {"flags": [], "measured": [], "results": [], "ablated": []}
    evaluations = [(stage.name, stage.evaluation) for stage in stages if stage.evaluation is not None]
    if evaluations or any(series(stage.history, "reward") for stage in stages):
        from morph_trl.pipeline.report_metrics import metric_sections  # so that plain SFT imports no metrics code

        against = {stage.name: stage.against for stage in stages if stage.against}
        sections = metric_sections(evaluations, [(stage.name, stage.history) for stage in stages], against)
    write_page(
        Path(path).expanduser(),
        "report.html",
        {"plain": _plain, "prompt_text": _prompt_text},
        title=title,
        **sections,
        warnings=[f"{stage.name}: {warning}" for stage in stages for warning in stage.warnings],
        stages=[(stage, _curves(stage), _picture(stage)) for stage in stages],
        settings=settings,
        versions=versions,
    )
    return sections["flags"]


def _curves(stage: StageRecord) -> list[tuple[str, str]]:
    """A title and a chart for each logged quantity of interest, with its training and `eval_` curves together."""
    logged = dict.fromkeys(key for entry in stage.history for key in entry)
    # An `eval_` key with no training counterpart is a task metric, or a timing.
    extra = [key for key in logged if key.startswith("task/")] + [
        key.removeprefix("eval_")
        for key in logged
        if key.startswith("eval_") and key[5:] not in logged and not key.endswith(("_runtime", "_second", "_time"))
    ]
    # Read together, these four tell learning from a collapse of entropy, a lack of signal, or overfitting.
    held_out_score = [key for key in extra if f"eval_{key}" in logged and not key.startswith("task/")][:1]
    first = ["reward", *held_out_score, "entropy", "frac_reward_zero_std"] if "reward" in logged else ["reward"]
    curves = []
    for key in dict.fromkeys([*first, *CURVES[:-2], *extra, *CURVES[-2:]]):
        training, held_out = series(stage.history, key), series(stage.history, f"eval_{key}")
        if key == "frac_reward_zero_std":  # held-out groups are often of one sample, and so all flat
            held_out = []
        if not training and not held_out:
            continue
        axes = new_axes(_TITLES.get(key, key))
        for points, label, colour in ((training, "training", BLUE), (held_out, "held out", ORANGE)):
            if points:
                marker = "o" if len(points) < 20 else ""
                axes.plot(*zip(*points, strict=True), label=label, color=colour, marker=marker, markersize=3, lw=1.2)
        if held_out:
            axes.legend(fontsize=8, frameon=False)
        axes.set_xlabel("step", fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        curves.append((key, svg_uri(axes)))
    return curves


def _picture(stage: StageRecord) -> str | None:
    if stage.picture is None:
        return None
    if not Path(stage.picture).is_file():  # a finished stage's folder may have been cleaned up
        logger.warning(f"The report lacks the picture of stage {stage.name}: {stage.picture} is gone.")
        return None
    return f"data:image/png;base64,{b64encode(Path(stage.picture).read_bytes()).decode()}"


def _plain(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _prompt_text(prompt: object) -> str:
    if not isinstance(prompt, list):
        return _plain(prompt)
    if len(prompt) == 1:
        return _plain(prompt[0].get("content"))
    return "\n".join(f"{message.get('role')}: {_plain(message.get('content'))}" for message in prompt)
