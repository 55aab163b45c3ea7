"""Keeps Transformers from downloading kernels, which it does by default for a model on a GPU.

They are code from the Hub. Without a network no model would load, and the layers that they replace could not run as
direct layers.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from accelerate.utils import patch_environment

from morph_trl.utils.types import Kwargs

SWITCH = "USE_HUB_KERNELS"


def asks_for_kernels(options: Kwargs | None) -> bool:
    """Whether these options of `from_pretrained` do."""
    return any((options or {}).get(name) for name in ("use_kernels", "kernel_config"))


@contextmanager
def without_hub_kernels(unless: bool = False) -> Iterator[None]:
    """Around `from_pretrained`, or a library that calls it. If the user has set `SWITCH`, that decides."""
    with nullcontext() if unless or SWITCH in os.environ else patch_environment(**{SWITCH: "0"}):
        yield
