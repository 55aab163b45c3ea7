"""Patching a model's `forward`: a trainer's `model(..., fused_lm_head=True)` runs on row plans, other calls don't."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.agreement import coarsest_precision, compare, measure, probe_batch, probe_parameters
from morph_trl.fastpath.backbone import FAILED_CHECK
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.scoring import INFERENCE_BUDGET, Irregular, score_batch
from morph_trl.models.architectures import position_limit
from morph_trl.models.common import causal_lm
from morph_trl.models.hardware import is_out_of_memory
from morph_trl.models.hooks import forward_hooks
from morph_trl.models.layouts import accept_layouts
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_main_process
from morph_trl.utils.types import Kwargs, Model

_INPUTS = ("input_ids", "labels", "attention_mask", "position_ids")
# What a padding-free collator adds restates `position_ids`; TRL's fused forward overrides or reads the rest.
_SUPPORTED = {
    *_INPUTS,
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("fused_lm_head", "use_cache", "return_dict", "output_router_logits"),
}


def needs_check(device: torch.device) -> bool:
    """The test suite covers the CPU. Elsewhere the kernels vary with the card, the driver and the build of torch."""
    return device.type != "cpu"


class FastPath:
    """Wraps the forward pass that a TRL trainer has passed `model`. Check `unsupported_scoring_reason` first."""

    def __init__(
        self, model: Model, head: Head, budget: int, context: Callable[[], AbstractContextManager] = nullcontext
    ) -> None:
        self.head, self.budget = head, budget
        self.idle_rows: frozenset[int] = frozenset()  # rows of the next batch whose gradient is known to be zero
        self._warned: set[str] = set()
        self._checked: set[bool] = set()  # with a gradient, without one, or both
        self.lm = lm = causal_lm(model)
        accept_layouts(lm)
        self._plain = plain = lm.forward

        @wraps(type(lm).forward)
        def forward(this: PreTrainedModel, *args: Any, **kwargs: Any) -> ModelOutput:
            if kwargs.get("fused_lm_head"):
                try:
                    with context():
                        if self.check(kwargs.get("input_ids"), kwargs.get("attention_mask")):
                            return self._forward(this, args, kwargs)
                except Irregular as reason:
                    if str(reason) not in self._warned:
                        self._warned.add(str(reason))
                        logger.warning(f"A batch takes the plain path: {reason}.")
                if getattr(lm, "balances_each_layer", False):
                    raise MorphError("The plain path cannot balance each layer. Remove `balance_each_layer`.")
            return plain(*args, **kwargs)

        lm.forward = MethodType(forward, lm)

    def check(self, input_ids: Tensor | None, attention_mask: Tensor | None = None) -> bool:
        """Whether the fast path may run. Off the CPU, the first call compares it with the plain path on a few tokens.

        So does the first call with a gradient. A mismatch goes into `unsupported_reason`, and so stops the sampler.
        """
        lm, with_gradient = self.lm, torch.is_grad_enabled()
        due = self._checked.isdisjoint({True, with_gradient}) and not hasattr(lm, FAILED_CHECK)
        if due and input_ids is not None and needs_check(lm.device):
            real = input_ids < lm.config.get_text_config().vocab_size  # features store flags in larger ids' high bits
            if attention_mask is not None and attention_mask.shape == real.shape:
                real &= attention_mask != 0
            if real.any():
                self._checked.add(with_gradient)
                if reason := self._mismatch(input_ids[real].to(lm.device)):
                    setattr(lm, FAILED_CHECK, reason)
                    message = f"Taking the plain path: {reason}. Run `morph-trl doctor`, and report its output."
                    # Each rank decides for itself, and only the first one logs.
                    (logger.warning if is_main_process() else warnings.warn)(message)
        return not hasattr(lm, FAILED_CHECK)

    def _mismatch(self, tokens: Tensor) -> str | None:
        lm = self.lm
        batch: Kwargs = probe_batch(tokens, position_limit(lm.config))
        scored = batch["labels"][:, 1:] != IGNORE
        parameters = probe_parameters(lm) if torch.is_grad_enabled() else []
        with _without_side_effects(lm):
            plain = measure(lambda: self._plain(**batch, fused_lm_head=True).log_probs[scored], parameters)
            try:
                fast = measure(
                    lambda: score_batch(lm, self.head, INFERENCE_BUDGET, **batch)["log_probs"][scored], parameters
                )
            except Exception as error:
                if is_out_of_memory(error):
                    raise  # the plain path would need more
                return f"the fast path raised {type(error).__name__} on the first batch ({str(error)[:200]})"
        if not plain.is_finite():
            logger.warning("The fast path could not be checked: the plain path's loss or gradients are not finite.")
            return None
        agrees, differences = compare(fast, plain, coarsest_precision(lm, lm.device))
        if not agrees:
            return f"the fast path does not match it on the first batch ({differences})"
        if parameters:
            logger.info(f"The fast path matches the plain path on the first batch: {differences}.")
        return None

    def _forward(self, lm: PreTrainedModel, args: tuple, kwargs: Kwargs) -> FusedCausalLMOutput:
        passed = {name: value for name, value in kwargs.items() if value is not None and value is not False}
        if others := sorted(passed.keys() - _SUPPORTED) + ["positional arguments"] * bool(args):
            raise Irregular(f"it comes with {', '.join(others)}")
        batch = {name: passed[name] for name in _INPUTS if name in passed}
        if any(tensor.ndim != 2 for tensor in batch.values()):
            raise Irregular("its mask or positions are not of the shape [rows, columns]")
        config = lm.config.get_text_config()
        balance_loss = bool(kwargs.get("output_router_logits", getattr(config, "output_router_logits", False)))
        # Routing statistics must count every token that the plain path would route.
        whole = balance_loss or getattr(lm, "counts_routing", False)
        idle_rows = frozenset() if whole else self.idle_rows
        use_lean_layers(lm)
        scores = score_batch(
            lm, self.head, self.budget, **batch, balance_loss=balance_loss, idle_rows=idle_rows, whole_rows=whole
        )
        label_mask = batch["labels"][:, 1:] != IGNORE
        loss = -scores["log_probs"].sum() / label_mask.sum().clamp(min=1)
        if balance_loss:
            loss = loss + getattr(config, "router_aux_loss_coef", 0.0) * scores["aux_loss"]
        return FusedCausalLMOutput(loss=loss, label_mask=label_mask, **scores)


@contextmanager
def _without_side_effects(lm: PreTrainedModel) -> Iterator[None]:
    """In eval mode a pass draws no random numbers, is not checkpointed, and adds to no routing statistics."""
    training = [module for module in lm.modules() if module.training]
    for module in training:
        module.training = False  # `eval()` would also swap Transformers' kernels
    try:
        with forward_hooks(lm).without_loss():
            yield
    finally:
        for module in training:
            module.training = True
        torch.clear_autocast_cache()  # its copies of the weights belong to the passes above
