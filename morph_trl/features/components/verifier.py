"""`verifier`: a head that predicts whether an answer is correct, trained jointly with the LM (Cobbe et al., 2021).

The paper ranks by the score at the last token. Here the logit is that plus the mean of a second score over the answer,
so an error in the middle counts without having to be carried to the end.

The paper also reads the last layer. A pretrained model's last states are about the next token, and have lost much of
what the text so far says, so with `depth` below 1 the head reads an earlier layer's.
"""

import math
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

STATES = "verifier/states"  # the reading that has the head's inputs


@dataclass(frozen=True)
class VerifierConfig(ComponentConfig):
    name = "verifier"
    learns_from = "verdicts"
    stateless = True
    width: int = 64
    weight: float = 1.0  # coefficient of its loss
    depth: float = 1.0  # the share of the layers that come before the head
    refit_epochs: float = 0.0  # of the head alone, when SFT ends; see `refit`

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 < self.depth <= 1, "depth", "a share above 0, up to 1")


class VerifierHead(nn.Sequential):
    """Two scores for each token. One that `standardizes` has the statistics of its inputs, which a refit sets."""

    mean: Tensor | None
    deviation: Tensor

    def __init__(self, hidden: int, width: int, standardizes: bool) -> None:
        super().__init__(Dense(hidden, width), nn.SiLU(), Dense(width, 2).zeroed())
        self.hidden = hidden
        self.register_buffer("mean", torch.zeros(hidden) if standardizes else None)
        self.register_buffer("deviation", torch.ones(hidden) if standardizes else None)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input if self.mean is None else (input - self.mean) / self.deviation)


class Verifier(Component):
    config_class = VerifierConfig
    config: VerifierConfig

    def __init__(self, config: VerifierConfig, host: Host) -> None:
        super().__init__(config, host)
        self.head = VerifierHead(host.hidden, config.width, standardizes=bool(config.refit_epochs))
        if (layer := math.ceil(round(config.depth * host.depth, 6))) < host.depth:
            self.stream_layers = (layer,)

    def write(self, layer: int, unit: Tensor, state: ForwardPass) -> Tensor:
        self._score(unit, state)
        return unit.new_zeros(())  # it only reads the stream

    def read(self, hidden: Tensor, state: ForwardPass) -> None:
        if state.readings is not None and not self.stream_layers:
            self._score(normed(hidden), state)

    def _score(self, unit: Tensor, state: ForwardPass) -> None:
        state.record("verifier", self.head(unit))  # [batch, tokens, 2]
        if self.config.refit_epochs and not torch.is_grad_enabled():
            state.record(STATES, unit)

    def logits(self, readings: Readings, examples: Examples) -> Tensor:
        """Return the logits [examples]; zero for an example with no marked answer."""
        return pooled_logits(readings["verifier"][0], examples)

    def measure(self, readings: Readings, examples: Examples, training: bool) -> dict[str, Tensor]:
        verdicts = VERDICT.get(examples.cells)
        labelled, right = (examples.total(mask.float()) > 0 for mask in (verdicts > 0, verdicts == RIGHT))
        logits = self.logits(readings, examples)
        loss = self.config.weight * binary_cross_entropy_with_logits(logits, right.float(), reduction="none")
        values = {"loss": loss, "accuracy": ((logits > 0) == right).float()}
        return {name: value.masked_fill(~labelled, torch.nan) for name, value in values.items()}


def pooled_logits(scores: Tensor, examples: Examples) -> Tensor:
    """From the head's `scores` [positions, 2]: the first at an answer's last token, plus the mean of the second."""
    answer = VERDICT.get(examples.cells) > 0
    continues = answer.roll(-1) & (examples.owners.roll(-1) == examples.owners)
    continues[-1] = False
    return examples.mean(scores[:, 0], answer & ~continues) + examples.mean(scores[:, 1], answer)
