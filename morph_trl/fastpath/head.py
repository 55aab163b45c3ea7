"""The LM head on the scored positions, without materializing their full logits.

For a head W, d log p(y) / d h = W[y] - sum_v p(v) W[v] depends on nothing downstream. So the forward pass
accumulates it while it walks the vocabulary with an online softmax, and the backward pass is one multiplication: two
large matrix products where recomputing the logits takes three. A head that is trained walks the vocabulary once more,
for its own gradient. This serves a CPU, in fp32 or bf16; every other case goes to TRL's chunked head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from trl.kernels import ChunkedLogProbFunction

from morph_trl.fastpath.matmul import compute_dtype, linear, padding
from morph_trl.models.common import AutogradContext
from morph_trl.models.new_tokens import expose_head_bias

# In the order in which TRL's chunked head returns them.
_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# A tile of logits, 4 MB, stays in the processor's cache between the passes over it.
_TILE_TOKENS, _TILE_VOCABULARY = 1024, 1024
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 8192, 32768  # of the vocabulary, in TRL's head


@dataclass(frozen=True)
class Head:
    """Which per-token outputs a trainer needs from the LM head, and how to compute them."""

    outputs: tuple[str, ...] = ("log_probs",)
    temperature: float = 1.0
    in_fp32: bool = False
    entropy_needs_grad: bool = False
    summed: bool = False  # the loss is the sum of the log-probabilities times one factor

    def score(self, lm: PreTrainedModel, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each of `outputs` [tokens], for `hidden` [tokens, hidden] and `targets` [tokens]."""
        expose_head_bias(lm)
        layer = lm.get_output_embeddings()
        weight, bias = layer.weight, layer.bias
        config = lm.config.get_text_config()
        scale, softcap = 1 / getattr(config, "logits_scaling", 1.0), getattr(config, "final_logit_softcapping", None)
        device = hidden.device.type
        autocast = torch.is_autocast_enabled(device) and not self.in_fp32
        one_pass = (
            device == "cpu"
            and bias is None
            and not (softcap or "log_sum_sq_probs" in self.outputs)
            and not (torch.is_grad_enabled() and self.entropy_needs_grad)
        )
        dtype = torch.float32 if self.in_fp32 else compute_dtype(weight)
        if one_pass and dtype in (torch.float32, torch.bfloat16):
            with torch.autocast(device, enabled=False):
                scaled = hidden.float() * (scale / self.temperature)
                values = _OnePass.apply(scaled, weight, targets, self.outputs, dtype)
        else:
            with torch.autocast(device, enabled=autocast):
                hidden = hidden.float() if self.in_fp32 else hidden
                chunk = _CHUNK_ON_CPU if device == "cpu" else _CHUNK_ON_GPU
                targets = targets.contiguous()  # its Triton kernel ignores their stride
                values = ChunkedLogProbFunction.apply(
                    hidden, weight, bias, targets, self.temperature, chunk, softcap, scale, self.outputs
                )
        return {name: values[_FIELDS.index(name)] for name in self.outputs}


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        outputs: tuple[str, ...],
        dtype: torch.dtype,
    ) -> tuple[Tensor | None, ...]:
        extra = padding(len(hidden), dtype)
        rows, columns = pad(hidden, (0, 0, 0, extra)), pad(targets, (0, extra))
        tiles = [
            _online_softmax(h.to(dtype), weight, y, "entropy" in outputs, ctx.needs_input_grad[0])
            for h, y in zip(rows.split(_TILE_TOKENS), columns.split(_TILE_TOKENS), strict=True)
        ]
        log_probs, log_total, entropy, is_top1, gradient = (
            torch.cat(parts)[: len(hidden)] for parts in zip(*tiles, strict=True)
        )
        mean_logits = hidden @ weight.mean(0).float() if "mean_logits" in outputs else None
        ctx.save_for_backward(gradient, *(hidden, weight, targets, log_total) if ctx.needs_input_grad[1] else ())
        ctx.dtype = dtype
        ctx.mark_non_differentiable(*(x for x in (entropy, mean_logits, is_top1) if x is not None))
        return log_probs, entropy, None, mean_logits, is_top1

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *trained = ctx.saved_tensors
        d_hidden = gradient * upstream.unsqueeze(1) if ctx.needs_input_grad[0] else None
        return d_hidden, _weight_gradient(ctx.dtype, upstream, *trained) if trained else None, None, None, None


def _weight_gradient(
    dtype: torch.dtype, upstream: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor, log_total: Tensor
) -> Tensor:
    """d log p(y) / d W[v] = (1 if v is y, else 0, minus p(v)) h."""
    weight, weighted = weight.float(), hidden * upstream.unsqueeze(1)
    gradient = torch.zeros_like(weight).index_add_(0, targets, weighted)
    rows = (
        pad(x, (0, 0, 0, padding(len(x), dtype))) for x in (hidden.to(dtype), log_total[:, None], weighted.to(dtype))
    )
    for h, shift, w in zip(*(x.split(_TILE_TOKENS) for x in rows), strict=True):
        for tile, out in zip(weight.split(_TILE_VOCABULARY), gradient.split(_TILE_VOCABULARY), strict=True):
            out -= linear(h, tile.to(dtype)).float().sub_(shift).exp_().to(dtype).T @ w
    return gradient


def _online_softmax(
    hidden: Tensor, weight: Tensor, targets: Tensor, with_entropy: bool, with_gradient: bool
) -> tuple[Tensor, ...]:
    """The log-probability, the logits' logsumexp, entropy, whether the target is the first maximum, and d log p / d h.

    The products are in the dtype of `hidden`, and all else is in fp32.
    """
    count = len(hidden)
    # Running sums over the vocabulary, relative to the running maximum: of e = exp(z - peak), e (z - peak) and e W.
    peak = torch.full((count,), torch.finfo(torch.float32).min)
    total, moment, expected = torch.zeros(count), torch.zeros(count), torch.zeros(hidden.shape)
    target_logit, leads = torch.zeros(count), torch.zeros(count, dtype=torch.bool)
    tile_of, column = targets // _TILE_VOCABULARY, targets % _TILE_VOCABULARY
    for index, tile in enumerate(weight.split(_TILE_VOCABULARY)):
        tile = tile.to(hidden.dtype)
        logits = linear(hidden, tile).float()  # [tokens, tile]
        rows = (tile_of == index).nonzero().squeeze(1)
        if len(rows):
            target_logit[rows] = logits[rows, column[rows]]
            leads[rows] = (logits[rows].argmax(1) == column[rows]) & (target_logit[rows] > peak[rows])
        previous, peak = peak, torch.maximum(peak, logits.amax(1))
        shift = previous - peak
        decay = shift.exp()
        logits -= peak.unsqueeze(1)
        exps = logits.exp() if with_entropy else logits.exp_()
        if with_entropy:
            moment = decay * (moment + shift * total) + logits.mul_(exps).sum(1)
        total = decay * total + exps.sum(1)
        if with_gradient:
            expected.mul_(decay.unsqueeze(1)).add_(linear(exps.to(hidden.dtype), tile.T))
    gradient = weight[targets] - expected / total.unsqueeze(1) if with_gradient else torch.empty(0)
    log_sum, is_top1 = total.log(), leads & (target_logit >= peak)
    return target_logit - peak - log_sum, peak + log_sum, log_sum - moment / total, is_top1, gradient
