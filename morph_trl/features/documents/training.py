"""Training with `document_module`: fits its ranking, and puts the retrieved parts into the rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset
from torch.nn.functional import normalize
from transformers import PreTrainedTokenizerBase, Trainer

from morph_trl.data.attachments import ASKING, DOCUMENT
from morph_trl.data.examples import row_hash
from morph_trl.data.holdout import sample_indices
from morph_trl.data.summary import STREAM_SAMPLE
from morph_trl.data.templates import first_rows
from morph_trl.feature import Feature, Rows
from morph_trl.features.components.active import sidecar_of
from morph_trl.features.components.adding import skills_being_added
from morph_trl.features.components.dataset import has_column
from morph_trl.features.documents.projection import RankingExample, fit_projection
from morph_trl.features.documents.questions import as_words, questions_of
from morph_trl.features.documents.reranking import Candidates, fit_share
from morph_trl.features.documents.retriever import NAME, Retriever, by_document
from morph_trl.models.saved import absolute_name
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs, Row

MAX_FIT_ROWS = 2000
_MAX_RERANKED = 600  # questions; each may encode all its candidates again
_BATCH_SIZE = 1000


class DocumentTraining(Feature):
    keeps_direct_layers = True
    retriever: Retriever | None = None

    def check(self) -> None:
        run = self.run
        if (config := run.components.get(NAME)) is None or run.train is None:
            return
        if (limit := getattr(run.args, "max_length", None)) and config.budget >= limit:
            raise MorphError(
                f"The `budget` of {NAME}, {config.budget:,} tokens, leaves no room for an answer in a `max_length` of "
                f"{limit:,}. Raise that, or lower the budget, as in "
                f"--components '{{{NAME}: {{budget: {limit // 2}}}}}'."
            )
        config = run.components[NAME] = replace(config, encoder=absolute_name(os.path.expanduser(config.encoder)))
        self.retriever = Retriever(config, run.args.device)

    def configure(self, init_kwargs: Kwargs) -> None:
        run = self.run
        if self.retriever is None:
            return
        trained = None if run.new_adapter else Retriever.of(init_kwargs["model"])
        self.retriever = trained or self.retriever
        if skills_being_added(init_kwargs["model"]):
            logger.info(f"{NAME} keeps its ranking, which the earlier skills rely on.")
        elif run.method.supervised and has_column(run.train, DOCUMENT):
            with PartialState().local_main_process_first():  # the other ranks then find the documents encoded
                _fit(self.retriever, run.train, run.args.seed)
        elif trained is None:
            logger.warning(f"{NAME} keeps its untrained ranking, which is fitted in SFT only.")
        run.reported = False  # a recipe's summary counted the tokens before retrieval

    def prepare(self, dataset: Rows, tokenizer: PreTrainedTokenizerBase) -> Rows:
        return _with_parts(dataset, tokenizer, self.retriever)

    def setup_model(self, trainer: Trainer) -> None:
        """Store the ranking in the adapter, which saves it with its weights."""
        if self.retriever is not None and (sidecar := sidecar_of(trainer.model)) is not None:
            module = sidecar.lora_morph[trainer.model.active_adapter][NAME]
            module.projection = self.retriever.projection.to(module.projection.device, copy=True)
            module.rerank_share.fill_(self.retriever.rerank_share)


def _fit(retriever: Retriever, dataset: Rows, seed: int) -> None:
    """Fit the projection, and then the reranking, on the questions whose answer occurs in their document."""
    rows, examples, answered, asked = _sample(dataset, seed), [], [], 0
    for number, (text, indices) in enumerate(by_document(rows)):
        document = retriever.encoder.document(text, retriever.config.part_tokens)
        words = [as_words(text[start:stop]) for start, stop in document.spans]
        found = []
        for question in (question for index in indices for question in questions_of(rows[index])):
            asked += 1
            if (answer := as_words(question.answer)) and any(holds := [answer in part for part in words]):
                found.append((question.text, torch.tensor(holds)))
        for vector, (query, right) in zip(retriever.encoder([question for question, _ in found]), found, strict=True):
            examples.append(RankingExample.of(vector, retriever.projection, document.vectors, right, number))
            answered.append((document, query, vector, right))
    retriever.projection, outcome = fit_projection(examples, retriever.projection, seed)
    logger.info(
        f"{NAME}: {len(examples):,} of {asked:,} questions have their answer in a part. The projection {outcome}."
    )
    reranked = []
    for index in sample_indices(len(answered), min(len(answered), _MAX_RERANKED), seed):
        document, query, vector, right = answered[index]
        cosines = document.vectors @ normalize(vector @ retriever.projection, dim=0)
        reranked.append((Candidates.of(retriever.encoder, document, query, cosines), right))
    retriever.rerank_share, outcome = fit_share(reranked, retriever.rerank_share)
    logger.info(f"{NAME}: reranking {outcome}.")


def _sample(dataset: Rows, seed: int) -> list[Row]:
    """Sample the rows to fit on. The others are left empty, so that errors name the right row number."""
    if not isinstance(dataset, Dataset):
        return first_rows(dataset.with_format(None), STREAM_SAMPLE)
    dataset = dataset.with_format(None)
    places = np.flatnonzero([bool(document) for document in dataset[DOCUMENT]])
    if len(places) > MAX_FIT_ROWS:
        logger.info(f"{NAME}: fitting on a sample of {MAX_FIT_ROWS:,} of the {len(places):,} rows with a document.")
        places = sample_indices(places, MAX_FIT_ROWS, seed)
    chosen = dict(zip(places.tolist(), dataset.select(places), strict=True))
    return [chosen.get(index, {}) for index in range(len(dataset))]


def _with_parts(dataset: Rows, tokenizer: PreTrainedTokenizerBase, retriever: Retriever | None) -> Rows:
    """Prepend the best parts of each row's document to its questions."""
    if retriever is None or not has_column(dataset, DOCUMENT):
        return dataset
    dataset = dataset.with_format(None)

    def rewritten(batch: Mapping[str, list], indices: Sequence[int]) -> dict[str, list]:
        rows = [dict(zip(batch.keys(), values, strict=True)) for values in zip(*batch.values(), strict=True)]
        shown = retriever.show(tokenizer, rows, indices[0])
        return {column: [own.row[column] for own in shown] for column in ASKING if column in batch}

    if not isinstance(dataset, Dataset):
        return dataset.map(rewritten, with_indices=True, batched=True, batch_size=64, features=dataset.features)
    # A file can change under the same path, so fingerprint the rewritten text and bypass the `datasets` cache.
    batches = [rewritten(batch, [number * _BATCH_SIZE]) for number, batch in enumerate(dataset.iter(_BATCH_SIZE))]
    return dataset.map(
        lambda _, indices: batches[indices[0] // _BATCH_SIZE],
        with_indices=True,
        batched=True,
        batch_size=_BATCH_SIZE,
        features=dataset.features,
        keep_in_memory=True,
        load_from_cache_file=False,
        new_fingerprint=f"{row_hash((dataset._fingerprint, [row_hash(batch) for batch in batches])):016x}",
        desc="Adding the documents' parts",
    )
