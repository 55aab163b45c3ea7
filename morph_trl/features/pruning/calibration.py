"""Calibration: sample and tokenize rows as training would, and run them through the model to measure its routing."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from morph_trl.data.holdout import sample_indices
from morph_trl.data.prepare import prepare
from morph_trl.data.read import read_dataset
from morph_trl.data.settings import Settings, default_method, kind_of
from morph_trl.data.summary import PHRASES
from morph_trl.evaluation.completions import prompt_ids
from morph_trl.export.merge import Saved
from morph_trl.features.pruning.masks import expert_layers
from morph_trl.features.pruning.routing import Routing, RoutingRecorder
from morph_trl.models.common import causal_lm, inference
from morph_trl.models.hardware import oom_advice
from morph_trl.models.saved import saved_template
from morph_trl.models.upcast import in_fp32
from morph_trl.tasks import Task
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs

LIMIT, MAX_LENGTH = 512, 512  # the default rows, and tokens of a row
TOKENS_PER_PASS = 1024
MAX_VALUES = 1000  # distinct values of the column that tokens are grouped by


@dataclass(frozen=True)
class CalibrationSample:
    """Tokenized sequences, with a label for each token unless `labels` is None."""

    sequences: list[list[int]]
    labels: list[list[str]] | None = None

    def label_counts(self) -> dict[str, int]:
        """The number of tokens with each label, most common first."""
        return dict(Counter(label for row in self.labels or () for label in row).most_common())


def calibrate(model: nn.Module, sample: CalibrationSample) -> Routing:
    """Measure the routing of `sample`, with labels in the order of `label_counts`. The LM head is not run."""
    lm, numbers = causal_lm(model), {label: number for number, label in enumerate(sample.label_counts())}
    total = torch.zeros((), dtype=torch.float64)
    with (
        oom_advice(["lower `max_length`", "hold the weights in 16 bits, with `dtype` bfloat16"]),
        inference(model),
        in_fp32(lm),
        closing(RoutingRecorder(model, max(len(numbers), 1))) as recorder,
    ):
        for members, input_ids, mask in padded_batches(sample.sequences, lm.device, "Routing"):
            if sample.labels:
                recorder.labels = _padded([[numbers[label] for label in sample.labels[index]] for index in members])
            lm.base_model(input_ids=input_ids, attention_mask=mask, use_cache=False)
            total = total + recorder.take().cpu().double()
    check_finite(total)
    return Routing(total.numpy(), [layer.kept for layer in expert_layers(model)])


def check_finite(sums: Tensor) -> None:
    if not sums.isfinite().all():
        raise MorphError("The experts' outputs are not finite. If the model has not diverged, set `dtype` to float32.")


def padded_batches(
    sequences: Sequence[list[int]], device: torch.device, title: str
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yield (indices, input_ids, attention_mask) of right-padded batches of similar length, longest first."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    with tqdm(total=sum(map(len, sequences)), desc=title, unit="token", disable=None) as bar:
        while order:
            size = max(TOKENS_PER_PASS // len(sequences[order[0]]), 1)
            members, order = order[:size], order[size:]
            rows = [sequences[index] for index in members]
            yield members, _padded(rows).to(device), _padded([[1] * len(row) for row in rows]).to(device)
            bar.update(sum(map(len, rows)))


def _padded(rows: list[list[int]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def check_sampling(limit: object, max_length: object, seed: object) -> None:
    for name, value, low in (("limit", limit, 1), ("max_length", max_length, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, int) or value < low:
            raise MorphError(f"`{name}` must be a whole number of at least {low}, not {value!r}.")


def read_rows(task: Task | None, data: str | None, reading: Kwargs | None = None) -> Dataset:
    if (task is None) == (data is None):
        raise MorphError("Routing is measured on text: give either a `task` or `data`.")
    return task.rows("train") if task else read_dataset(str(data), **reading or {})


def read_sample(
    saved: Saved,
    task: Task | None,
    data: str | None,
    *,
    limit: int,
    max_length: int,
    seed: int,
    by: str | None = None,
    reading: Kwargs | None = None,
    rows: Dataset | None = None,
) -> tuple[CalibrationSample, dict[str, int]]:
    """A seeded sample of the task's or the data's rows, and its counts. The column `by` or the task labels its tokens.

    `reading` holds keyword arguments of `read_dataset`. `rows` are some of those rows, if they have been read already.
    """
    check_sampling(limit, max_length, seed)
    dataset = read_rows(task, data, reading) if rows is None else rows
    if by is not None and by not in dataset.column_names:
        raise unknown("column", by, dataset.column_names)
    total = len(dataset)
    if limit < total:  # not the first rows: files are often sorted by the column `by`
        dataset = dataset.select(sample_indices(total, limit, seed))
    values = [_as_label(value) for value in dataset[by]] if by is not None else None
    if values and len(set(values)) > MAX_VALUES:
        raise MorphError(f"The column {by!r} has over {MAX_VALUES:,} different values. Group by one that has a few.")

    template = task.template if task and not saved.tokenizer.chat_template else "auto"
    template = "none" if not task and saved_template(saved.path) == "none" else template
    encoded, left_out, tokenizer = _tokenize(
        dataset, saved.tokenizer, template, bool((reading or {}).get("skip_broken"))
    )
    max_length = min(max_length, getattr(saved.config.get_text_config(), "max_position_embeddings", None) or max_length)
    sequences, labels = [], []
    for index, ids in encoded:
        sequences.append(ids[:max_length])
        own = [values[index]] * len(ids) if values else task.token_labels(tokenizer, ids) if task else None
        labels += [] if own is None else [own[:max_length]]
    counts = {
        "rows": len(dataset) - sum(left_out.values()),
        "tokens": sum(map(len, sequences)),
        "cut_rows": len({index for index, ids in encoded if len(ids) > max_length}),
    }
    lines = [f"Measuring on {counts['rows']:,} of {total:,} rows: {counts['tokens']:,} tokens"]
    lines += [f"  {counts['cut_rows']:,} rows are cut at {max_length} tokens"] * bool(counts["cut_rows"])
    logger.info("\n".join(lines + [f"  left out: {count:,} {PHRASES[kind]}" for kind, count in left_out.items()]))
    return CalibrationSample(sequences, labels or None), counts


def _tokenize(
    dataset: Dataset, original: PreTrainedTokenizerBase, template: str, skip_broken: bool
) -> tuple[list[tuple[int, list[int]]], dict[str, int], PreTrainedTokenizerBase]:
    """Each sequence with the index of its row (a preference pair gives two), the rows left out, and the tokenizer."""
    # An answer that is labelled as bad is not trained on, but it is routed like any other.
    dataset = dataset.remove_columns([name for name in ("label", "correct") if name in dataset.column_names])
    method, tokenizer = default_method(kind_of(dataset.column_names)), deepcopy(original)
    prepared, summary = prepare(dataset, tokenizer, method, Settings(template, None, skip_broken=skip_broken))
    if summary.added_tokens:
        logger.info("The model has no chat template and no chat tokens, so turns use 'User:' and 'Assistant:'.")
        return _tokenize(dataset, original, "user_assistant", skip_broken)
    rows = []
    for index, row in zip(summary.indices.tolist(), prepared, strict=True):
        if method.paired:
            rows += [(index, row["prompt_ids"] + row[side]) for side in ("chosen_ids", "rejected_ids")]
        else:
            rows.append((index, row["input_ids"] if method.supervised else prompt_ids(tokenizer, row)))
    return rows, dict(summary.left_out), tokenizer


def _as_label(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
