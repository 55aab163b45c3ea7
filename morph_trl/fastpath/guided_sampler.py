"""Runs guided rows on any model that `Sampler` runs, from a list or from a queue that grows meanwhile."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.fastpath.batching import RowLimit, row_bytes
from morph_trl.fastpath.direct import Backbone
from morph_trl.fastpath.guided import Guide, GuidedBatch, GuidedRequest, decode_guided, generate_options
from morph_trl.fastpath.requests import queue_up
from morph_trl.fastpath.sampler import Sampler, transformers_generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.hooks import forward_hooks


class GuidedSampler:
    """Use it inside `sampler.prepared`, which gives the `backbone`.

    Args:
        batch_size: The most rows to run at once. Fewer are if memory is short.
        max_tokens: No guide's `max_tokens` is larger.
    """

    def __init__(self, sampler: Sampler, backbone: Backbone, batch_size: int, max_tokens: int) -> None:
        self.sampler, self.lm, self.hooks = sampler, sampler.lm, forward_hooks(sampler.lm)
        self.unsupported = bool(unsupported_reason(sampler.model))
        self.continuous = not (self.unsupported or self.hooks.decodes)
        bytes_of = partial(row_bytes, self.lm, new_tokens=0, padded_prefill=not self.continuous)
        self.limit, self._budget = RowLimit(batch_size, bytes_of, self.lm.device), 0
        self._backbone = backbone
        self._batch = sampler.batch(self.hooks, backbone, Sampling(max_tokens, ()), None, GuidedBatch)

    def request(self, prompt: list[int], guide: Guide, index: int = 0) -> GuidedRequest:
        """Raises MorphError if the model has too few positions for the row."""
        (marked,) = self.sampler.checked([prompt], Sampling(guide.max_tokens, ()), None)
        inputs = self.hooks.expand(np.array(marked))[0] if self.continuous else np.array(marked)
        self._budget = max(self._budget, guide.max_tokens)
        return GuidedRequest(index, inputs, guide=guide)

    def in_order(self, requests: list[GuidedRequest]) -> deque[GuidedRequest]:
        """`requests` in the order that computes least."""
        share = self.continuous and self.hooks.is_stateless and not self._batch.graph
        queued = queue_up([row.inputs for row in requests], self.limit.limit, share)
        return deque(replace(requests[row.index], prefix=row.prefix) for row in queued)

    def run(self, waiting: deque[GuidedRequest]) -> Iterator[None]:
        """Run until nothing waits and every guide is done. Whenever this yields, the caller may append to `waiting`.

        Where rows cannot join a running batch, they wait for the next.
        """
        if self.continuous:
            yield from (None for _ in self._batch.run(waiting, self._capacity))  # type: ignore[arg-type]
        while waiting:
            rows = [waiting.popleft()]
            while waiting and len(rows) < self._capacity(max(len(row.inputs) for row in (*rows, waiting[0]))):
                rows.append(waiting.popleft())
            prompts, guides = [row.inputs.tolist() for row in rows], [row.guide for row in rows]
            most = max(guide.max_tokens for guide in guides)
            if self.unsupported:
                options = generate_options(self.lm, guides)
                transformers_generate(self.sampler.model, prompts, Sampling(most, ()), **options)
                yield
            else:
                yield from decode_guided(self.lm, self.hooks.decoder(prompts, most, self._backbone), guides)
        self._budget = 0

    def _capacity(self, longest_prompt: int) -> int:
        return self.limit(longest_prompt + self._budget)


def generate_guided(
    sampler: Sampler, prompts: Sequence[list[int]], guides: Sequence[Guide], batch_size: int, progress: str | None
) -> None:
    """Run each of `prompts` until its guide is done."""
    most = max(guide.max_tokens for guide in guides)
    with (
        sampler.prepared(min(batch_size, len(prompts)), most * -(-len(prompts) // batch_size)) as backbone,
        tqdm(total=len(prompts), desc=progress, disable=progress is None, unit="row") as bar,
    ):
        guided = GuidedSampler(sampler, backbone, min(batch_size, len(prompts)), most)
        waiting = guided.in_order([guided.request(*pair) for pair in zip(prompts, guides, strict=True)])
        for _ in guided.run(waiting):
            bar.update(len(prompts) - len(waiting) - bar.n)
