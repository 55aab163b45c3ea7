"""The last hidden states from row plans, for a loss that needs more of the logits than one token's."""

from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.scoring import score_batch


@dataclass(frozen=True)
class _NoHead(Head):
    outputs: tuple[str, ...] = ("states",)

    def score(self, lm: PreTrainedModel, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"states": hidden}


def hidden_states(path: FastPath | None, input_ids: Tensor, labels: Tensor, attention_mask: Tensor) -> Tensor | None:
    """The states that predict each label [rows, columns - 1, hidden], zero elsewhere. None for the plain path."""
    if path is None or not path.check(input_ids, attention_mask):
        return None
    use_lean_layers(path.lm)
    whole = getattr(path.lm, "counts_routing", False)
    return score_batch(path.lm, _NoHead(), path.budget, input_ids, labels, attention_mask, whole_rows=whole)["states"]
