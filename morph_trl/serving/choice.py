"""One choice of a request: it picks its own tokens in the engine's batch, and reports its text as it comes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from morph_trl.evaluation.completions import Sample, opened_reasoning
from morph_trl.evaluation.conversation import TextStream
from morph_trl.fastpath.guided import Constraint, Picker
from morph_trl.fastpath.sampling import Sampling, seeded
from morph_trl.serving.protocol import Request
from morph_trl.utils.types import JsonDict, Tokenizer

_CONTEXT = 8  # tokens of a raw prompt that its completion is decoded after, for the space between them


@dataclass
class Delta:
    """What a choice has added. Its last one has a `finish_reason`."""

    index: int
    content: str = ""
    reasoning: str = ""
    calls: list[JsonDict] = field(default_factory=list)  # each with a `name` and `arguments`
    finish_reason: str | None = None
    confidence: float | None = None
    tokens: int = 0  # of the whole completion, in the last one


class CallReader(Protocol):
    """The tool-call syntax of a chat template."""

    stops: list[int]

    def before_calls(self, ids: list[int], whole: bool) -> str: ...

    def calls_in(self, ids: list[int], schemas: list[JsonDict]) -> list[JsonDict] | None: ...


@dataclass
class Plan:
    """How to answer one prompt.

    Args:
        constraint: Makes each choice's own.
        read: Gives the whole answer of a task at its end, in place of streamed text.
        calls: Parses the calls of `tools`, if the model may make some.
        forces_call: Whether the answer is the JSON of one call.
        raw: Whether the answer continues the prompt, and so keeps its whitespace.
    """

    ids: list[int]
    sampling: Sampling
    constraint: Callable[[], Constraint] | None = None
    read: Callable[[Picker], Sample] | None = None
    calls: CallReader | None = None
    tools: list[JsonDict] = field(default_factory=list)
    max_calls: int | None = None
    forces_call: bool = False
    raw: bool = False


class StopTexts:
    """Passes text on up to the first of `stops`. What may be the start of one is held back."""

    def __init__(self, stops: list[str]) -> None:
        self.stops, self.held, self.found = stops, "", False

    def take(self, text: str, final: bool = False) -> str:
        if self.found:
            return ""
        text, self.held = self.held + text, ""
        if places := [place for stop in self.stops if (place := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(places)]
        starts = range(max(len(text) - max(map(len, self.stops), default=0), 0), 0 if final else len(text))
        cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self.stops)), len(text))
        self.held = text[cut:]
        return text[:cut]


class Choice(Picker):
    """Any thread may `cancel` it. All else runs in the engine's, and so does `emit`."""

    def __init__(
        self, index: int, plan: Plan, request: Request, tokenizer: Tokenizer, emit: Callable[[Delta], None]
    ) -> None:
        super().__init__(plan.sampling, plan.constraint() if plan.constraint else None)
        self.index, self.plan, self.request, self.tokenizer, self.emit = index, plan, request, tokenizer, emit
        self._delta, self._stop, self._shown = Delta(index), StopTexts(request.stop_texts), ""
        hide, opened = plan.calls.before_calls if plan.calls else None, opened_reasoning(tokenizer, plan.ids)
        stops = list(plan.sampling.stop_ids)
        self._stream = TextStream(
            tokenizer, stops, self._write, hide, self._think, bool(opened and not plan.constraint)
        )
        self._stream.put(torch.empty(0))  # which stands for the prompt
        self._seeds = None if request.seed is None else np.random.default_rng([request.seed % 2**64, index])

    def cancel(self) -> None:
        self.done = True

    def draw(self, logits: Tensor) -> int:
        request = self.request
        if request.presence_penalty or request.frequency_penalty:
            counts = Counter(self.tokens)
            penalties = [request.presence_penalty + request.frequency_penalty * count for count in counts.values()]
            logits[list(counts)] -= torch.tensor(penalties)
        if request.logit_bias:
            logits[list(request.logit_bias)] += torch.tensor(list(request.logit_bias.values()))
        if self._seeds is None or not self.sampling.temperature:
            return super().draw(logits)
        with seeded(int(self._seeds.integers(2**63)), logits.device):  # so that other requests do not matter
            return super().draw(logits)

    def pick(self, logits: Tensor) -> int:
        token = super().pick(logits)
        # Decoding the text takes time, so it waits for the end unless something needs it sooner.
        if not (self.plan.read or self.plan.forces_call) and (self.done or self.request.stream or self._stop.stops):
            self._decode()
        self.done = self.done or self._stop.found
        if self.done:
            self._finish()
        if self.done or self._delta.content or self._delta.reasoning:
            self.emit(self._delta)
            self._delta = Delta(self.index)
        return token

    @property
    def _said(self) -> list[int]:
        return self.tokens[:-1] if self.tokens[-1] in self.sampling.stop_ids else self.tokens

    def _decode(self) -> None:
        if not self.plan.raw:
            self._stream.put(torch.tensor(self.tokens[len(self._stream.written) :]))
            if self.done:
                self._stream.end()
            return
        context = [token for token in self.plan.ids[-_CONTEXT:] if token < len(self.tokenizer)]
        before, text = (
            self.tokenizer.decode(context + ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in ([], self._said)
        )
        text = text[len(before) :] if self.done else text[len(before) :].rstrip("\ufffd")
        self._write(text[len(self._shown) :])

    def _write(self, text: str) -> None:
        self._shown += text
        self._delta.content += self._stop.take(text)

    def _think(self, text: str) -> None:
        self._delta.reasoning += text

    def _finish(self) -> None:
        plan, delta, ended = self.plan, self._delta, self.ended
        if plan.read:
            sample = plan.read(self)
            self._write(sample.text)
            delta.confidence, ended = sample.columns.get("confidence"), sample.finished
        elif plan.forces_call or plan.calls and not self._stop.found:
            text = self.tokenizer.decode(self._said).strip()
            if plan.forces_call:
                calls = [json.loads(text)] if ended else None
            else:
                calls = plan.calls.calls_in(self.tokens, plan.tools) if plan.calls and ended else None
            if calls is None and text.startswith(self._shown):  # a call that cannot be read stays text
                self._write(text[len(self._shown) :])
            delta.calls = (calls or [])[: plan.max_calls]
        delta.content += self._stop.take("", final=True)
        delta.finish_reason = "tool_calls" if delta.calls else "stop" if ended or self._stop.found else "length"
        delta.tokens = len(self.tokens)
