"""Helpers that treat a Transformers model and a PEFT model alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from morph_trl.utils.types import Model

AutogradContext: TypeAlias = Any  # a `torch.autograd.Function`'s `ctx`, which takes arbitrary attributes
REFERENCE = "ref"  # TRL's name for its frozen copy of the starting adapter


def causal_lm(model: Model) -> PreTrainedModel:
    """The Transformers model inside a PEFT model, or `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def head_logits(lm: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The fp32 logits that the model's own `forward` computes from its last hidden states."""
    logits, config = lm.get_output_embeddings()(hidden).float(), lm.config.get_text_config()
    if (scaling := getattr(config, "logits_scaling", 1.0)) != 1:
        logits = logits / scaling
    softcap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / softcap) * softcap if softcap else logits


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and without gradients, then restore each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    if switches := any(training for _, training in modes):
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if switches:
            model.train(modes[0][1])  # this also makes Transformers swap its training kernels back in
        for module, training in modes:
            if module.training != training:
                module.training = training
