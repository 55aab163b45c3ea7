"""Small images, videos and vision encoders, made with no network."""

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel

from tests.tiny import SIZES


def save_encoder(folder, kind="dinov2", seed=0):
    """A random encoder of width 32, with patches of 8 pixels."""
    sizes = SIZES | {"num_hidden_layers": 1, "patch_size": 8, "image_size": 32}
    whole = {"vision_config": sizes, "text_config": SIZES | {"num_hidden_layers": 1}}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **whole if kind in ("clip", "siglip") else sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def noise(seed, width=16, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def save_image(path, seed=0):
    noise(seed).save(path)
    return str(path)


def save_video(path, frames, codec="h264", rotation=0, options=None, **muxing):
    """`frames` are Pillow images, or the shades of plain grey ones."""
    frames = [Image.new("RGB", (32, 16), (f, f, f)) if isinstance(f, int) else f for f in frames]
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, 25, options, width=frames[0].width, height=frames[0].height)
        stream.pix_fmt = "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return str(path)
