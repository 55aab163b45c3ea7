"""What each component costs: its parameters, and its own time in a forward pass."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.scoring import sequence_log_probs
from morph_trl.features.components.active import ActiveComponents
from morph_trl.models.architectures import position_limit
from morph_trl.models.common import causal_lm

_TOKENS = 128
_HOOKS = ("embed", "write", "beside_mlp", "weigh", "gate", "read", "forward")


def cost_lines(model: nn.Module, active: ActiveComponents) -> list[str]:
    """A heading, and a line for each component. It runs the model twice."""
    lm = causal_lm(model)
    tokens = min(_TOKENS, (position_limit(lm.config) or 2 * _TOKENS) // 2)
    ids = [place % lm.config.vocab_size for place in range(tokens)]
    rows = [{"input_ids": ids, "labels": [IGNORE] * (tokens // 2) + ids[tokens // 2 :]}]
    sequence_log_probs(model, rows)  # the first pass of a size also builds kernels
    clock = _Clock(lm.device)
    for name, part in active.parts.items():
        vars(part).update({hook: partial(clock.run, name, getattr(part, hook)) for hook in _HOOKS})
    try:
        clock.run("", sequence_log_probs, model, rows)
    finally:
        for part in active.parts.values():
            for hook in _HOOKS:
                del vars(part)[hook]
    total = sum(clock.seconds.values())
    lines = [f"The components, in a forward pass of {tokens} tokens of text that takes {1000 * total:.0f} ms:"]
    for name, part in active.parts.items():
        count, seconds = sum(weight.numel() for weight in part.parameters()), clock.seconds.get(name, 0.0)
        skips = f", and skips {len(skipped)} sublayers" if (skipped := part.always_skipped()) else ""
        has_encoder = part.config.learns_from in ATTACHMENTS
        cost = (
            "and an encoder, which is not timed" if has_encoder else f"{1000 * seconds:.1f} ms ({seconds / total:.1%})"
        )
        lines.append(f"  {name}: {count:,} parameters, {cost}{skips}")
    return lines


class _Clock:
    """Seconds by name. Those of a nested call count for it alone."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds, self._running = device, dict[str, float](), list[str]()

    def run(self, name: str, function: Callable, *args: Any) -> object:
        start = self._now()
        self._running.append(name)
        try:
            return function(*args)
        finally:
            elapsed = self._now() - start
            self.seconds[self._running.pop()] = self.seconds.get(name, 0.0) + elapsed
            for outer in self._running[-1:]:
                self.seconds[outer] = self.seconds.get(outer, 0.0) - elapsed

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
