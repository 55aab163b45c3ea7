"""The frozen vision encoder, and the on-disk cache of its features.

The encoder is not part of the model. It is loaded only when a file is missing from the cache, and never saved.
"""

import io
import json
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModel, PreTrainedConfig

from morph_trl.data.file_cache import write_cache_file
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.features.media.files import MediaFile, cache_folder, digest_of
from morph_trl.features.media.images import read_image
from morph_trl.features.media.videos import read_video
from morph_trl.models.hardware import oom_advice
from morph_trl.models.hub_kernels import without_hub_kernels
from morph_trl.models.saved import find_file, fingerprint
from morph_trl.utils.digests import digest
from morph_trl.utils.errors import MorphError

# By `model_type`: whether it needs `interpolate_pos_encoding` at a resolution other than its own.
ENCODERS = {
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), False),
    **dict.fromkeys(("vit", "clip_vision_model", "siglip_vision_model"), True),
}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_PIXELS_PER_BATCH = 8 * 224 * 224


def encoder_config(name: str, size: int) -> PreTrainedConfig:
    """Load the encoder's config, and check that it is supported and takes images of `size` pixels."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise MorphError(
            f"Cannot open the vision encoder {name!r}. Give a folder or a Hub id such as facebook/dinov2-small.\n"
            f"{str(error).strip().splitlines()[0][:300]}"
        ) from error
    config = getattr(config, "vision_config", config)
    if config.model_type not in ENCODERS:
        raise MorphError(f"The encoder {name!r} is a {config.model_type} model. Use a DINOv2, ViT, CLIP or SigLIP.")
    if size % config.patch_size:
        raise MorphError(f"`size` must be a multiple of {config.patch_size}, the patch of {name!r}, and is {size}.")
    return config


class FeatureCache:
    """Per-frame features of files: the CLS vector, then the mean patch of each cell of a `grid` x `grid` pooling.

    `frames` is None for images, which count as one frame.
    """

    def __init__(self, encoder: str, size: int, grid: int, frames: int | None) -> None:
        self.encoder, self.size, self.grid, self.frames = encoder, size, grid, frames

    @cached_property
    def _folder(self) -> Path:
        settings = [fingerprint(self.encoder), self.size, self.grid, self.frames]
        return cache_folder() / "features" / digest(json.dumps(settings))[:16]

    def _file(self, key: int) -> Path:
        name = digest_of(key) or "unknown"
        return self._folder / name[:2] / f"{name}.npy"

    def load(self, keys: Iterable[int]) -> Tensor:
        """Read cached features [files, frames, 1 + cells, width]."""
        try:
            return torch.from_numpy(np.stack([np.load(self._file(key)) for key in keys]))
        except (OSError, ValueError, EOFError) as error:
            raise MorphError(
                f"The features of an image or video in this prompt are lost or damaged: {error}. Ids from "
                f"`media_inputs` or a trainer need the same encoder and cache. Delete {cache_folder()} and run again."
            ) from None

    def store(self, files: Iterable[MediaFile], device: torch.device) -> int:
        """Encode those of `files` that are not in the cache, and return their number."""
        new = [file for file in {file.key: file for file in files}.values() if not self._file(file.key).is_file()]
        images = max(1, _PIXELS_PER_BATCH // self.size**2)
        description = "Encoding videos" if self.frames else "Encoding images"
        pending = iter(tqdm(new, description, unit="file", delay=2, leave=False))
        while batch := list(islice(pending, max(1, images // (self.frames or 1)))):
            pixels = torch.from_numpy(np.concatenate(list(self._pixels(batch))))
            encoder = _load_encoder(self.encoder, self.size, self._folder, device)
            with oom_advice(["lower the component's `size`"]):
                found = torch.cat([encoder(part.to(device), self.grid).cpu() for part in pixels.split(images)])
            for file, features in zip(batch, found.chunk(len(batch)), strict=True):
                np.save(buffer := io.BytesIO(), features.numpy())
                write_cache_file(self._file(file.key), buffer.getvalue())
        return len(new)

    def _pixels(self, files: list[MediaFile]) -> Iterator[np.ndarray]:
        for path, _ in files:
            try:
                yield read_video(path, self.size, self.frames) if self.frames else read_image(path, self.size)[None]
            except BrokenRow as broken:  # in a frame that the check did not decode
                raise MorphError(f"{quote(path, 1000)} {broken}.") from None


class _VisionEncoder:
    def __init__(self, name: str, size: int, device: torch.device) -> None:
        self.config = config = encoder_config(name, size)
        unused = {"add_pooling_layer": False} if config.model_type == "vit" else {}
        # The training's RNG state must not depend on whether the features were cached.
        with torch.random.fork_rng(devices=[]), without_hub_kernels():
            try:
                model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, **unused)
            except OSError as error:
                raise MorphError(f"Cannot load the weights of the vision encoder {name!r}: {error}") from error
        self.model = getattr(model, "vision_model", model).to(device).eval()
        preprocessor = find_file(name, "preprocessor_config.json")
        scaling = _IMAGENET | (json.loads(preprocessor.read_bytes()) if preprocessor else {})
        self.mean, self.std = (torch.tensor(scaling[key], device=device) for key in _IMAGENET)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, grid: int) -> Tensor:
        """Encode uint8 pixels [images, size, size, 3] to [images, 1 + cells, width]."""
        options = {"interpolate_pos_encoding": True} if ENCODERS[self.config.model_type] else {}
        with torch.autocast(pixels.device.type, enabled=False):
            scaled = ((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
            states = self.model(pixel_values=scaled, **options).last_hidden_state
        side = pixels.shape[1] // self.config.patch_size
        patches = states[:, -side * side :]  # [images, patches, width]
        whole = states[:, :1] if states.shape[1] > side * side else patches.mean(1, keepdim=True)  # SigLIP has no CLS
        cells = adaptive_avg_pool2d(patches.mT.unflatten(2, (side, side)).cpu(), grid).flatten(2).mT
        return torch.cat([whole.cpu(), cells], dim=1)


@lru_cache(maxsize=1)
def _load_encoder(name: str, size: int, version: Path, device: torch.device) -> _VisionEncoder:
    """`version` only keys the cache, so that changed weights are loaded again."""
    return _VisionEncoder(name, size, device)


def release_encoder() -> None:
    _load_encoder.cache_clear()
