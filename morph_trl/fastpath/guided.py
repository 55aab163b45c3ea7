"""Guided decoding: each row has a `Guide`, which chooses its tokens and says when it is done.

So the rows of one batch can differ in their sampling settings, their limits and what they may answer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from morph_trl.fastpath.decoding import Batch
from morph_trl.fastpath.requests import Request
from morph_trl.fastpath.sampling import Sampling, non_finite_error
from morph_trl.models.common import head_logits
from morph_trl.models.hooks import Decoder
from morph_trl.utils.types import Kwargs


class Guide(Protocol):
    """Chooses one row's tokens."""

    done: bool
    max_tokens: int  # it is done after this many at the latest

    def pick(self, logits: Tensor) -> int:
        """The next token, from finite fp32 `logits` [vocabulary] on the CPU, which it may change."""


class Constraint(Protocol):
    """The tokens that may come next in one row's answer."""

    @property
    def complete(self) -> bool:
        """Whether the tokens so far are a whole answer."""

    def restrict(self, logits: Tensor) -> Tensor:
        """`logits` [vocabulary], with -inf for every token that may not come next."""

    def advance(self, token: int, logits: Tensor) -> list[int] | None:
        """Take `token`, chosen from the restricted `logits`. Returns the remaining tokens, once they are known.

        Those need no pass of the model. They end in a stop token.
        """


class Picker:
    """A `Guide` that samples under `sampling` and an optional `constraint`.

    Attributes:
        tokens: The completion so far, with its stop token once it has one.
    """

    def __init__(self, sampling: Sampling, constraint: Constraint | None = None) -> None:
        self.sampling, self.constraint, self.max_tokens = sampling, constraint, sampling.max_new_tokens
        self.tokens: list[int] = []
        self.done = False

    def pick(self, logits: Tensor) -> int:
        if self.constraint:
            logits = self.constraint.restrict(logits)
        token = self.draw(logits)
        rest = self.constraint.advance(token, logits) if self.constraint else None
        self.tokens += [token, *(rest or ())]
        self.done = self.done or self.tokens[-1] in self.sampling.stop_ids or len(self.tokens) >= self.max_tokens
        return token

    @property
    def ended(self) -> bool:
        """Whether the answer is whole, and was not cut off."""
        return self.tokens[-1] in self.sampling.stop_ids and (self.constraint is None or self.constraint.complete)

    def draw(self, logits: Tensor) -> int:
        # NumPy's argmax is vectorized, and ten times as fast as torch's.
        return int(self.sampling.draw(logits[None]) if self.sampling.temperature else logits.numpy().argmax())


@dataclass(kw_only=True)
class GuidedRequest(Request):
    guide: Guide


def _pick_each(lm: PreTrainedModel, guides: Sequence[Guide], logits: Tensor) -> Tensor:
    """Each guide's token [rows]. One that is done already gets a filler."""
    on_cpu = logits.float().cpu()
    if not on_cpu.amax(-1).isfinite().all():
        raise non_finite_error(lm, "logits are")
    tokens = [0 if guide.done else guide.pick(row) for guide, row in zip(guides, on_cpu, strict=True)]
    return torch.tensor(tokens, device=logits.device)


class GuidedBatch(Batch):
    """Continuous batching of `GuidedRequest`s, one token a step."""

    rows: list[GuidedRequest]  # type: ignore[assignment]

    def _prefill(self, entering: list[Request], slots: int, more_wait: bool) -> list[list[int]]:
        # More rows may come at any time, and most will begin as these do.
        return super()._prefill(entering, slots, True)

    def _duplicates(self, rows: list[Request]) -> None:
        return None

    def _draw(self, hidden: Tensor, duplicates: object = None) -> Tensor:
        guides = [row.guide for row in self.rows[-len(hidden) :]]  # in a prefill, those that have just entered
        return _pick_each(self.lm, guides, head_logits(self.lm, hidden))

    def _room(self) -> int:
        return 1

    def _runs_on(self, row: GuidedRequest) -> bool:  # type: ignore[override]
        return not row.guide.done


def decode_guided(lm: PreTrainedModel, decoder: Decoder, guides: list[Guide]) -> Iterator[None]:
    """Step a feature's own decoder until every guide is done. Yields after each step."""
    while True:
        tokens = _pick_each(lm, guides, head_logits(lm, decoder.hidden))
        yield
        if not any(unfinished := [not guide.done for guide in guides]):
            return
        if not all(unfinished):
            kept = decoder.keep(unfinished)
            guides, tokens = [guides[slot] for slot in kept], tokens[kept]
        decoder.step(tokens)


def generate_options(lm: PreTrainedModel, guides: list[Guide]) -> Kwargs:
    """The arguments under which Transformers' greedy `generate` follows `guides`."""

    def force(_: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, _pick_each(lm, guides, scores)[:, None], 0.0)

    def done(input_ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.tensor([guide.done for guide in guides], device=input_ids.device)

    return {"logits_processor": LogitsProcessorList([force]), "stopping_criteria": StoppingCriteriaList([done])}
