"""Replaying a decoding step as a CUDA graph, which launches its kernels without Python."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import TypeAlias

import torch
from torch import Tensor, nn

from morph_trl.fastpath.agreement import TOLERANCES, relative_error
from morph_trl.utils.logging import logger

SWITCH = "MORPH_TRL_CUDA_GRAPHS"
StepFunction: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # from tokens and lengths to hidden states
_STATELESS_HOOKS = ("morph_trl.", "transformers.", "peft.")  # casts, and what checkpointing needs
_CAPTURING = Lock()  # the side stream and the sync debug mode belong to the whole process


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def wants_graphs(device: torch.device) -> bool:
    return can_capture(device) and os.environ.get(SWITCH) != "0"


def has_foreign_hooks(backbone: nn.Module) -> bool:
    """Whether the user or another library has hooked a module. A replay would not call the hook."""
    hooks = [hook for m in backbone.modules() for hook in (*m._forward_pre_hooks.values(), *m._forward_hooks.values())]
    owners = (str(getattr(getattr(hook, "func", hook), "__module__", None)) for hook in hooks)  # `func`: of a partial
    return any(not name.startswith(_STATELESS_HOOKS) for name in owners)


class StepGraph:
    """The graph of the latest shape of step. It is compared with the eager step first.

    Attributes:
        failure: Why steps run eagerly from now on, if they do.
        replays: How many steps a graph has run.
    """

    def __init__(self) -> None:
        self.failure: str | None = None
        self.replays = 0
        self._replay: StepFunction | None = None

    def reset(self) -> None:
        """Call it whenever the step's shapes change, or a tensor that it reads moves."""
        self._replay = None

    def run(self, step: StepFunction, tokens: Tensor, lengths: Tensor) -> Tensor:
        """`step(tokens, lengths)`, which must give the same result if it runs twice."""
        if self._replay:
            self.replays += 1
            return self._replay(tokens, lengths)
        if not self.failure:
            expected = step(tokens, lengths)
            self.failure = self._capture(step, tokens, lengths, expected)
            if not self.failure:
                return expected
            logger.warning(f"Decoding without CUDA graphs: {self.failure}. Set {SWITCH}=0.")
        return step(tokens, lengths)  # also overwrites what a failed capture has put into the KV cache

    def _capture(self, step: StepFunction, tokens: Tensor, lengths: Tensor, expected: Tensor) -> str | None:
        try:
            # Recorded on other tokens, so that a graph which ignores its inputs fails the comparison.
            replay = record(step, (tokens == 0).to(tokens.dtype), lengths.clone())
            error = relative_error(replay(tokens, lengths).float(), expected.float())
        except RuntimeError as failure:  # out of memory too: the eager step has just fitted
            return f"capture raised {str(failure)[:200]!r}"
        if not error <= TOLERANCES[torch.float16][0]:  # the same kernels run on both sides
            return f"a replayed step differs from the eager one by {error:.1e} of its norm"
        self._replay = replay
        return None


@cache  # cuBLAS keeps a workspace for every stream that it has run on
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def record(step: StepFunction, tokens: Tensor, lengths: Tensor) -> StepFunction:
    """Capture `step`. The graph reads `tokens` and `lengths`, and each replay overwrites the last one's output."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(tokens.device)
    # Autocast's cached casts would outlive the graph's memory pool.
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    current = torch.cuda.current_stream(tokens.device)
    with _CAPTURING, torch.cuda.stream(stream), torch.autocast("cuda", dtype, enabled, cache_enabled=False):
        stream.wait_stream(current)
        torch.clear_autocast_cache()
        mode = torch.cuda.get_sync_debug_mode()
        # A step that waits for the device cannot be captured. Find that out in the warm-up, where it is harmless.
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            step(tokens, lengths)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            stream.synchronize()
        # In the default mode, a CUDA call from NCCL's watchdog or a data loader's thread would end the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step(tokens, lengths)

    def replay(new_tokens: Tensor, new_lengths: Tensor) -> Tensor:
        tokens.copy_(new_tokens)
        lengths.copy_(new_lengths)
        graph.replay()
        return output

    return replay
