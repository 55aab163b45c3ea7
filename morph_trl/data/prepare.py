"""Templating and tokenizing a dataset for a trainer, with a count of every row that is dropped or changed."""

from __future__ import annotations

import json
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, IterableDataset, List, Value

from morph_trl.data.batches import Batch, iter_rows, rows_of
from morph_trl.data.defaults import default_kwargs, savable_kwargs
from morph_trl.data.examples import DropCounter, RowEncoder, question_digest, row_hash
from morph_trl.data.hooks import code_digest
from morph_trl.data.settings import Settings, data_method, form_of
from morph_trl.data.summary import STAT_COLUMNS, STREAM_SAMPLE, Locate, Summary, fill_summary
from morph_trl.data.templates import (
    apply_template,
    as_conversations,
    encode_prompt,
    first_rows,
    is_named,
    template_name,
    wraps_prompts,
)
from morph_trl.data.workers import can_fork, default_workers, forked_map
from morph_trl.feature import Rows
from morph_trl.methods import DatasetType, Method
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Settings", "Summary", "prepare", "survey"]

BATCH = 256
_OUTPUT_COLUMNS = {
    DatasetType.SUPERVISED: ("input_ids", "labels"),
    DatasetType.PREFERENCE: ("prompt_ids", "chosen_ids", "rejected_ids"),
    DatasetType.UNPAIRED: ("prompt_ids", "completion_ids"),
    DatasetType.PROMPT_ONLY: ("prompt_ids",),
}
# By form, the columns that TRL's collators read besides the tokens.
_CARRIED = {"tokens": ("seq_lengths",), "preference": ("ref_chosen_logps", "ref_rejected_logps")}


def prepare(
    dataset: Rows,
    tokenizer: PreTrainedTokenizerBase,
    method: Method | str,
    settings: Settings,
    *,
    locate: Locate | None = None,
    eval_dataset: Rows | dict[str, Rows] | None = None,
) -> tuple[Rows, Summary]:
    """Apply the chat template to a dataset and tokenize it. Needs no model weights, and caches the result on disk.

    Args:
        dataset: Rows of one of TRL's dataset types. A stream is summarized from its first 1,000 rows.
        tokenizer: Receives the template that `settings` names, and any tokens that it needs.
        method: A `Method`, or its name, such as "sft", "dpo" or "grpo".
        settings: The template, truncation and masking options.
        locate: Maps a row's index to its file and line, for messages.
        eval_dataset: Prompts that also occur in it are reported.

    Returns:
        The usable rows and their `Summary`. Supervised rows have `input_ids` and `labels`, and pairs `prompt_ids`,
            `chosen_ids` and `rejected_ids`. Labelled rows have `prompt_ids`, `completion_ids` and `label`.
            Prompt-only rows keep `prompt` and the columns for rewards.

    Raises:
        MorphError: If a row is broken and `skip_broken` is off, or if no row is left.
    """
    prepared, summary = survey(dataset, tokenizer, method, settings, locate=locate, eval_dataset=eval_dataset)
    summary.check()
    if data_method(method).generates:
        prepared = as_conversations(prepared, tokenizer, settings.template)
    return prepared, summary


