"""Which tokens of a padded batch are computed: no padding, and a prefix that rows share only once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from morph_trl.fastpath.matmul import padding
from morph_trl.fastpath.plan import TokenRow, plan_passes


@dataclass(frozen=True)
class Compact:
    """Indices between a batch [rows, columns] and the one flat row of its computed tokens."""

    places: Tensor  # [tokens]: where each computed token stands in the flattened batch
    sources: Tensor  # [rows, columns]: which computed token stands for each place. Padding has the first

    @classmethod
    def of(cls, ids: Tensor, real: Tensor, share_prefixes: bool, dtype: torch.dtype) -> "Compact":
        """Rows can share a prefix only if nothing was read before it. `dtype` is that of the matrix products."""
        mask = real.cpu().numpy()
        places, sources = np.flatnonzero(mask), np.zeros(mask.shape, np.int64)
        if share_prefixes:
            rows = [TokenRow(row[kept]) for row, kept in zip(ids.cpu().numpy(), mask, strict=True)]
            (plan,) = plan_passes(rows, budget=len(places))
            for row, path in zip(plan.members, plan.paths, strict=True):
                sources[row, mask[row]] = path
            places = places[np.unique(sources[mask], return_index=True)[1]]
        else:
            sources[mask] = np.arange(len(places))
        places = np.pad(places, (0, padding(len(places), dtype) if ids.is_cpu else 0), "edge")
        return cls(torch.from_numpy(places).to(ids.device), torch.from_numpy(sources).to(ids.device))

    def gather(self, x: Tensor) -> Tensor:
        """[rows, columns, ...] to [1, tokens, ...]."""
        return x.flatten(0, 1).index_select(0, self.places)[None]

    def spread(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] to [rows, columns, ...]."""
        flat = x[0].float() if x.requires_grad else x[0]  # a shared token's gradient is a sum over many rows
        return flat.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape).to(x.dtype)
