"""`scratchpad`: learned pause tokens (Goyal et al., 2024) between the prompt and the answer.

The paper adds a new token to the vocabulary. Here each position repeats the prompt's last token and adds a learned
vector, so the untrained model is still about to answer. The last position predicts the answer's first token. The
positions exist only inside the backbone: inputs, labels and logits have no columns for them.

With `target: steps`, each position also learns to predict one token of the row's intermediate results. Nothing is
decoded from them at inference, so all positions still run in the prompt's pass.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from morph_trl.features.components.base import Component, ComponentConfig, ForwardPass, Host
from morph_trl.features.components.marks import PROMPT_END, SLOT

_GAIN = 4.0  # raises the effective learning rate: a step on a vector changes the output less than one on a matrix


@dataclass(frozen=True)
class ScratchpadConfig(ComponentConfig):
    name = "scratchpad"
    learns_from = "prompts"
    positions: int = 4
    target: str = "answer"  # or "steps": in SFT, also the tokens of the column `steps`, one for each position

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.positions <= SLOT.largest, "positions", f"at most {SLOT.largest}")
        self.require(self.target in ("answer", "steps"), "target", "answer or steps")


class Scratchpad(Component):
    config_class = ScratchpadConfig
    config: ScratchpadConfig
    stream_layers = (0,)

    def __init__(self, config: ScratchpadConfig, host: Host) -> None:
        super().__init__(config, host)
        vectors = torch.randn(config.positions, host.hidden) / (2 * _GAIN)
        vectors[-1] = 0
        self.vectors = nn.Parameter(vectors)

    def annotate(self, cells: np.ndarray, before: int | None) -> np.ndarray:
        ends = PROMPT_END.get(cells)
        if before is None:
            ends[0] = 0  # plain text is labelled from its second token on, and has no prompt
        if not ends.any():
            return cells
        repeats = 1 + ends * self.config.positions
        slots = np.arange(repeats.sum()) - np.repeat(repeats.cumsum() - repeats, repeats)
        return SLOT.put(np.repeat(cells, repeats), slots)

    def write(self, layer: int, unit: Tensor, state: ForwardPass) -> Tensor:
        return embedding(SLOT.get(state.cells), pad(self.vectors * _GAIN, (0, 0, 1, 0)))  # [batch, tokens, hidden]
