"""Sampling a token from logits: the settings, the seed, and the check that the logits are finite."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.modeling_outputs import CausalLMOutputWithPast

from morph_trl.models.common import causal_lm
from morph_trl.utils.errors import MorphError

_ALL = slice(None)


@dataclass(frozen=True)
class Sampling:
    """The settings of `sampler.generate`.

    Args:
        max_new_tokens: The longest completion.
        stop_ids: The token ids that end a completion.
        temperature: Divides the logits. 0 is greedy decoding, which ignores the settings below.
        top_k: Sample from this many of the likeliest tokens. 0 is off.
        top_p: Sample from the likeliest tokens that together have this probability.
        min_p: Drop tokens whose probability is below this fraction of the likeliest one's.
    """

    max_new_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None

    def draw(self, logits: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        """One token from each of `logits[rows]` [rows, vocabulary]. A repeated row is drawn from independently."""
        if self.temperature == 0:
            return logits.argmax(-1)[rows]
        logits = logits / self.temperature
        if self.top_k:
            logits = TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        if self.min_p:
            logits = MinPLogitsWarper(self.min_p)(None, logits)
        probabilities = logits.softmax(-1)
        if not logits.is_cpu:
            return torch.multinomial(probabilities[rows], 1).squeeze(1)
        # One random number per row, where `multinomial` draws one for each token of the vocabulary.
        cumulative = probabilities.cumsum(-1, dtype=torch.float64)
        if not cumulative[:, -1].isfinite().all():
            raise MorphError(f"The logits overflow at temperature {self.temperature}. Use 0 for greedy decoding.")
        totals = cumulative[rows, -1:]
        points = (1 - torch.rand(totals.shape, dtype=torch.float64)) * totals
        if isinstance(rows, slice):
            return torch.searchsorted(cumulative[rows], points).squeeze(1)
        return torch.cat([torch.searchsorted(cumulative[row], x) for row, x in zip(rows.tolist(), points, strict=True)])

    def next_tokens(self, logits: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        """Each row's token, or -1 if its logits are not finite. So the check costs no device sync of its own."""
        broken = _zero_non_finite(logits)
        return self.draw(logits, rows).masked_fill(broken[rows], -1)


@contextmanager
def finite_logits(model: nn.Module, stop_ids: Sequence[int]) -> Iterator[None]:
    """Around Transformers' `generate`: end any row whose logits are not finite, and raise afterwards."""
    flags = []

    def check(module: nn.Module, args: tuple, output: CausalLMOutputWithPast) -> None:
        logits = output["logits"][:, -1]
        broken = _zero_non_finite(logits)
        if stop_ids:
            logits[:, stop_ids[0]].masked_fill_(broken, 1e4)
        flags.append(broken.any())

    with causal_lm(model).register_forward_hook(check):
        yield
    if flags and torch.stack(flags).any():
        raise non_finite_error(model, "logits are")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans its kernel again for every new length of the KV cache, which takes longer than the whole step."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def contiguous_head_input(model: nn.Module) -> RemovableHandle:
    """Around Transformers' `generate`, whose prefill gives the head a slice of the hidden states.

    torch multiplies a slice by a frozen weight row by row. In bf16 on a CPU, it first copies the weight for each row.
    """
    head = causal_lm(model).get_output_embeddings()
    return head.register_forward_pre_hook(lambda _, args: tuple(x.contiguous() for x in args))


def _zero_non_finite(logits: Tensor) -> Tensor:
    """Which rows hold NaN or +inf, or only -inf. They are zeroed in place: on CUDA, `multinomial` would abort."""
    broken = ~logits.amax(-1).isfinite()
    if not logits.is_cpu or broken.any():
        logits.masked_fill_(broken[:, None], 0)
    return broken


def non_finite_error(model: nn.Module, subject: str) -> MorphError:
    """The error for NaN or infinite outputs, with their cause. `subject` has its verb, as in "loss is"."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}
    device = next(iter(weights.values())).device.type
    in_fp16 = any(weight.dtype == torch.float16 for weight in weights.values())
    in_fp16 |= torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    retrain = "Use an earlier checkpoint, or train again with a lower `learning_rate`."
    if name := next((name for name, weight in weights.items() if not weight.isfinite().all()), None):
        cause = f"the weight {name} holds NaN or infinity, so training has diverged. {retrain}"
        if weights[name].dtype == torch.float16:
            cause += " If it only overflowed when loaded in float16, use `--dtype float32`."
    elif in_fp16:
        cause = "its activations overflow in float16. Use `--dtype float32`, or bfloat16 on a GPU that has it."
    else:
        cause = f"its weights are so large that the activations overflow, so training has diverged. {retrain}"
    return MorphError(f"The model's {subject} not finite (NaN or infinity): {cause}")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore both afterwards, so that training is not affected.

    `torch.manual_seed` would also reseed every other device, for good.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                torch.get_device_module(device).manual_seed(seed)
        yield


def mixed_dtype_autocast(model: nn.Module) -> torch.autocast | nullcontext[None]:
    """Autocast for a half-precision model with fp32 `modules_to_save`, whose outputs its other layers would refuse."""
    weights = dict(model.named_parameters())
    half = next((weight for weight in weights.values() if weight.dtype in (torch.float16, torch.bfloat16)), None)
    upcast = any("modules_to_save" in name and weight.dtype == torch.float32 for name, weight in weights.items())
    if half is None or not upcast or torch.is_autocast_enabled(half.device.type):
        return nullcontext()
    return torch.autocast(half.device.type, half.dtype)
