"""Recording an MoE's routing statistics, and choosing the experts to keep from them.

Saliency is the criterion of REAP, router-weighted expert activation pruning: the mean, over the tokens routed to an
expert, of its gate weight times the norm of its output. Contribution is the sum in place of the mean, so it also
counts how often the expert is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from morph_trl.features.pruning.masks import Kept
from morph_trl.features.pruning.slicing import required_layers
from morph_trl.models.common import causal_lm
from morph_trl.utils.errors import unknown
from morph_trl.utils.types import JsonDict, Kwargs

CRITERIA = ("saliency", "frequency", "contribution", "random")  # those that follow from the routing statistics
RECONSTRUCTION, AUTO = "reconstruction", "auto"


def check_criterion(criterion: str, known: Sequence[str] = CRITERIA) -> None:
    if criterion not in known:
        raise unknown("criterion", criterion, known)


@dataclass(frozen=True)
class Routing:
    """Routing statistics, summed over a set of tokens."""

    sums: np.ndarray  # [layers, labels, experts, 3], as `RoutingRecorder.take` returns them
    kept: Kept  # the experts that were not masked

    @property
    def tokens(self) -> np.ndarray:
        """Token counts. Like the next two properties, of shape [layers, experts]."""
        return self.sums[..., 0].sum(1)

    @property
    def gate_weight(self) -> np.ndarray:
        return _ratio(self.sums[..., 1].sum(1), self.tokens)

    @property
    def saliency(self) -> np.ndarray:
        """Zero for an expert that got no token."""
        return _ratio(self.sums[..., 2].sum(1), self.tokens)

    def choose(self, count: int, criterion: str = "saliency", seed: int = 0) -> Kept:
        """Each layer's best `count` unmasked experts. Ties go to the one with more tokens, then to the lower index."""
        check_criterion(criterion)
        tokens = self.tokens
        scores = {
            "saliency": self.saliency,
            "frequency": tokens,
            "contribution": self.sums[..., 2].sum(1),
            "random": np.random.default_rng(seed).random(tokens.shape),
        }[criterion]
        ranked = (
            sorted((-scores[layer, expert], -tokens[layer, expert], expert) for expert in kept)
            for layer, kept in enumerate(self.kept)
        )
        return [sorted(expert for *_, expert in ranking[:count]) for ranking in ranked]

    def by_layer(self, indices: Sequence[int], labels: Sequence[str]) -> list[JsonDict]:
        """Every statistic, as JSON values. `indices` are those of the decoder layers."""
        counts, tokens, gate_weight, saliency = self.sums[..., 0], self.tokens, self.gate_weight, self.saliency
        shares = _ratio(tokens, tokens.sum(-1, keepdims=True))
        label_shares = _ratio(counts, counts.sum(-1, keepdims=True))
        return [
            {
                "layer": index,
                "tokens": tokens[slot].round().astype(int).tolist(),
                "token_share": shares[slot].tolist(),
                "gate_weight": gate_weight[slot].tolist(),
                "saliency": saliency[slot].tolist(),
                "token_share_by_label": {name: label_shares[slot, n].tolist() for n, name in enumerate(labels)},
                "balance": float(entr(shares[slot]).sum() / np.log(len(kept))) if len(kept) > 1 else 1.0,
                "max_load": float(shares[slot].max() * len(kept)),
                "dead": [expert for expert in kept if not tokens[slot, expert]],
                "masked": sorted(set(range(tokens.shape[1])) - set(kept)),
            }
            for slot, (index, kept) in enumerate(zip(indices, self.kept, strict=True))
        ]


