"""The training rows that are most likely mislabelled, from how training went on each.

A model learns a wrong label last, since similar rows pull the other way. So rows are ranked by the probability of their
label, averaged over the steps that trained on them, as in Dataset Cartography (Swayamdipta et al., 2020). The finished
model cannot tell, because it has memorized most of them.
"""

from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import xxhash
from torch import nn
from transformers.utils import ModelOutput

from morph_trl.data.formats.writers import write_rows
from morph_trl.data.prepare import prepare
from morph_trl.evaluation.answers import answerer_for, with_fitted_prompts
from morph_trl.evaluation.completions import Decoding
from morph_trl.evaluation.ranks import across_ranks, all_gather
from morph_trl.evaluation.results import Evaluation
from morph_trl.fastpath.sampler import Sampler
from morph_trl.stage.hooks import Inputs
from morph_trl.tasks.classification import Classification
from morph_trl.trainers.base import MorphTrainer
from morph_trl.utils.logging import logger, without_warnings
from morph_trl.utils.types import Kwargs, Row

FILE = "likely_mislabelled.csv"
_MAX_ROWS, _MAX_SHARE, _MAX_PROBABILITY = 500, 0.05, 0.3
_IN_REPORT = 20


def _key(ids: np.ndarray | list[int]) -> int:
    return xxhash.xxh64_intdigest(np.asarray(ids, np.int64).astype(np.int32).tobytes())  # without features' high bits


class LabelHistory:
    """Records each row's probability whenever `trainer` trains on it, which costs no pass of its own."""

    def __init__(self, trainer: MorphTrainer) -> None:
        self.trainer, self.seen = trainer, defaultdict[int, list[float]](list)
        self._hook = trainer.model.register_forward_hook(self._record, with_kwargs=True)

    def _record(self, model: nn.Module, args: tuple, inputs: Kwargs, output: ModelOutput) -> None:
        if not model.training or inputs.get("attention_mask") is None or getattr(output, "log_probs", None) is None:
            return  # without a mask, the rows are packed into one
        log_probs = torch.where(output.label_mask, output.log_probs.detach(), 0).sum(1)
        ids, masks = inputs["input_ids"].cpu().numpy(), inputs["attention_mask"].bool().cpu().numpy()
        for row, mask, probability in zip(ids, masks, log_probs.exp().tolist(), strict=True):
            self.seen[_key(row[mask])].append(probability)

    def suspects(self, task: Classification, inputs: Inputs) -> list[Row]:
        """The likeliest first, each with the label that the model would give in place of its own."""
        self._hook.remove()
        trainer, tokenizer = self.trainer, self.trainer.processing_class
        with across_ranks(trainer.accelerator):
            parts = all_gather(dict(self.seen))
        prepared, summary = prepare(inputs.train, tokenizer, "sft", inputs.settings)
        histories = [[p for part in parts for p in part.get(key, ())] for key in map(_key, prepared["input_ids"])]
        if mean(map(len, histories)) < 2:
            logger.info("No rows are ranked as mislabelled: that takes two epochs in one go, with no packing.")
            return []
        ranked = sorted((mean(own), int(i)) for own, i in zip(histories, summary.indices, strict=True) if len(own) > 1)
        count = min(_MAX_ROWS, max(int(_MAX_SHARE * len(ranked)), 5))
        if not (ranked := [pair for pair in ranked[:count] if pair[0] < _MAX_PROBABILITY]):
            return []
        rows = [inputs.train[index] for _, index in ranked]
        excluded = [] if task.multi_label else [row["reference"] for row in rows]
        model, decoding = trainer.accelerator.unwrap_model(trainer.model), Decoding(1, 0.0, 1, 64, 0)
        with trainer.accelerator.autocast():
            others = answerer_for(tokenizer, task).generate(Sampler(model), rows, decoding, None, excluded)
        return [
            {"place": place, "text": text, "label": row["reference"], "suggested": other.text, "probability": p}
            for (p, _), row, other, (text, place) in zip(
                ranked, rows, others, _origins(task, inputs, rows), strict=True
            )
        ]


def _origins(task: Classification, inputs: Inputs, rows: list[Row]) -> list[tuple[str, str]]:
    """The whole text, and the file and line, of training `rows`, whose own texts may have been shortened."""
    read = [{"prompt": [{"content": text}]} for text, _ in task.places]
    with without_warnings():
        fitted = with_fitted_prompts(inputs.tokenizer, task, read)
    origins = {
        (row["prompt"][-1]["content"], label): (text, place)
        for row, ((text, label), place) in zip(fitted, task.places.items(), strict=True)
    }
    return [origins[row["prompt"][-1]["content"], row["reference"]] for row in rows]


def save_suspects(suspects: list[Row], folder: Path, evaluation: Evaluation | None) -> None:
    """Write them all to `FILE`, and add the first to the tables that the report shows."""
    write_rows(folder / FILE, [row | {"probability": round(row["probability"], 4)} for row in suspects])
    if evaluation is not None:
        evaluation.tables["likely_mislabelled"] = [
            row | {"place": Path(row["place"]).name} for row in suspects[:_IN_REPORT]
        ]
    logger.info(f"The {len(suspects):,} training rows that are most likely mislabelled are in {folder / FILE}.")
