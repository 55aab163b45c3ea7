"""`verifier`: a head that predicts whether an answer is correct, trained jointly with the LM (Cobbe et al., 2021).

The paper ranks by the score at the last token. Here the logit is that plus the mean of a second score over the answer,
so an error in the middle counts without having to be carried to the end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from morph_trl.features.components.base import (
    Component,
    ComponentConfig,
    Dense,
    Examples,
    ForwardPass,
    Host,
    Readings,
    normed,
)
from morph_trl.features.components.marks import RIGHT, VERDICT


@dataclass(frozen=True)
class VerifierConfig(ComponentConfig):
    name = "verifier"
    learns_from = "verdicts"
    stateless = True
    width: int = 64
    weight: float = 1.0  # coefficient of its loss


class Verifier(Component):
    config_class = VerifierConfig
    config: VerifierConfig

    def __init__(self, config: VerifierConfig, host: Host) -> None:
        super().__init__(config, host)
        self.head = nn.Sequential(Dense(host.hidden, config.width), nn.SiLU(), Dense(config.width, 2).zeroed())

    def read(self, hidden: Tensor, state: ForwardPass) -> None:
        if state.readings is not None:
            state.record("verifier", self.head(normed(hidden)))  # [batch, tokens, 2]

    def logits(self, readings: Readings, examples: Examples) -> Tensor:
        """Return the logits [examples]; zero for an example with no marked answer."""
        scores, answer = readings["verifier"][0], VERDICT.get(examples.cells) > 0
        continues = answer.roll(-1) & (examples.owners.roll(-1) == examples.owners)
        continues[-1] = False
        return examples.mean(scores[:, 0], answer & ~continues) + examples.mean(scores[:, 1], answer)

    def measure(self, readings: Readings, examples: Examples, training: bool) -> dict[str, Tensor]:
        verdicts = VERDICT.get(examples.cells)
        labelled, right = (examples.total(mask.float()) > 0 for mask in (verdicts > 0, verdicts == RIGHT))
        logits = self.logits(readings, examples)
        loss = self.config.weight * binary_cross_entropy_with_logits(logits, right.float(), reduction="none")
        values = {"loss": loss, "accuracy": ((logits > 0) == right).float()}
        return {name: value.masked_fill(~labelled, torch.nan) for name, value in values.items()}
