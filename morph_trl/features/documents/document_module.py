"""`document_module`: dense retrieval over a long document, whose best parts (chunks) are put into the prompt.

It rewrites a row's text before tokenization, so it has no hooks; see `retriever`. The adapter holds its options and its
ranking, which is fitted before the LM trains and gets no gradient from it; see `projection` and `reranking`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from morph_trl.features.components.base import Component, ComponentConfig, Host


@dataclass(frozen=True)
class DocumentConfig(ComponentConfig):
    name = "document_module"
    learns_from = "document"
    stateless = True
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    budget: int = 512  # LM tokens for the template, the system turn, the parts and the question
    part_tokens: int = 64  # encoder tokens per part

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.budget > self.part_tokens, "budget", f"more than `part_tokens`, {self.part_tokens}")


class DocumentModule(Component):
    config_class = DocumentConfig
    config: DocumentConfig
    projection: Tensor
    rerank_share: Tensor

    def __init__(self, config: DocumentConfig, host: Host) -> None:
        super().__init__(config, host)
        # Empty, which means the identity, until it is fitted or loaded: its width depends on the encoder.
        self.register_resizable_buffer("projection", torch.zeros(0, 0))
        self.register_buffer("rerank_share", torch.zeros(()))
        self.register_load_state_dict_pre_hook(_default_share)


def _default_share(module: DocumentModule, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
    """An adapter that was saved without a share does not rerank."""
    state_dict.setdefault(f"{prefix}rerank_share", module.rerank_share)
