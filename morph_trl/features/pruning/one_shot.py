"""`morph-trl prune`: draw the rows, choose the experts, heal the rest, measure the cost, and write the model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from datasets import Dataset

from morph_trl.checkpointing.identity import digest_rows
from morph_trl.data.holdout import sample_indices
from morph_trl.export.merge import Saved, check_folder, load_merged, write_model
from morph_trl.features.pruning.calibration import LIMIT, MAX_LENGTH, check_sampling, read_rows, read_sample
from morph_trl.features.pruning.cost import cost_facts
from morph_trl.features.pruning.layers import Layers, StreamedLayers, can_stream
from morph_trl.features.pruning.masks import Kept
from morph_trl.features.pruning.pruners import AdapterPruner, Healing, LayerwisePruner, Survey
from morph_trl.features.pruning.routing import AUTO, CRITERIA, RECONSTRUCTION, check_criterion
from morph_trl.features.pruning.slicing import check_experts, check_keep, kept_count
from morph_trl.features.pruning.stream import Documents
from morph_trl.models.hardware import oom_advice
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError
from morph_trl.utils.files import name_in_disk_full_error
from morph_trl.utils.logging import logger, warnings_only
from morph_trl.utils.types import JsonDict, Kwargs

KEEP, HEAL_EPOCHS = 0.75, 2
HELD_OUT_ROWS, _FEWEST_SPARE_ROWS = 64, 16
TRIAL_TOKENS = 4096  # on which `auto` compares the criteria
CHOICE_TOKENS = 32768  # on which experts are chosen before healing, which then reads all
_ON_ALL_ROWS = ("saliency", "frequency", "random")  # measured as by `morph-trl experts`: its rows, its precision


@dataclass(frozen=True)
class Text:
    calibration: Documents
    held_out: Documents
    counts: JsonDict  # of the calibration rows
    # If calibration took every row: all but those held out, for a choice of experts that has not seen them.
    rehearsal: Documents | None = None


def prune(
    source: str,
    folder: Path,
    *,
    task: Task | None = None,
    data: str | None = None,
    keep: float = KEEP,
    criterion: str | None = None,
    heal: bool = False,
    heal_epochs: int | None = None,
    held_out_data: str | None = None,
    limit: int = LIMIT,
    max_length: int = MAX_LENGTH,
    seed: int = 0,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    reading: Kwargs | None = None,
) -> JsonDict:
    """Write the model with `keep` of its experts into `folder`, and return a flat summary with its cost and size.

    A LoRA adapter is merged. An adapter with `moe_block` stays an adapter, and its own experts are pruned.
    """
    check_keep(keep)
    check_folder(folder)
    saved = Saved.at(source, dtype, trust_remote_code)
    criteria = criteria_to_try(criterion, heal, heal_epochs, in_adapter := "moe_block" in saved.components)
    check_experts(saved.config, saved.components, keep)
    if not in_adapter:
        saved.check_mergeable()
    on_all_rows = not heal and len(criteria) == 1 and criteria[0] in _ON_ALL_ROWS
    sampling = {"limit": limit, "max_length": max_length, "seed": seed}
    text = _read_text(saved, task, data, held_out_data, reading, on_all_rows, **sampling)
    advice = ["lower `limit` or `max_length`", "hold the weights in 16 bits, with `dtype` bfloat16"]
    advice += ["leave `heal` out: it needs 20 bytes for each kept parameter of a layer"] * heal
    with oom_advice(advice), name_in_disk_full_error(folder):
        pruner, merging = open_pruner(saved, folder, cpu_in_fp32=on_all_rows)
        layer, before = pruner.experts[0], pruner.experts[0].count
        count, in_use = kept_count(layer.count, layer.router.top_k, keep), len(layer.kept)
        if count >= in_use:
            logger.warning(f"No further expert is removed: `keep` {keep:g} leaves all {in_use} that are in use.")
            count, heal = in_use, False
        kept, facts = choose(pruner, text.calibration, count, criteria, seed, CHOICE_TOKENS if heal else None)
        measured = kept
        if text.rehearsal:
            measured = pruner.survey(text.rehearsal, count, criteria, seed, []).kept[criteria[0]]
        facts |= {"cost_is_estimate": True} if measured != kept else {}
        healing = Healing(text.calibration, heal_epochs or HEAL_EPOCHS, seed) if heal else None
        found = pruner.remove(kept, text.held_out, measured, *filter(None, [healing]))
    facts |= {"healed": heal, **text.counts, **merging, "experts_before": before} | (cost_facts(found) if found else {})
    if facts.get("kl_unhealed", np.inf) < facts.get("kl", 0):
        logger.warning("Healing made the model worse on held-out rows. Give it more rows, or fewer `heal_epochs`.")
    settings = {"task": task and task.name, "data": data, "keep": keep, "criterion": facts["criterion"], **sampling}
    settings |= {"dtype": str(saved.dtype).removeprefix("torch.")} | (
        {"heal_epochs": healing.epochs} if healing else {}
    )
    fingerprint = digest_rows(Dataset.from_dict({"input_ids": text.calibration}))
    recorded = {"resolved_settings": settings, "data_fingerprint": fingerprint, "kept_experts": kept}
    return write_model(pruner.model, saved, folder, "prune", facts, pruner.weights(), **recorded)


def criteria_to_try(criterion: str | None, heal: object, heal_epochs: object, in_adapter: bool) -> list[str]:
    """Check these options. With no `criterion`, healing tries all, and plain pruning takes saliency."""
    if not isinstance(heal, bool):
        raise MorphError(f"`heal` takes true or false, not {heal!r}.")
    if heal_epochs is not None and not (heal and type(heal_epochs) is int and heal_epochs >= 1):
        raise MorphError(f"`heal_epochs` needs `heal`, and a whole number of at least 1; it is {heal_epochs!r}.")
    criterion = (AUTO if heal else "saliency") if criterion is None else criterion
    check_criterion(criterion, (*CRITERIA, RECONSTRUCTION, AUTO))
    if in_adapter and (heal or criterion == RECONSTRUCTION):
        raise MorphError(
            "`heal` and `reconstruction` are for a model's own experts, not a `moe_block`. Prune it by another "
            "criterion, and train the adapter on."
        )
    useful = [name for name in CRITERIA if name != "random"] + [RECONSTRUCTION] * (not in_adapter)
    return useful if criterion == AUTO else [criterion]


def open_pruner(
    saved: Saved, folder: Path, cpu_in_fp32: bool = False
) -> tuple[LayerwisePruner | AdapterPruner, JsonDict]:
    """The pruner that suits the model, and the facts about its merge if it had one."""
    if "moe_block" in saved.components:
        return AdapterPruner(saved.load()), {}
    if not can_stream(saved):
        model, merging = load_merged(saved)
        return LayerwisePruner(Layers(model.eval()), cpu_in_fp32), merging
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    return LayerwisePruner(StreamedLayers(saved, existing), cpu_in_fp32), {}


def choose(
    pruner: LayerwisePruner | AdapterPruner,
    documents: Documents,
    count: int,
    criteria: Sequence[str],
    seed: int,
    most_tokens: int | None,
) -> tuple[Kept, JsonDict]:
    """The experts that the best of `criteria` keeps, and flat facts on the choice."""
    trial: Documents = []
    if len(criteria) > 1 or most_tokens:
        documents = [documents[i] for i in np.random.default_rng(seed).permutation(len(documents))]
    if len(criteria) > 1:
        taken = len(_first(documents[: -(-len(documents) // 5)], TRIAL_TOKENS))
        trial, documents = [ids for ids in documents[:taken] if len(ids) > 1], documents[taken:]
        if not trial or not documents:
            raise MorphError("`auto` needs more rows, to try each criterion on some that it has not seen. Name one.")
    survey = pruner.survey(_first(documents, most_tokens), count, criteria, seed, trial)
    divergences = {name: survey.costs[name].kl()["value"] for name in criteria if trial}
    best = min(divergences, key=divergences.__getitem__, default=criteria[0])
    facts = {"criterion": best, "unreached_experts": _warn_of_unreached(survey, best)}
    return survey.kept[best], facts | {f"trial_kl_{name}": value for name, value in divergences.items()}


def _first(documents: Documents, tokens: int | None) -> Documents:
    """As many as it takes to reach `tokens`."""
    return documents[: 1 + sum(end < (tokens or np.inf) for end in accumulate(map(len, documents)))]


def _warn_of_unreached(survey: Survey, criterion: str) -> int:
    routing = survey.routing
    unreached = sum(not routing.tokens[place, expert] for place, kept in enumerate(routing.kept) for expert in kept)
    if unreached and criterion != "random":
        logger.warning(f"{unreached} experts got no token, and go first. More or broader rows may show a use for them.")
    return unreached


def _read_text(
    saved: Saved,
    task: Task | None,
    data: str | None,
    held_out_data: str | None,
    reading: Kwargs | None,
    on_all_rows: bool,
    *,
    limit: int,
    max_length: int,
    seed: int,
) -> Text:
    """Held out are `held_out_data`, or rows beyond `limit`, or else a tenth of the rows."""
    check_sampling(limit, max_length, seed)
    read = partial(read_sample, saved, task, data, max_length=max_length, seed=seed, reading=reading)
    rows = read_rows(task, data, reading)
    total = len(rows)
    has_spare = held_out_data or total - limit >= _FEWEST_SPARE_ROWS or total == 1
    used = min(limit, total if has_spare else total - max(total // 10, 1))
    sample, counts = read(rows=rows, limit=limit if on_all_rows else used)
    seen, others = sample.sequences, np.setdiff1d(np.arange(total), sample_indices(total, used, seed))
    held_out: list[list[int]] = []
    with warnings_only():
        if on_all_rows and used < min(limit, total):
            seen = read(rows=rows, limit=used)[0].sequences
        if held_out_data:
            own = {name: value for name, value in (reading or {}).items() if name not in ("split", "config")}
            held_out = read(rows=read_rows(None, held_out_data, own), limit=HELD_OUT_ROWS)[0].sequences
        elif len(others):
            with suppress(MorphError):  # none of them is usable, which must not stop the pruning
                held_out = read(rows=rows.select(others), limit=HELD_OUT_ROWS, reading={"skip_broken": True})[
                    0
                ].sequences
    known = set(map(tuple, seen))
    if not (held_out := [ids for ids in held_out if len(ids) > 1 and tuple(ids) not in known]):
        logger.warning("The cost cannot be measured: no row differs from those calibrated on. Give `held_out_data`.")
    return Text(sample.sequences, held_out, counts, seen if held_out and seen is not sample.sequences else None)
