"""The option `dropout`: residual dropout (Vaswani et al., 2017), which Llama and its relatives do not have."""

from functools import partial

from torch import Tensor, nn
from torch.nn.functional import dropout
from transformers import PreTrainedModel

from morph_trl.models.architectures import architecture


def add_dropout(lm: PreTrainedModel, rate: float) -> None:
    """In training mode, drop from the embeddings and from each attention's and MLP's output. Nothing of it is saved."""
    known = architecture(lm.config)
    branches = [
        getattr(layer, name) for layer in getattr(lm.base_model, known.layers) for name in (known.attention, known.mlp)
    ]
    for module in (lm.get_input_embeddings(), *branches):
        module.register_forward_hook(partial(_drop, rate))


def _drop(rate: float, module: nn.Module, _: tuple, output: Tensor | tuple) -> Tensor | tuple:
    if isinstance(output, tuple):
        return dropout(output[0], rate, module.training), *output[1:]
    return dropout(output, rate, module.training)
