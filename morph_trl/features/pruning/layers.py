"""A mixture of experts, one decoder layer at a time: held in memory, or read from its files and spilled to disk."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from morph_trl.export.merge import Saved
from morph_trl.models.hardware import pick_device
from morph_trl.models.hub_kernels import without_hub_kernels
from morph_trl.models.loading import load_weights
from morph_trl.models.quantization import stored_quantization
from morph_trl.models.saved import find_file, saved_features
from morph_trl.utils.types import Kwargs

_LAYERS = "model.layers"  # in every supported architecture


class Layers:
    """The layers of a model that is in memory."""

    def __init__(self, lm: PreTrainedModel) -> None:
        self.lm = lm

    @contextmanager
    def loaded(self, index: int, keep: bool = False) -> Iterator[nn.Module]:
        """A layer with its weights. With `keep`, they become part of `weights` as they are when the context ends."""
        yield self.lm.base_model.layers[index]

    def weights(self) -> dict[str, Tensor] | None:
        """The tensors to save, under their names on disk. None if the model holds them itself."""
        return None


class StreamedLayers(Layers):
    """Only the embeddings, the head and one layer are in memory. For a model that `can_stream`.

    Args:
        spill_to: An existing folder. Finished layers wait on its disk, with no name, so that none is left behind.
    """

    def __init__(self, saved: Saved, spill_to: Path) -> None:
        options: Kwargs = {"dtype": saved.dtype, "trust_remote_code": saved.trust_remote_code}
        super().__init__(load_weights(saved.path, saved.tokenizer, device_map={"": "meta"}, **options).eval())
        self.spill_to, self._config, self._files = spill_to, copy.deepcopy(self.lm.config), _weight_files(saved.path)
        self._finished: dict[str, Tensor] = {}
        loaded = self._load_with_only(0)
        loaded.base_model.layers = nn.ModuleList()
        for name, module in loaded.to(pick_device()).base_model.named_children():
            if name != "layers":
                setattr(self.lm.base_model, name, module)
        self.lm.set_output_embeddings(loaded.get_output_embeddings())

    def _load_with_only(self, index: int) -> PreTrainedModel:
        """A model whose one layer is this one. Transformers converts its tensors from their layout on disk."""
        config, own, tensors = copy.deepcopy(self._config), f"{_LAYERS}.{index}.", dict[str, Tensor]()
        config.num_hidden_layers = 1
        if hasattr(config, "mlp_only_layers"):  # Qwen3-MoE chooses its dense layers by their index
            is_sparse = hasattr(self.lm.base_model.layers[index].mlp, "experts")
            config.mlp_only_layers, config.decoder_sparse_step = [] if is_sparse else [0], 1
        for file in self._files:
            with safe_open(file, "pt") as stored:
                names = [name for name in stored.keys() if name.startswith(own) or not name.startswith(_LAYERS)]  # noqa: SIM118  (not a dict)
                tensors |= {name.replace(own, f"{_LAYERS}.0."): stored.get_tensor(name) for name in names}
        with _without_progress_bars(), without_hub_kernels():
            return type(self.lm).from_pretrained(None, config=config, state_dict=tensors, dtype=config.dtype).eval()

    @contextmanager
    def loaded(self, index: int, keep: bool = False) -> Iterator[nn.Module]:
        layer, name = self.lm.base_model.layers[index], f"{_LAYERS}.{index}"
        layer.load_state_dict(self._load_with_only(index).base_model.layers[0].state_dict(), assign=True)
        yield layer.to(pick_device())
        if keep:
            tensors = revert_weight_conversion(self.lm, layer.cpu().state_dict(prefix=f"{name}."))
            with TemporaryDirectory(prefix=".", dir=self.spill_to, ignore_cleanup_errors=True) as folder:
                save_file(
                    {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()},
                    file := Path(folder, "layer"),
                )
                self._finished |= load_file(file)  # memory-mapped, which outlives the file's name
        layer.to("meta")

    def weights(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.lm.state_dict().items() if not x.is_meta} | self._finished


def can_stream(saved: Saved) -> bool:
    """Whether the model is a plain, unquantized one, in safetensors files."""
    is_plain = not (saved.base or stored_quantization(saved.config) or saved_features(saved.path))
    return is_plain and bool(find_file(saved.path, SAFE_WEIGHTS_INDEX_NAME) or find_file(saved.path, SAFE_WEIGHTS_NAME))


def _weight_files(path: str) -> list[Path]:
    """Of a model that is on this machine. As in Transformers, a single file comes before shards."""
    if single := find_file(path, SAFE_WEIGHTS_NAME):
        return [single]
    index = find_file(path, SAFE_WEIGHTS_INDEX_NAME)
    assert index
    return [index.with_name(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
