"""The stage kinds `experts` and `prune`, which are also commands: measure a saved model's routing, and prune it."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from datasets import Dataset

from morph_trl.data.read import read_dataset
from morph_trl.evaluation.files import check_output, write_output
from morph_trl.export.merge import Saved
from morph_trl.features.pruning.calibration import LIMIT, MAX_LENGTH, calibrate, check_sampling, read_sample
from morph_trl.features.pruning.heatmap import MAX_LABELS, heatmap
from morph_trl.features.pruning.one_shot import KEEP, criteria_to_try, prune
from morph_trl.features.pruning.slicing import check_experts, check_keep, kept_count, required_layers
from morph_trl.models.architectures import architecture
from morph_trl.stage.hooks import ModelInfo, StageKind
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.types import Json, JsonDict, Kwargs

STATISTICS, PICTURE = "experts.json", "experts.png"
FORMAT_VERSION = 1


def survey(
    source: str,
    folder: Path,
    *,
    task: Task | None = None,
    data: str | None = None,
    by: str | None = None,
    limit: int = LIMIT,
    max_length: int = MAX_LENGTH,
    seed: int = 0,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    reading: Kwargs | None = None,
) -> JsonDict:
    """Write the routing statistics and their heatmap into `folder`, and return a flat summary."""
    for name in (STATISTICS, PICTURE):
        check_output(folder / name, [data])
    saved = Saved.at(source, dtype, trust_remote_code)
    check_experts(saved.config, saved.components, None)
    sample, counts = read_sample(
        saved, task, data, limit=limit, max_length=max_length, seed=seed, by=by, reading=reading
    )
    model = saved.load()
    layers, labels = required_layers(model), sample.label_counts()
    statistics = calibrate(model, sample).by_layer([layer.index for layer in layers], list(labels))
    facts: JsonDict = counts | {
        "experts": layers[0].count,
        "top_k": layers[0].router.top_k,
        "balance": float(np.mean([layer["balance"] for layer in statistics])),
        "dead_experts": sum(len(layer["dead"]) for layer in statistics),
        "masked_experts": sum(len(layer["masked"]) for layer in statistics),
    }
    report = {"format_version": FORMAT_VERSION, "model": source, **facts, "labels": labels, "layers": statistics}
    picture = heatmap(report)
    write_output(folder / STATISTICS, json.dumps(report, ensure_ascii=False).encode("utf-8", "backslashreplace"))
    write_output(folder / PICTURE, picture)
    # The heatmap numbers its panels, so a label that no font can draw can still be read in this legend.
    legend = ", ".join(f"{number}. {label}" for number, label in enumerate(list(labels)[:MAX_LABELS], 1))
    return facts | ({"labels": legend} if labels else {})


def _check_survey(
    model: ModelInfo, task: Task | None, keep: float | None = None, by: str | None = None, **options: Json
) -> ModelInfo:
    check_sampling(options.get("limit", LIMIT), options.get("max_length", MAX_LENGTH), options.get("seed", 0))
    rows: Dataset = task.rows("train") if task else read_dataset(options["data"])
    if by is not None and by not in rows.column_names:
        raise unknown("column", by, rows.column_names)
    check_experts(model.config, model.components, keep)
    return model


def _check_prune(
    model: ModelInfo,
    keep: float = KEEP,
    criterion: str | None = None,
    heal: bool = False,
    heal_epochs: int | None = None,
    **options: Json,
) -> ModelInfo:
    check_keep(keep)
    criteria_to_try(criterion, heal, heal_epochs, "moe_block" in model.components)
    _check_survey(model, keep=keep, **options)
    if options.get("held_out_data"):
        read_dataset(options["held_out_data"])
    if "latent" in model.features:
        raise MorphError("A latent model cannot be pruned: the result would lack its loop. Prune first.")
    if block := model.components.get("moe_block"):
        smaller = replace(block, experts=kept_count(block.experts, block.top_k, keep))
        return replace(model, components=model.components | {"moe_block": smaller}, predicted=True)
    config, count = copy.deepcopy(model.config), str(architecture(model.config).expert_count_field)
    setattr(config, count, kept_count(getattr(config, count), config.num_experts_per_tok, keep))
    return replace(model, is_adapter=False, predicted=True, config=config)  # pruning merges an adapter


SURVEY = StageKind(survey, _check_survey, files={"statistics": STATISTICS, "picture": PICTURE})
PRUNE = StageKind(prune, _check_prune)
