"""What pruning cost: the KL from the original and the perplexity, with 95% intervals over documents."""

from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from morph_trl.evaluation.intervals import interval, jackknife, paired_interval, ratio
from morph_trl.features.pruning.stream import Documents
from morph_trl.models.common import head_logits
from morph_trl.models.upcast import in_fp32
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict

ORIGINAL, UNHEALED, HEALED = "original", "unhealed", "healed"
_CHUNK = 256  # tokens whose logits are held at once


@dataclass(frozen=True)
class Reading:
    """A model's pass over some documents."""

    outputs: list[Tensor]  # for each document, what the head reads [tokens, hidden]
    seconds: float


@dataclass(frozen=True)
class Cost:
    """One model's sums for each document, beside the original's."""

    sums: np.ndarray  # [documents, 4]: scored tokens, KL, loss, the original's loss
    tokens_per_second: float

    @property
    def tokens(self) -> int:
        return int(self.sums[:, 0].sum())

    def kl(self) -> JsonDict:
        entry = interval(*self._mean(1), None)
        return {key: value and max(value, 0.0) for key, value in entry.items()}

    def perplexity(self) -> JsonDict:
        return _exponential(interval(*self._mean(2), None))

    def perplexity_ratio(self) -> JsonDict:
        """Over the original's, with the documents paired."""
        (value, pseudo), (base, base_pseudo) = self._mean(2), self._mean(3)
        return _exponential(paired_interval(value - base, pseudo - base_pseudo, None))

    def _mean(self, column: int) -> tuple[float, np.ndarray]:
        return jackknife(self.sums[:, [column, 0]], ratio)


def costs(lm: PreTrainedModel, documents: Documents, readings: dict[str, Reading]) -> dict[str, Cost]:
    """Each reading against `ORIGINAL`. A prefix of all documents, such as a system prompt, is not scored.

    Every document must have two tokens or more.
    """
    shared = min(len(commonprefix(list(documents))), min(map(len, documents)) - 1) if len(documents) > 1 else 0
    sums = {name: np.zeros((len(documents), 4)) for name in readings}
    for row, ids in enumerate(documents):
        for first in range(max(shared, 1), len(ids), _CHUNK):
            targets = torch.tensor(ids[first : first + _CHUNK], device=readings[ORIGINAL].outputs[row].device)[:, None]
            places = slice(first - 1, first - 1 + len(targets))
            log_probs = {name: _log_probs(lm, reading.outputs[row][places]) for name, reading in readings.items()}
            original = log_probs[ORIGINAL]
            for name, own in log_probs.items():
                kl = torch.nn.functional.kl_div(own, original, reduction="sum", log_target=True)
                losses = (-float(x.gather(1, targets).sum()) for x in (own, original))
                sums[name][row] += (len(targets), float(kl), *losses)
    if not all(np.isfinite(own).all() for own in sums.values()):
        raise MorphError("The model's logits are not finite. If it has not diverged, set `dtype` to float32.")
    tokens = sum(map(len, documents))
    return {name: Cost(sums[name], tokens / reading.seconds) for name, reading in readings.items()}


def cost_facts(found: dict[str, Cost]) -> JsonDict:
    """Flat, for the report and `--json`."""
    before, after = found[ORIGINAL], found.get(HEALED, found[UNHEALED])
    facts: JsonDict = {"held_out_tokens": after.tokens}
    for name, entry in (("kl", after.kl()), ("perplexity_ratio", after.perplexity_ratio())):
        facts |= {name: entry["value"], f"{name}_low": entry["low"], f"{name}_high": entry["high"]}
    for name, cost in (("before", before), ("after", after)):
        facts[f"perplexity_{name}"] = cost.perplexity()["value"]
        facts[f"tokens_per_second_{name}"] = cost.tokens_per_second
    if HEALED in found:
        facts["kl_unhealed"] = found[UNHEALED].kl()["value"]
        facts["perplexity_unhealed"] = found[UNHEALED].perplexity()["value"]
    return facts


def _log_probs(lm: PreTrainedModel, outputs: Tensor) -> Tensor:
    if outputs.dtype == lm.get_output_embeddings().weight.dtype:
        return head_logits(lm, outputs).log_softmax(1)
    with in_fp32(lm):
        return head_logits(lm, outputs if outputs.is_cpu else outputs.to(lm.dtype)).log_softmax(1)


def _exponential(entry: JsonDict) -> JsonDict:
    return {key: None if value is None else float(np.exp(value)) for key, value in entry.items()}