def survey(
    dataset: Rows,
    tokenizer: PreTrainedTokenizerBase,
    method: Method | str,
    settings: Settings,
    *,
    locate: Locate | None = None,
    eval_dataset: Rows | dict[str, Rows] | None = None,
) -> tuple[Rows, Summary]:
    """`prepare` with the same arguments, but broken rows are only listed in the summary, and prompts stay as given."""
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
    method = data_method(method)
    encoder, summary = _make_encoder(rows, tokenizer, method, settings)
    carried = [column for column in (*_CARRIED.get(encoder.form, ()), *settings.carried) if column in rows[0]]
    carried += ["label"] * method.labelled
    batches = _BatchEncoder(encoder, _OUTPUT_COLUMNS[method.dataset_type], carried)
    columns = [*batches.outputs, *carried]

    if streamed:
        table = Dataset.from_dict(replace(batches, carried=[]).table(rows), features=batches.features())
        summary.sampled = len(rows) == STREAM_SAMPLE
    else:
        table = batches.cached_table(dataset)
    fill_summary(table, summary, settings.skip_broken, locate, _eval_questions(eval_dataset, settings))

    if not streamed:
        prepared = dataset if method.generates else table.select_columns(columns)
        prepared = prepared if summary.kept == len(table) else prepared.select(summary.indices)
    elif method.generates:
        prepared = dataset.filter(batches.keeps, batched=True, batch_size=BATCH)
    else:
        prepared = dataset.map(batches.kept_rows, batched=True, batch_size=BATCH, remove_columns=list(rows[0]))
        prepared = prepared.select_columns(columns)
    if method.generates and "completion" in rows[0]:
        prepared = prepared.remove_columns("completion")  # GRPO uses that name for what the model generates
    return prepared, summary


def _make_encoder(
    rows: list[Row], tokenizer: PreTrainedTokenizerBase, method: Method, settings: Settings
) -> tuple[RowEncoder, Summary]:
    """Choose the columns and the template from the first rows, and start the summary."""
    form = form_of(rows[0], method, settings.dataset_text_field)
    prompted = form in ("prompt_completion", "preference", "prompt")
    columns = ("prompt", "completion", "chosen", "conversations") if form != "prompt" else ("prompt",)
    turns = form == "messages" or (
        prompted and any(isinstance(row.get(column), list | dict) for row in rows for column in columns)
    )
    wrap = prompted and not turns and wraps_prompts(rows, tokenizer, settings.template)
    had_template = bool(tokenizer.chat_template)
    added = apply_template(tokenizer, settings.template, turns or wrap, rows)
    template = template_name(tokenizer) if turns or wrap else "none"
    limit = None if method.generates else settings.max_length
    summary = Summary(method.name, form, template, limit, added_tokens=added)
    saved = ", ".join(f"{name}={value!r:.60}" for name, value in default_kwargs(tokenizer).items())
    notes = {
        f"the chat template has saved defaults, which a row's `chat_template_kwargs` override: {saved}": (
            saved and (turns or wrap)
        ),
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
        "the tokenizer's sanitize_control_tokens is not applied: special tokens in a turn's text stay tokens": (
            (turns or wrap) and tokenizer.sanitize_control_tokens
        ),
    }
    summary.notes = [note for note, applies in notes.items() if applies]
    if form == "tokens" and "labels" in rows[0] and settings.completion_only_loss is not None:
        summary.notes.append("the rows are tokenised already: their labels are used as given")
    return RowEncoder(tokenizer, form, settings, wrap, method.labelled), summary


