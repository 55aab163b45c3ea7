"""A dataset to what a trainer takes, with an account of every row. It needs a tokenizer, and no weights."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
from datasets import Dataset, Features, IterableDataset, List, Value

from morph_trl.data.examples import OUTPUTS, Encoder, Row, Settings, digest, form_of, question_digest
from morph_trl.data.problems import Problem
from morph_trl.data.summary import LISTED, PHRASES, Locate, Summary
from morph_trl.data.templates import (
    apply_template,
    as_conversations,
    encode_prompt,
    first_rows,
    is_named,
    template_name,
    wraps,
)
from morph_trl.errors import MorphError
from morph_trl.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Settings", "Summary", "prepare", "survey"]

BATCH = 256
STREAM_SAMPLE = 1000
# A pair's length is a shortcut that DPO will learn when it tells the sides apart this often, in this many pairs.
LONGER_SHARE, LONGER_PAIRS = 0.9, 10
# Columns that TRL's collators read beside the tokens.
CARRIED = {"tokens": ("seq_lengths",), "preference": ("ref_chosen_logps", "ref_rejected_logps")}
_NUMBERS = ("length", "tokens", "trained", "row_digest", "question_digest", "longer")


def prepare(
    dataset: Dataset | IterableDataset,
    tokenizer: PreTrainedTokenizerBase,
    method: str,
    settings: Settings,
    *,
    locate: Locate | None = None,
    eval_dataset: Any = None,
) -> tuple[Dataset | IterableDataset, Summary]:
    """Apply the template and tokenise for `method`: "sft", "dpo" or "grpo".

    SFT gets `input_ids` and `labels`; DPO `prompt_ids`, `chosen_ids` and `rejected_ids`; GRPO its `prompt` and the
    columns for rewards. `locate` gives a row's file and line. Prompts that `eval_dataset` has too are reported.
    """
    prepared, summary = survey(dataset, tokenizer, method, settings, locate=locate, eval_dataset=eval_dataset)
    summary.check()
    if method == "grpo":
        prepared = as_conversations(prepared, tokenizer, settings.template)
    return prepared, summary


def survey(
    dataset: Dataset | IterableDataset,
    tokenizer: PreTrainedTokenizerBase,
    method: str,
    settings: Settings,
    *,
    locate: Locate | None = None,
    eval_dataset: Any = None,
) -> tuple[Dataset | IterableDataset, Summary]:
    """`prepare`, with the errors in the rows left in the summary."""
    if not isinstance(dataset, Dataset | IterableDataset):
        raise MorphError(f"Expected a Dataset, but got a {type(dataset).__name__}. If it has splits, choose one.")
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        raise MorphError("A dataset under `with_transform` cannot be prepared. Apply the transform with `map`.")
    if isinstance(dataset, IterableDataset) or dataset.format["type"] is not None:
        dataset = dataset.with_format(None)
    streamed = isinstance(dataset, IterableDataset)
    rows = first_rows(dataset, STREAM_SAMPLE) if streamed else first_rows(dataset)
    if not rows:
        raise MorphError("The dataset has no rows.")
    encoder, summary = _plan(rows, tokenizer, method, settings)
    outputs = OUTPUTS[method]
    carried = [column for column in CARRIED.get(encoder.form, ()) if column in rows[0]]

    if streamed:
        table = Dataset.from_dict(_encode_rows(rows, encoder, outputs, []), features=_features(outputs))
        summary.sampled = len(rows) == STREAM_SAMPLE
    else:
        table = _encode_cached(dataset, encoder, outputs, carried)
    kept = _account(table, summary, settings, locate, _questions(eval_dataset, settings))

    if streamed:
        stream = _Stream(encoder, outputs, carried)
        if method == "grpo":
            prepared = dataset.filter(stream.keeps, batched=True, batch_size=BATCH)
        else:
            prepared = dataset.map(stream, batched=True, batch_size=BATCH, remove_columns=list(rows[0]))
            prepared = prepared.select_columns([*outputs, *carried])
    else:
        prepared = dataset if method == "grpo" else table.select_columns([*outputs, *carried])
        prepared = prepared if len(kept) == len(table) else prepared.select(kept)
    if method == "grpo" and "completion" in rows[0]:
        prepared = prepared.remove_columns("completion")  # the name belongs to what the model writes
    return prepared, summary


def _plan(
    rows: list[Row], tokenizer: PreTrainedTokenizerBase, method: str, settings: Settings
) -> tuple[Encoder, Summary]:
    """Choose the columns and the template from the first rows."""
    form = form_of(rows[0], method, settings.dataset_text_field)
    prompted = form in ("prompt_completion", "preference", "prompt")
    columns = ("prompt", "completion", "chosen", "conversations") if form != "prompt" else ("prompt",)
    turns = form == "messages" or (
        prompted and any(isinstance(row.get(column), list | dict) for row in rows for column in columns)
    )
    wrap = prompted and not turns and wraps(rows, tokenizer, settings.template)
    had_template = bool(tokenizer.chat_template)
    added = apply_template(tokenizer, settings.template, turns or wrap)
    template = template_name(tokenizer) if turns or wrap else "none"
    limit = None if method == "grpo" else settings.max_length
    summary = Summary(method, form, template, limit, added_tokens=added)
    notes = {
        "plain prompts become a user turn; template 'none' keeps them raw": wrap and settings.template == "auto",
        "the prompts are taken as already formatted; template 'model' makes each a user turn": (
            prompted and not turns and not wrap and had_template and settings.template == "auto"
        ),
        "the model has no chat template, so ChatML is used and saved with it": (
            turns and not had_template and not is_named(settings.template)
        ),
        f"these rows have no turns: template {settings.template!r} is saved with the model, but not trained": (
            form in ("text", "tokens") and is_named(settings.template)
        ),
        f"added to the vocabulary: {' '.join(tokenizer.convert_ids_to_tokens(added))}": bool(added),
        "completion_only_loss is off: prompts are trained too": (
            settings.completion_only_loss is False and form in ("messages", "prompt_completion")
        ),
        "GRPO does not put the `tools` column in the prompt": method == "grpo" and any(r.get("tools") for r in rows),
    }
    summary.notes = [note for note, applies in notes.items() if applies]
    if form == "tokens" and settings.completion_only_loss is False:
        summary.notes.append("the rows are tokenised already: their labels and masks are used as given")
    return Encoder(tokenizer, form, settings, wrap), summary


def _features(outputs: tuple[str, ...]) -> Features:
    return Features(
        {name: List(Value("int32")) for name in outputs}
        | {name: Value("int64") for name in _NUMBERS}
        | {"left_out": Value("string"), "notes": Value("string")}
    )


def _rows_of(batch: Any) -> list[Row]:
    columns = list(batch.keys())
    return [dict(zip(columns, values, strict=True)) for values in zip(*(batch[c] for c in columns), strict=True)]


def _encode_rows(rows: list[Row], encoder: Encoder, outputs: tuple[str, ...], carried: list[str]) -> dict[str, list]:
    examples = encoder(rows)
    return {
        **{name: [example.ids.get(name, []) for example in examples] for name in outputs},
        **{name: [row[name] for row in rows] for name in carried},
        **{name: [getattr(e, name) for e in examples] for name in ("length", "tokens", "trained", "left_out")},
        "row_digest": [example.digest for example in examples],
        "question_digest": [question_digest(row, encoder.settings.dataset_text_field) for row in rows],
        "longer": [len(e.ids.get("chosen_ids", ())) - len(e.ids.get("rejected_ids", ())) for e in examples],
        "notes": [json.dumps(example.notes) if example.notes else "" for example in examples],
    }


def _encode_batch(batch: Any, encoder: Encoder, outputs: tuple[str, ...], carried: list[str]) -> dict[str, list]:
    return _encode_rows(_rows_of(batch), encoder, outputs, carried)


def _encode_cached(dataset: Dataset, encoder: Encoder, outputs: tuple[str, ...], carried: list[str]) -> Dataset:
    """One output row for each input row, in an Arrow file named after all that decides its content."""
    key = _cache_key(dataset, encoder)
    file = None
    if datasets.is_caching_enabled():
        folder = Path(datasets.config.HF_DATASETS_CACHE) / "morph_trl" / "prepared"
        folder.mkdir(parents=True, exist_ok=True)
        file = str(folder / f"{key}.arrow")
    return dataset.map(
        _encode_batch,
        fn_kwargs={"encoder": encoder, "outputs": outputs, "carried": carried},
        batched=True,
        batch_size=BATCH,
        writer_batch_size=BATCH,
        remove_columns=dataset.column_names,
        features=Features(_features(outputs) | {name: dataset.features[name] for name in carried}),
        cache_file_name=file,
        new_fingerprint=key,
        num_proc=encoder.settings.num_proc,
        desc="Tokenising",
    )


def _cache_key(dataset: Dataset, encoder: Encoder) -> str:
    tokenizer = encoder.tokenizer
    # A sample shows what the vocabulary does not: whether BOS is added, or a template that prints today's date.
    sample = [encode_prompt(tokenizer, "a")]
    if tokenizer.chat_template and encoder.form not in ("text", "tokens"):
        sample.append(encode_prompt(tokenizer, [{"role": "user", "content": "a"}]))
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend is not None else sorted(tokenizer.get_vocab().items())
    code = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("chat", "masks", "examples", "prepare")]
    settings = replace(encoder.settings, num_proc=None, skip_broken=False, template=None)
    tokens = (vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens, sample)
    return f"{digest((dataset._fingerprint, encoder.form, encoder.wrap, settings, tokens, code)):016x}"


def _questions(eval_dataset: Any, settings: Settings) -> np.ndarray:
    """The digests of the evaluation prompts: of one dataset, or of a dict of them."""
    parts = eval_dataset.values() if isinstance(eval_dataset, dict) else [] if eval_dataset is None else [eval_dataset]
    rows = (
        row
        for part in parts
        for row in (part.with_format(None) if isinstance(part, Dataset) else first_rows(part, STREAM_SAMPLE))
    )
    digests = np.fromiter((question_digest(row, settings.dataset_text_field) for row in rows), np.int64)
    return digests[digests != 0]


def _account(
    table: Dataset, summary: Summary, settings: Settings, locate: Locate | None, questions: np.ndarray
) -> np.ndarray:
    """Fill in `summary`, and return the indices of the rows to keep."""
    arrow = table.data
    numbers = {name: arrow.column(name).to_numpy() for name in _NUMBERS}
    keep = np.ones(len(table), bool)

    def where(index: int) -> tuple[str | None, int | None]:
        return locate(index) if locate else (None, index + 1)

    def report(index: int, kind: str, message: str, counts: Counter[str]) -> None:
        counts[kind] += 1
        if counts[kind] <= LISTED and kind != "as_text":
            error = kind == "broken" and not settings.skip_broken
            summary.problems.append(Problem(*where(index), kind, message, error))

    notes = (
        pair
        for batch in table.select_columns(["left_out", "notes"]).iter(10_000)
        for pair in zip(batch["left_out"], batch["notes"], strict=True)
    )
    for index, (left_out, found) in enumerate(notes):
        if found:
            keep[index] = not left_out
            for kind, message in json.loads(found).items():
                report(index, kind, message, summary.left_out if left_out else summary.warnings)

    kept = np.flatnonzero(keep)
    _, first, group = np.unique(numbers["row_digest"][kept], return_index=True, return_inverse=True)
    for position in np.flatnonzero(first[group] != np.arange(len(kept))):
        message = ""
        if summary.warnings["duplicate"] < LISTED:
            file, line = where(int(kept[first[group[position]]]))
            message = f"a duplicate of {f'{file}:' if file else 'row '}{line}"
        report(int(kept[position]), "duplicate", message, summary.warnings)
    for row in kept[np.isin(numbers["question_digest"][kept], questions)]:
        report(int(row), "in_eval", "the prompt is in the evaluation data too", summary.warnings)

    summary.rows, summary.kept = len(table), len(kept)
    summary.tokens, summary.trained_tokens = int(numbers["tokens"][kept].sum()), int(numbers["trained"][kept].sum())
    summary.lengths = numbers["length"][numbers["length"] > 0]
    if len(kept) >= LONGER_PAIRS and (share := (numbers["longer"][kept] > 0).mean()) >= LONGER_SHARE:
        message = f"the chosen answer is the longer in {share:.0%} of pairs: the model may learn length, not quality"
        summary.problems.append(Problem(None, None, "length_bias", message, False))
        summary.notes.append(message)
    if not len(kept) and not summary.sampled:
        summary.problems.append(Problem(None, None, "nothing_left", summary.nothing_left(), True))
    elif not len(kept):
        summary.problems.append(
            Problem(None, None, "nothing_left", f"In the stream's start: {summary.nothing_left()}", True)
        )
    return kept


class Tally:
    """Counts rows that are left out or changed while training runs, and logs each count as it reaches 1, 10, 100..."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def keeps(self, example: Any, skip_broken: bool) -> bool:
        if example.left_out == "broken" and not skip_broken:
            raise MorphError(
                f"A row cannot be prepared: {example.notes['broken']}. `skip_broken` leaves such rows out."
            )
        for kind, message in example.notes.items():
            self.counts[kind] += 1
            if str(self.counts[kind]).rstrip("0") == "1":
                fate = "left out" if example.left_out else "kept"
                logger.warning(f"{fate} so far: {self.counts[kind]:,} {PHRASES[kind]} (latest: {message})")
        return not example.left_out


class _Stream:
    """Prepares the batches of a stream as they come."""

    def __init__(self, encoder: Encoder, outputs: tuple[str, ...], carried: list[str]) -> None:
        self.encoder, self.outputs, self.carried, self.tally = encoder, outputs, carried, Tally()

    def keeps(self, batch: Any) -> list[bool]:
        return [self.tally.keeps(e, self.encoder.settings.skip_broken) for e in self.encoder(_rows_of(batch))]

    def __call__(self, batch: Any) -> dict[str, list]:
        rows = _rows_of(batch)
        kept = [
            row | example.ids
            for row, example in zip(rows, self.encoder(rows), strict=True)
            if self.tally.keeps(example, self.encoder.settings.skip_broken)
        ]
        return {name: [row[name] for row in kept] for name in (*self.outputs, *self.carried)}
