"""The residual stream of many documents, moved through a model one layer at a time."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from morph_trl.fastpath.attention import TreeLayout
from morph_trl.fastpath.matmul import padding
from morph_trl.fastpath.plan import TokenRow, plan_passes
from morph_trl.features.pruning.mixture import Mixture
from morph_trl.models.architectures import architecture

Documents = Sequence[list[int]]
_ATTENTION_TOKENS, _EXPERT_TOKENS = 1024, 4096  # in one pass


@dataclass(frozen=True)
class Block:
    """The parts of a decoder layer, in the dtype of the stream."""

    attention_norm: nn.Module
    attention: nn.Module
    mlp_norm: nn.Module
    dense: nn.Module | None  # the MLP of a layer that has no experts
    multiplier: float  # of what is added to the residual stream

    @classmethod
    def of(cls, lm: PreTrainedModel, layer: nn.Module, dtype: torch.dtype) -> "Block":
        def cast(name: str) -> nn.Module:
            return copy.deepcopy(layer.get_submodule(name)).to(dtype)

        mlp = architecture(lm.config).mlp
        dense = None if hasattr(layer.get_submodule(mlp), "experts") else cast(mlp)
        parts = cast("input_layernorm"), cast("self_attn"), cast("post_attention_layernorm")
        return cls(*parts, dense, getattr(layer, "residual_multiplier", 1.0))


class Stream:
    """The hidden states of `documents` before some layer. A prefix that neighbours share is held once.

    Attributes:
        hidden: [tokens, hidden].
        counts: [tokens]: how many documents have each token. 0 for the few that only pad a product.
        seconds: The time that the layers have taken so far.
    """

    def __init__(self, lm: PreTrainedModel, documents: Documents, dtype: torch.dtype) -> None:
        self.lm, self.seconds, embeddings = lm, 0.0, lm.get_input_embeddings()
        plans = plan_passes([TokenRow(np.array(ids)) for ids in documents], _ATTENTION_TOKENS)
        self.paths, start = [np.empty(0)] * len(documents), 0  # each document's places in `hidden`
        self.plans = [plan.padded(padding(len(plan.tokens), dtype)) for plan in plans]
        for plan in self.plans:
            for member, path in zip(plan.members, plan.paths, strict=False):
                self.paths[member] = path + start
            start += len(plan.tokens)
        device = embeddings.weight.device
        self.hidden = embeddings(torch.from_numpy(np.concatenate([x.tokens for x in self.plans])).to(device)).to(dtype)
        self.hidden *= getattr(lm.base_model, "embedding_multiplier", 1)
        self.counts = torch.from_numpy(np.bincount(np.concatenate(self.paths), minlength=start)).float().to(device)

    def attend(self, block: Block) -> None:
        """The first half of a layer."""
        start, device = synchronized_time(self.hidden.device), self.hidden.device
        for plan, x in zip(self.plans, self.hidden.split([len(plan.tokens) for plan in self.plans]), strict=True):
            rotation = self.lm.base_model.rotary_emb(x, torch.from_numpy(plan.positions).to(device)[None])
            inputs = {"position_embeddings": rotation, "attention_mask": None, "layout": TreeLayout(plan, device)}
            x.add_(block.attention(block.attention_norm(x)[None], **inputs)[0][0], alpha=block.multiplier)
        self.seconds += synchronized_time(self.hidden.device) - start

    def mix(self, block: Block, mixture: Mixture | None, sums: Tensor | None = None) -> None:
        """The second half, with `mixture` as its experts. `sums` gains their routing statistics."""
        start = synchronized_time(self.hidden.device)
        for x, counts in zip(self.hidden.split(_EXPERT_TOKENS), self.counts.split(_EXPERT_TOKENS), strict=True):
            inputs = block.mlp_norm(x)
            output = block.dense(inputs) if block.dense else mixture(inputs.float(), counts, sums)  # type: ignore[misc]
            x.add_(output, alpha=block.multiplier)
        self.seconds += synchronized_time(self.hidden.device) - start

    def run(self, block: Block, mixture: Mixture | None) -> None:
        self.attend(block)
        self.mix(block, mixture)

    def outputs(self) -> list[Tensor]:
        """After the last layer: what the head reads [tokens, hidden], for each document."""
        return [self.lm.base_model.norm(self.hidden[torch.from_numpy(path)]) for path in self.paths]


def synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()
