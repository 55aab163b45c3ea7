"""Reorders the best parts by late interaction, as in ColBERT (Khattab and Zaharia, 2020), with the frozen encoder.

    match(part) = mean over the question's tokens of the largest cosine with a token of the part
    score(part) = (1 − share) · cosine + share · match

A pooled vector blurs a part's one relevant phrase with all the rest. Tokens keep it apart, and unlike words they also
match their synonyms. `share` is fitted on the training questions, against the parts that outrank their answers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from morph_trl.features.documents.encoder import Document, SentenceEncoder
from morph_trl.features.documents.projection import MIN_QUESTIONS

CANDIDATES = 24
_SHARES = (0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Candidates:
    """One question's parts in the order of their cosines, and both scores of the first `CANDIDATES`."""

    order: Tensor  # [parts]
    cosines: Tensor
    matches: Tensor

    @classmethod
    def of(cls, encoder: SentenceEncoder, document: Document, question: str, cosines: Tensor) -> "Candidates":
        order = cosines.argsort(descending=True, stable=True)
        best = order[:CANDIDATES]
        asked, *parts = encoder.token_vectors([question, *(document.part(index) for index in best.tolist())])
        return cls(order, cosines[best], torch.tensor([(asked @ part.T).amax(1).mean() for part in parts]))

    def reranked(self, share: float) -> Tensor:
        places = self.cosines.lerp(self.matches, share).argsort(descending=True, stable=True)
        return torch.cat([self.order[places], self.order[len(places) :]])


def fit_share(examples: Sequence[tuple[Candidates, Tensor]], start: float = 0.0) -> tuple[float, str]:
    """From each question's candidates and mask of the parts with its answer. Also returns a clause for the log.

    The share stays at `start` unless another is clearly better.
    """
    stays = f"keeps its share of {start:g}" if start else "is off"
    if len(examples) < MIN_QUESTIONS:
        return start, f"{stays}: fitting it takes at least {MIN_QUESTIONS} such questions"

    def reciprocal_ranks(share: float) -> np.ndarray:
        return np.array([1 / (1 + int(right[own.reranked(share)].nonzero()[0])) for own, right in examples])

    before, trials = reciprocal_ranks(start), {share: reciprocal_ranks(share) for share in _SHARES}
    share = max(trials, key=lambda share: trials[share].mean())
    gains = trials[share] - before
    change = f"the mean reciprocal rank from {before.mean():.3f} to {trials[share].mean():.3f}"
    if not gains.mean() > 2 * gains.std() / math.sqrt(len(gains)):
        return start, f"{stays}: at best it takes {change}, which is no clear gain"
    return share, f"gets a share of {share:g}, and takes {change}"
