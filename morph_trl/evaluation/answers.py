"""Answering for a classification or extraction task, with decoding held to its labels or its schema."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from math import inf

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from morph_trl.data.chat import special_token_escaper
from morph_trl.data.job import job_of
from morph_trl.data.masks import encode
from morph_trl.evaluation.completions import Decoding, Sample, context_length, prompt_ids
from morph_trl.evaluation.constraints import AnswerFormat, JsonConstraint, LabelConstraint, Labels, json_grammar
from morph_trl.evaluation.hooks import evaluation_features, feature_names
from morph_trl.fastpath.guided import Constraint, Picker
from morph_trl.fastpath.guided_sampler import generate_guided
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling, seeded
from morph_trl.tasks.classification import Classification, words_of
from morph_trl.tasks.extraction import Extraction
from morph_trl.tasks.table import TableTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row, Tokenizer

_GAP = " ... "
_TOKEN_CHARACTERS = 16
# A prior on the calibration, which decides where few rows are held out: fine-tuned models are overconfident.
_PRIOR_MEAN, _PRIOR_SD = np.array([0.6, 0.0]), np.array([0.5, 1.5])


def fit_texts(tokenizer: Tokenizer, texts: Sequence[str], limit: int | None) -> list[str]:
    """`texts` as the model gets them: special tokens are text, and one of over `limit` tokens loses its middle."""
    reach = _TOKEN_CHARACTERS * limit if limit else inf  # so that a huge text is not tokenized whole
    ends = (text if len(text) <= 2 * reach else text[: int(reach)] + text[-int(reach) :] for text in texts)
    fitted, cut = list(map(special_token_escaper(tokenizer), ends)), 0
    long = [index for index, text in enumerate(fitted) if limit and len(text.encode()) > limit]
    for index, ids in zip(long, encode(tokenizer, [fitted[index] for index in long]), strict=True):
        if limit and len(ids) > limit:
            halves = (tokenizer.decode(part).strip("\ufffd ") for part in (ids[: limit // 2], ids[-(limit // 2) :]))
            fitted[index], cut = _GAP.join(halves), cut + 1
    if cut:
        logger.warning(
            f"{cut:,} of {len(texts):,} texts have over {limit} tokens, and lose their middle. The task option "
            "`max_input_tokens` sets that length in training."
        )
    return fitted


def with_fitted_prompts(tokenizer: Tokenizer, task: TableTask, rows: list[Row]) -> list[Row]:
    texts = fit_texts(tokenizer, [row["prompt"][-1]["content"] for row in rows], task.max_input_tokens)
    return [
        row | {"prompt": [*row["prompt"][:-1], {"role": "user", "content": text}]}
        for row, text in zip(rows, texts, strict=True)
    ]


class Answerer:
    """Builds each row's constraint, and reads its answer."""

    def __init__(self, tokenizer: Tokenizer, task: TableTask) -> None:
        self.tokenizer, self.task, self.form = tokenizer, task, AnswerFormat(tokenizer)
        if isinstance(task, Classification):
            words = [*map(words_of, task.names), *[task.no_label] * bool(task.multi_label)]
            several = (task.joiner, len(task.names)) if task.multi_label else ()
            self.labels = Labels(self.form, words, *several)
        elif isinstance(task, Extraction):
            self.grammar = json_grammar(self.form, task.schema)

    def prompt(self, row: Row) -> list[int]:
        options = self.form.options | (row.get("chat_template_kwargs") or {})
        return prompt_ids(self.tokenizer, row | {"chat_template_kwargs": options}) + self.form.opening

    def constraint(self, wanted: int, room: int | None, excluded: str | None = None) -> tuple[Constraint, int]:
        """One row's constraint, and the most tokens that its answer takes.

        Args:
            wanted: After this many tokens a JSON answer is closed.
            room: The positions that the model has left.
            excluded: A label that may not be given.
        """
        if isinstance(self.task, Classification):
            index = self.task.names.index(excluded) if excluded else None
            return LabelConstraint(self.labels, index), min(self.labels.max_tokens, room or self.labels.max_tokens)
        closing = len(str(self.task.remembered())) // 2  # enough to write every required key
        most = min(wanted + closing, room or wanted + closing)
        return JsonConstraint(self.form, self.grammar, min(wanted, max(most - closing, most // 2))), most

    def read(self, picker: Picker) -> Sample:
        """A classifier's sample has the column `confidence`, and its uncalibrated `log_odds`."""
        task, taken, ended = self.task, picker.constraint, picker.ended
        if not (isinstance(task, Classification) and isinstance(taken, LabelConstraint)):
            ids = [token for token in picker.tokens if token not in self.form.stops]
            text = self.form.vocabulary.decode_str(ids).strip()  # the very bytes that the schema has checked
            return Sample(text, ended and not (isinstance(taken, JsonConstraint) and taken.closed_early))
        job = job_of(self.tokenizer)
        confidence = calibrated(taken.log_odds, job.calibration if job.task == task.name else None)
        names = [task.names[index] for index in sorted(taken.chosen) if index < len(task.names)]
        return Sample(task.joined(names), ended, {"confidence": confidence, "log_odds": taken.log_odds})

    def generate(
        self, sampler: Sampler, rows: list[Row], decoding: Decoding, progress: str | None, excluded: Sequence[str] = ()
    ) -> list[Sample]:
        """Every sample, grouped by row. `excluded` may have a label for each row."""
        model = sampler.model
        prompts, context = list(map(self.prompt, rows)), context_length(model)
        if context and (longest := max(map(len, prompts))) >= context:
            raise MorphError(
                f"A prompt has {longest:,} tokens, and the model has {context:,} positions. Shorten the texts with the "
                "task option `max_input_tokens`."
            )
        for feature in evaluation_features(feature_names(model=model)):
            prompts = feature.wrap_prompts(model, rows, prompts)
        pickers = []
        for ids, label in zip_longest(prompts, excluded):
            for _ in range(decoding.samples):
                constraint, most = self.constraint(decoding.max_new_tokens, context and context - len(ids), label)
                pickers.append(Picker(Sampling(most, self.form.stops, decoding.temperature), constraint))
        repeated = [ids for ids in prompts for _ in range(decoding.samples)]
        with seeded(decoding.seed, model.device):
            generate_guided(sampler, repeated, pickers, decoding.batch_size, progress)
        return list(map(self.read, pickers))


def answerer_for(tokenizer: Tokenizer, task: TableTask) -> Answerer:
    """Building one takes about a second, so the latest is kept."""
    return _answerer(tokenizer, task, str(tokenizer.chat_template))


@lru_cache(maxsize=1)
def _answerer(tokenizer: Tokenizer, task: TableTask, template: str) -> Answerer:
    return Answerer(tokenizer, task)


def calibrated(log_odds: float, calibration: Sequence[float] | None) -> float:
    slope, intercept = calibration or (1.0, 0.0)
    return float(expit(slope * log_odds + intercept))


def fit_calibration(log_odds: Sequence[float], right: Sequence[float]) -> list[float]:
    """Platt scaling: the slope and intercept that best predict `right` from `log_odds`. It never changes the order."""
    x, sign = np.array(log_odds), 2 * np.array(right) - 1

    def loss(weights: np.ndarray) -> float:
        prior = (((weights - _PRIOR_MEAN) / _PRIOR_SD) ** 2).sum() / 2
        return prior - log_expit(sign * (weights[0] * x + weights[1])).sum()

    return minimize(loss, _PRIOR_MEAN, bounds=[(0.01, None), (None, None)]).x.tolist()