@dataclass
class _BatchEncoder:
    """The functions that `map` and `filter` apply to batches of rows."""

    encoder: RowEncoder
    outputs: tuple[str, ...]  # the columns of token ids
    carried: list[str]  # the columns that are copied over
    counter: DropCounter = field(default_factory=DropCounter)

    def features(self) -> Features:
        return Features(
            {name: List(Value("int64" if self.encoder.settings.media else "int32")) for name in self.outputs}
            | {name: Value("int64") for name in STAT_COLUMNS}
            | {name: Value("string") for name in ("left_out", "notes", "options")}
        )

    def table(self, rows: list[Row]) -> Batch:
        """One output row per input row, dropped ones included, with the statistics that the summary needs."""
        encoder, examples = self.encoder, self.encoder(rows)
        return {
            **{name: [example.ids.get(name, []) for example in examples] for name in self.outputs},
            **{name: [row[name] for row in rows] for name in self.carried},
            **{name: [getattr(e, name) for e in examples] for name in ("length", "tokens", "trained", "left_out")},
            "row_digest": [example.digest for example in examples],
            "question_digest": [question_digest(row, encoder.settings.dataset_text_field) for row in rows],
            "longer": [len(e.ids.get("chosen_ids", ())) - len(e.ids.get("rejected_ids", ())) for e in examples],
            "notes": [json.dumps(example.notes) if example.notes else "" for example in examples],
            "options": [
                json.dumps(savable_kwargs(encoder.tokenizer, e.options)) if e.options else "{}" for e in examples
            ],
        }

    def cached_table(self, dataset: Dataset) -> Dataset:
        """`table` over the whole dataset, in an Arrow file named by `_cache_key`."""
        key, file = _cache_key(dataset, self.encoder), None
        if datasets.is_caching_enabled():
            folder = Path(datasets.config.HF_DATASETS_CACHE) / "morph_trl" / "prepared"
            folder.mkdir(parents=True, exist_ok=True)
            file = str(folder / f"{key}.arrow")
        features = Features(self.features() | {name: dataset.features[name] for name in self.carried})
        write = partial(
            dataset.map,
            batched=True,
            batch_size=BATCH,
            writer_batch_size=BATCH,
            remove_columns=dataset.column_names,
            features=features,
            cache_file_name=file,
            new_fingerprint=key,
            desc="Tokenizing",
        )
        workers = self.encoder.settings.num_proc
        if workers is None:  # a feature's hooks may use libraries that do not survive a fork
            workers = 1 if self.encoder.features else default_workers(len(dataset))
        elif workers < 0 or (workers > 1 and not can_fork()):
            return write(lambda batch: self.table(rows_of(batch)), num_proc=workers)
        # Values that come from the user's columns are left for `datasets` to convert.
        schema = None if self.carried or self.encoder.form == "tokens" else features.arrow_schema

        def table_at(start: int) -> Batch | pa.Table:
            table = self.table(rows_of(dataset[start : start + BATCH]))
            return table if schema is None else pa.table(table, schema)

        with closing(forked_map(table_at, range(0, len(dataset), BATCH), workers)) as tables:
            return write(lambda _: next(tables))

    def keeps(self, batch: Batch) -> list[bool]:
        """For a stream of prompts: which rows are usable."""
        return [self.counter.keeps(e, self.encoder.settings.skip_broken) for e in self.encoder(rows_of(batch))]

    def kept_rows(self, batch: Batch) -> Batch:
        """For any other stream: the usable rows, tokenized."""
        rows = rows_of(batch)
        kept = [
            row | example.ids
            for row, example in zip(rows, self.encoder(rows), strict=True)
            if self.counter.keeps(example, self.encoder.settings.skip_broken)
        ]
        return {name: [row[name] for row in kept] for name in (*self.outputs, *self.carried)}


def _cache_key(dataset: Dataset, encoder: RowEncoder) -> str:
    """A hash of everything that the tokenized rows depend on."""
    tokenizer = encoder.tokenizer
    # A sample catches what the vocabulary does not: whether BOS is added, or a template that prints today's date.
    sample = [encode_prompt(tokenizer, "a")]
    with suppress(MorphError):  # there may be no template
        sample.append(encode_prompt(tokenizer, [{"role": "user", "content": "a"}]))
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend is not None else sorted(tokenizer.get_vocab().items())
    settings = replace(encoder.settings, num_proc=None, skip_broken=False, template=None)
    tokens = (vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens, sample)
    rows = (dataset._fingerprint, [feature.fingerprint(dataset, settings) for feature in encoder.features])
    return f"{row_hash((rows, encoder.form, encoder.wrap, encoder.labelled, settings, tokens, code_digest())):016x}"


def _eval_questions(eval_dataset: Rows | dict[str, Rows] | None, settings: Settings) -> np.ndarray:
    """The `question_digest` of each evaluation row, from one dataset or a dict of them."""
    parts = eval_dataset.values() if isinstance(eval_dataset, dict) else [] if eval_dataset is None else [eval_dataset]
    rows = (
        row
        for part in parts
        for row in iter_rows(part.with_format(None) if isinstance(part, Dataset) else first_rows(part, STREAM_SAMPLE))
    )
    digests = np.fromiter((question_digest(row, settings.dataset_text_field) for row in rows), np.int64)
    return digests[digests != 0]