def _ratio(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(sums, counts, out=np.zeros_like(sums), where=counts > 0)


class RoutingRecorder:
    """Hooks that sum routing statistics over the model's forward passes, until `close`.

    Fused experts return only each token's weighted sum. So while recording, a token routed to k experts is passed as k
    tokens routed to one each, and summed afterwards. The same matmuls run, and each expert's own output is visible.

    Args:
        label_count: The number of groups that `labels` splits the tokens into.
        training: Count only the passes that get a gradient, and so not a reference model's or the sampler's.
    """

    def __init__(self, model: nn.Module, label_count: int = 1, training: bool = False) -> None:
        self.lm, self.training, layers = causal_lm(model), training, required_layers(model)
        self.labels: Tensor | None = None  # the label of each token of the next pass; None means label 0
        self._sums = torch.zeros(len(layers), label_count, layers[0].count, 3, device=layers[0].router.weight.device)
        self._weights: Tensor | None = None  # how often each token of the running pass counts
        self._columns: dict[int, int] = {}  # by layer, the top-k of a call that `_spread` has expanded
        self._autograd = ModuleTracker()
        self._hooks = [self.lm.base_model.register_forward_pre_hook(self._begin, with_kwargs=True)]
        for slot, layer in enumerate(layers):
            self._hooks.append(layer.experts.register_forward_pre_hook(partial(self._spread, slot)))
            self._hooks.append(layer.experts.register_forward_hook(partial(self._gather, slot), prepend=True))
        self.lm.counts_routing = True  # the fast path then skips no token

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.lm.counts_routing = False

    def take(self) -> Tensor:
        """The sums since the last call, [layers, labels, experts, 3]: tokens, gate weight, and that × output norm."""
        sums, self._sums = self._sums, torch.zeros_like(self._sums)
        return sums

    def _begin(self, backbone: nn.Module, args: tuple, kwargs: Kwargs) -> None:
        counted = (torch.is_grad_enabled() and backbone.training) or not self.training
        self._weights = _token_weights(args, kwargs) if counted and not self._autograd.is_bw else None

    def _spread(self, slot: int, experts: nn.Module, args: tuple) -> tuple | None:
        # Gradient checkpointing recomputes the pass during backward: it must compute the same, and count nothing.
        if self._weights is None and not self._autograd.is_bw:
            self._columns.pop(slot, None)
            return None
        hidden, indices, gates = args
        self._columns[slot] = indices.shape[1]
        return hidden.repeat_interleave(indices.shape[1], 0), indices.reshape(-1, 1), gates.reshape(-1, 1)

    def _gather(self, slot: int, experts: nn.Module, args: tuple, output: Tensor) -> Tensor | None:
        if (columns := self._columns.pop(slot, None)) is None:
            return None
        if self._weights is not None and not self._autograd.is_bw:
            self._count(slot, columns, self._weights, args[1].flatten(), args[2].detach().flatten(), output.detach())
        return output.unflatten(0, (-1, columns)).sum(1).to(output.dtype)  # autocast sums in fp32

    def _count(self, slot: int, columns: int, weights: Tensor, indices: Tensor, gates: Tensor, output: Tensor) -> None:
        device = self._sums.device
        weights = weights.to(device)
        labels = (
            torch.zeros_like(weights, dtype=torch.long) if self.labels is None else self.labels.flatten().to(device)
        )
        # The output has its gate weight in it already, and that is never negative.
        norms = torch.linalg.vector_norm(output, dim=-1, dtype=torch.float32)
        values = torch.stack([torch.ones_like(norms), gates.float(), norms], -1).to(device)  # [tokens × k, 3]
        weights = weights.repeat_interleave(columns)[:, None]
        cells = labels.repeat_interleave(columns) * self._sums.shape[2] + indices.to(device)
        self._sums[slot].view(-1, 3).index_add_(0, cells, torch.where(weights > 0, values * weights, 0))


def _token_weights(args: tuple, kwargs: Kwargs) -> Tensor:
    """For each flattened token of a call to the backbone, the number of examples that it stands for."""
    tokens = args[0] if args else kwargs.get("input_ids")
    if (plan := getattr(kwargs.get("layout"), "plan", None)) is not None:
        # A prefix that is computed once counts for every row that has it.
        assert tokens is not None
        return _count_paths(tokens.flatten().cpu().numpy(), plan.paths)
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return (mask != 0).flatten().float()
    if tokens is None or positions is None:
        return torch.ones((kwargs["inputs_embeds"] if tokens is None else tokens).shape[:2]).flatten()
    starts = np.flatnonzero(positions.expand_as(tokens).cpu().numpy() == 0)
    return _count_paths(tokens.flatten().cpu().numpy(), np.split(np.arange(tokens.numel()), starts))


def _count_paths(tokens: np.ndarray, examples: list[np.ndarray]) -> Tensor:
    """A packed batch has no mask. Its padding is one more example, and the only one that repeats a single token."""
    counts = np.zeros(len(tokens), np.float32)
    for path in examples:
        counts[path] += (tokens[path] != tokens[path[:1]]).any()
    return torch.from_numpy(counts)
