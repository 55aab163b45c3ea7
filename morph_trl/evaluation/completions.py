"""Generate text completions for dataset rows, under the model's chat template."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from morph_trl.data.chat import set_default_system, split_default_system
from morph_trl.data.defaults import default_kwargs, set_default_kwargs
from morph_trl.data.templates import apply_template, encode_prompt, stop_token_ids, text_and_end
from morph_trl.evaluation.hooks import evaluation_features, feature_names
from morph_trl.fastpath import sampler
from morph_trl.fastpath.beams import MOST_BEAMS, beam_search
from morph_trl.fastpath.sampling import Sampling, seeded
from morph_trl.rewards.completions import open_reasoning_tag
from morph_trl.tasks.base import Task
from morph_trl.tasks.table import TableTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Model, Row, Tokenizer


@dataclass(frozen=True)
class Decoding:
    """Decoding settings. They are validated on construction, so build this before loading weights."""

    samples: int
    temperature: float
    max_new_tokens: int
    batch_size: int
    seed: int

    @classmethod
    def of(
        cls,
        task: Task,
        samples: int,
        temperature: float | None,
        max_new_tokens: int | None,
        batch_size: int,
        seed: int,
        num_beams: int = 1,
    ) -> Decoding:
        """Fill in the defaults: the task's `max_new_tokens`, and temperature 0 for one sample or 1 for several."""
        temperature = float(samples > 1) if temperature is None else float(temperature)
        max_new_tokens = task.max_new_tokens if max_new_tokens is None else max_new_tokens
        if num_beams == 1:
            return cls(samples, temperature, max_new_tokens, batch_size, seed)
        if isinstance(task, TableTask):
            raise MorphError(
                f"The {task.name} task constrains its answers, and has no beam search. Leave `num_beams` out."
            )
        return BeamSearch(samples, temperature, max_new_tokens, batch_size, seed, num_beams)

    def within(self, most_tokens: int | None) -> Decoding:
        return replace(self, max_new_tokens=min(most_tokens or self.max_new_tokens, self.max_new_tokens))

    def __post_init__(self) -> None:
        for name in ("samples", "max_new_tokens", "batch_size"):
            if getattr(self, name) < 1:
                raise MorphError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if not 0 <= self.temperature < float("inf"):
            raise MorphError(f"temperature must be 0 (greedy) or a positive number, not {self.temperature}.")
        if not 0 <= self.seed < 2**32:
            raise MorphError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if self.samples > 1 and self.temperature == 0:
            raise MorphError(f"At temperature 0 all {self.samples} samples would be the same. Raise the temperature.")

    def with_derived_seed(self, index: int) -> Decoding:
        """A copy with an independent seed for each `index`, such as a rank or a batch number."""
        return replace(self, seed=int(np.random.SeedSequence([self.seed, index]).generate_state(1)[0]))


@dataclass(frozen=True)
class BeamSearch(Decoding):
    """The completion with the best mean log-probability, by Transformers' search. `batch_size` counts beams."""

    num_beams: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.num_beams <= MOST_BEAMS:
            raise MorphError(f"num_beams must be from 1 to {MOST_BEAMS}, not {self.num_beams}.")
        if self.temperature:
            raise MorphError("Beam search gives one answer and does not sample. Leave `samples` and `temperature` out.")


@dataclass
class Sample:
    """One completion, whether it ended with a stop token, and any columns and metrics for its graded row."""

    text: str
    finished: bool
    columns: Row = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


def with_template(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """The tokenizer if it has a chat template; else a copy with the template `name`."""
    if tokenizer.chat_template:
        return tokenizer
    copy = deepcopy(tokenizer)
    if apply_template(copy, name, conversational=True):
        logger.info("The model has no chat template and no chat tokens, so prompts use 'User:' and 'Assistant:'.")
        copy = deepcopy(tokenizer)
        apply_template(copy, "user_assistant", conversational=True)
    return copy


def with_default_system(tokenizer: Tokenizer, system: str | None) -> Tokenizer:
    """A copy with the default system message `system`, if the tokenizer has a chat template that stores none."""
    if system is not None and tokenizer.chat_template and split_default_system(tokenizer.chat_template)[0] is None:
        set_default_system(tokenizer := deepcopy(tokenizer), system)
    return tokenizer


def with_trained_defaults(tokenizer: Tokenizer, trained: Tokenizer) -> Tokenizer:
    """A baseline's tokenizer, or a copy that has the template kwargs and system message of the trained model."""
    tokenizer = with_default_system(tokenizer, split_default_system(trained.chat_template)[0])
    own = default_kwargs(tokenizer)
    if missing := {name: value for name, value in default_kwargs(trained).items() if name not in own}:
        set_default_kwargs(tokenizer := deepcopy(tokenizer), missing)
    return tokenizer


def context_length(model: Model) -> int | None:
    """The model's maximum sequence length, if its config states one."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def prompt_ids(tokenizer: Tokenizer, row: Row) -> list[int]:
    """The row's prompt as in training, with its `tools` and `chat_template_kwargs`."""
    return encode_prompt(tokenizer, row["prompt"], row.get("tools"), row.get("chat_template_kwargs"))


def model_prompts(model: Model, tokenizer: Tokenizer, rows: list[Row]) -> list[list[int]]:
    """Each row's `prompt_ids`, with what the model's features mark in them."""
    prompts = [prompt_ids(tokenizer, row) for row in rows]
    for feature in evaluation_features(feature_names(model=model)):
        prompts = feature.wrap_prompts(model, rows, prompts)
    return prompts


def opened_reasoning(tokenizer: Tokenizer, prompt: list[int]) -> str:
    """The tag, such as `<think>`, with which `prompt` ends by opening a reasoning block; else ""."""
    tail = [token for token in prompt[-24:] if token < len(tokenizer)]  # larger ids stand for images
    return open_reasoning_tag(tokenizer.decode(tail))


def reopen_reasoning(tokenizer: Tokenizer, row: Row, samples: list[Sample]) -> None:
    """If the prompt opens `<think>`, prepend it to each truncated sample, whose reasoning would pass for an answer."""
    truncated = [sample for sample in samples if not sample.finished]
    if truncated and (tag := opened_reasoning(tokenizer, prompt_ids(tokenizer, row))):
        for sample in truncated:
            sample.text = tag + sample.text


def complete(
    model: Model, tokenizer: Tokenizer, rows: list[Row], decoding: Decoding, progress: str | None = None
) -> tuple[list[str], list[bool]]:
    """The text of every sample, grouped by row, and whether each ended with a stop token."""
    stops = stop_token_ids(tokenizer)
    generated = generate_ids(model, tokenizer, rows, decoding, stops, progress)
    read = [text_and_end(tokenizer, ids, stops) for ids in generated]
    return [text for text, _ in read], [ended for _, ended in read]


def generate_ids(
    model: Model,
    tokenizer: Tokenizer,
    rows: list[Row],
    decoding: Decoding,
    stops: list[int],
    progress: str | None = None,
) -> list[list[int]]:
    """The token ids of every sample, grouped by row, each with its stop token if it reached one."""
    prompts = model_prompts(model, tokenizer, rows)
    repeated = [ids for ids in prompts for _ in range(decoding.samples)]
    sampling = Sampling(decoding.max_new_tokens, stops, temperature=decoding.temperature)
    if isinstance(decoding, BeamSearch):
        return beam_search(model, prompts, sampling, decoding.num_beams, decoding.batch_size, progress)
    with seeded(decoding.seed, model.device):
        return sampler.generate(model, repeated, sampling, batch_size=decoding.batch_size, progress=progress)
