"""Multi-turn chat with a saved model, in the prompt format that it was trained on, with streamed answers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from morph_trl.data.job import NO_JOB, job_of
from morph_trl.data.reasoning import THINK, decode_completion
from morph_trl.data.tags import split_prompt
from morph_trl.data.templates import encode_prompt, stop_token_ids, template_name
from morph_trl.evaluation.answers import Answerer, fit_texts
from morph_trl.evaluation.completions import Decoding, context_length, opened_reasoning, with_template
from morph_trl.evaluation.hooks import NO_OPTIONS, ChatFeature, FeatureOptions, feature_names
from morph_trl.evaluation.prompting import language_tags
from morph_trl.fastpath.packing import Weights
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.feature import hook_classes
from morph_trl.models.hardware import oom_advice
from morph_trl.models.hooks import Source
from morph_trl.models.saved import saved_components, saved_record
from morph_trl.tasks.registry import task_of_job
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Message, Model, Tokenizer

Writer = Callable[[str], None]
Decoder = Callable[[list[int], bool], str]  # a turn's ids, and whether it is complete, to the text to show


class Conversation:
    """The history of one chat. Construction validates the options and needs no weights; `answer` takes the model.

    Attributes:
        has_turns: False for a model that was trained on raw text or on single sentences.
        keeps_history: Whether earlier exchanges are part of the prompt.
        extra_positions: The positions that the model adds to each prompt.
        tools: The schemas of the tools that the prompt offers.
        stops: The token ids that end a turn.
        decode: Replaces plain decoding of the streamed answer.
        job: What the model remembers of its training, which decides how a message is put to it.
        answerer: Holds a classifier or an extractor to its labels or schema.
    """

    def __init__(
        self,
        path: Source,
        tokenizer: Tokenizer,
        decoding: Decoding,
        system: str | None = None,
        options: FeatureOptions = NO_OPTIONS,
        weights: Weights | None = None,
        ignore_job: bool = False,
    ) -> None:
        self.path, self.decoding, self.system, self.options = path, decoding, system, options
        self.record, self.components = saved_record(path), saved_components(path)
        self.raw = self.record.get("template") == "none"
        self.tokenizer = tokenizer if self.raw else with_template(tokenizer, None)
        self.translates = not self.raw and template_name(self.tokenizer) == "translation"
        self.has_turns = self.keeps_history = not (self.raw or self.translates)
        self.extra_positions, self.stops = 0, stop_token_ids(self.tokenizer)
        self.tools: list[JsonDict] = []
        self.decode: Decoder | None = None
        self.turns: list[Message] = []
        self.weights = weights
        self.confidence: float | None = None  # of a classifier's latest answer
        self._sampler: Sampler | None = None
        names = feature_names(options, tokenizer=tokenizer, paths=[path])
        self.features = [cls(self) for cls in hook_classes(ChatFeature, names).values()]
        self.job = NO_JOB if ignore_job else job_of(tokenizer)
        self.answerer = Answerer(self.tokenizer, task_of_job(self.job)) if self.job.task else None
        if self.job.pattern and self.has_turns:
            self.keeps_history = False
            logger.info(f"The model answers each line alone, for {self.job.task or repr(self.job.pattern)}.")
        if not self.has_turns:
            what = "raw text, so it continues" if self.raw else "single sentences, so it translates"
            if system:
                raise MorphError(f"The model was trained on {what} each line alone, with no system message.")
            logger.info(f"The model was trained on {what} each line alone.")

    @property
    def system_turns(self) -> list[Message]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def answer(self, model: Model, text: str, write: Writer, write_reasoning: Writer | None = None) -> bool:
        """Stream the answer to `write`, and add it to the history. Returns whether it ended with a stop token.

        Reasoning goes to `write_reasoning` only, and stays out of the history.
        """
        if self.translates and not split_prompt(text):
            tags = " ".join(language_tags(self.tokenizer))
            logger.warning(f"A sentence needs its language and the wanted one, as in <vi>Xin chào<en>. Tags: {tags}")
        text = self.job.message(text.strip() if self.answerer else text)
        if self.answerer:
            (text,) = fit_texts(self.tokenizer, [text], self.answerer.task.max_input_tokens)
        question: Message = {"role": "user", "content": text}
        for feature in self.features:
            text = feature.before_answer(model, text)
        if self.answerer:
            return self._answer_for_task(model, self.answerer, text, write)
        generate = partial(self._generate, model, text, write, write_reasoning)
        first = generate([])
        continued = next(filter(None, (feature.continue_answer(first, generate) for feature in self.features)), None)
        replies, finished = continued or ([{"role": "assistant", "content": first.text}], first.finished)
        if self.keeps_history:
            self.turns += [question, *replies]
        return finished

    def _generate(
        self, model: Model, text: str, write: Writer, write_reasoning: Writer | None, replies: list[Message]
    ) -> TextStream:
        """Generate one assistant turn, after the user's `text` and the `replies` to it so far."""
        ids, room = self._prompt([{"role": "user", "content": text}, *replies], context_length(model))
        opened = bool(opened_reasoning(self.tokenizer, ids))
        stream = TextStream(self.tokenizer, self.stops, write, self.decode, write_reasoning, opened)
        for feature in self.features:
            ids = feature.wrap_prompt(model, ids)
            if write_reasoning and (unwritten := feature.reasoning(model, ids)):
                write_reasoning(unwritten)
        with oom_advice(["start a new conversation with /clear", "load the weights with --load_in_4bit"]):
            self.sampler(model).stream(ids, Sampling(room, self.stops, self.decoding.temperature), stream)
        return stream

    def _answer_for_task(self, model: Model, answerer: Answerer, text: str, write: Writer) -> bool:
        prompt: str | list[Message] = [*self.system_turns, {"role": "user", "content": text}]
        for feature in self.features:
            prompt = feature.wrap_messages(prompt)
        (sample,) = answerer.generate(
            self.sampler(model), [{"prompt": prompt, "skill_token": self.options.skill}], self.decoding, None
        )
        write(sample.text)
        self.confidence = sample.columns.get("confidence")
        return sample.finished

    def sampler(self, model: Model) -> Sampler:
        """The one that holds `model`'s packed weights and the KV cache of the turns so far."""
        if self._sampler is None or self._sampler.model is not model:
            self._sampler = Sampler(model, self.weights)
        return self._sampler

    def _prompt(self, latest: list[Message], context: int | None) -> tuple[list[int], int]:
        """The prompt's ids and the answer's token budget. The oldest exchanges are dropped if the context is full."""
        wanted, forgotten = self.decoding.max_new_tokens, 0
        starts = [*(place for place, turn in enumerate(self.turns) if turn["role"] == "user"), len(self.turns)]
        while True:
            turns = [*self.system_turns, *self.turns[starts[forgotten] :], *latest]
            prompt = latest[0]["content"] if self.raw else turns
            for feature in self.features:
                prompt = feature.wrap_messages(prompt)
            ids = encode_prompt(self.tokenizer, prompt, self.tools)
            room = context - len(ids) - self.extra_positions if context else wanted
            if not context or room >= min(wanted, context // 4) or starts[forgotten] == len(self.turns):
                break
            forgotten += 1
        if room < 1:
            raise MorphError(f"The message takes {len(ids):,} tokens, and the model has {context:,}. Shorten it.")
        if forgotten:
            logger.warning(f"The model's {context:,} positions are full. Earliest exchanges forgotten: {forgotten}.")
            del self.turns[: starts[forgotten]]
        return ids, min(wanted, room)


class TextStream:
    """A `streamer` for `generate`. Its pieces join to the answer: stripped, with no reasoning and no stop token.

    Transformers' `TextStreamer` waits for whole words, and prints a stop token that is not a special one.

    Args:
        decode: Replaces plain decoding, for example to hide tool calls.
        opened: Whether the prompt ends inside a reasoning block.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: list[int],
        write: Writer,
        decode: Decoder | None = None,
        write_reasoning: Writer | None = None,
        opened: bool = False,
    ) -> None:
        self.tokenizer, self.stops, self.decode, self.opened = tokenizer, stops, decode, opened
        self.write, self.write_reasoning = write, write_reasoning
        self.written: list[int] = []  # with the stop token
        self.text, self.reasoning, self.finished = "", "", False
        self._saw_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._saw_prompt:
            self.written += tokens.flatten().tolist()
            self.finished = self.written[-1] in self.stops
            self._flush(final=self.finished)
        self._saw_prompt = True

    def end(self) -> None:
        self._flush(final=True)

    def _flush(self, final: bool) -> None:
        ids = self.written[:-1] if self.finished else self.written
        text = self.decode(ids, final) if self.decode else decode_completion(self.tokenizer, ids)
        # Hold back an incomplete UTF-8 character, and whitespace that may turn out to be trailing.
        text = (text if final else text.rstrip("\ufffd")).strip()
        if not final and THINK.open.startswith(text):
            return
        if self.opened or text.startswith(THINK.open):
            thought, closed, answer = text.removeprefix(THINK.open).partition(THINK.close)
            # Hold back what may be the start of the closing tag.
            self._stream_reasoning(thought.strip() + "\n" if closed or final else thought[: -len(THINK.close)].strip())
            # A model that ignores the prompt's open block, and stops, has answered.
            text = answer.strip() if closed or not self.finished or text.startswith(THINK.open) else text
        if len(text) > len(self.text):
            self.write(text[len(self.text) :])
            self.text = text

    def _stream_reasoning(self, reasoning: str) -> None:
        if self.write_reasoning and reasoning.strip() and len(reasoning) > len(self.reasoning):
            self.write_reasoning(reasoning[len(self.reasoning) :])
            self.reasoning = reasoning
