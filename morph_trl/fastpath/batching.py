"""Generation batches that fit in memory: sized from an estimate, and halved after an out-of-memory error."""

import gc
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from transformers import PreTrainedModel

from morph_trl.models.hardware import free_memory, is_out_of_memory
from morph_trl.utils.logging import logger

TokenRows = list[list[int]]
_MEMORY_SHARE = 0.7  # of the free memory; the rest is for a pass's activations, and for fragmentation
_LOGIT_BYTES = 24  # for each entry of the vocabulary: fp32 logits, and the copies that sampling makes


def row_bytes(lm: PreTrainedModel, prompt_tokens: int, new_tokens: int, padded_prefill: bool) -> int:
    """An estimate of one row's peak memory. Every layer is counted as full attention.

    Args:
        padded_prefill: Whether all prompts go through the model at once, as in Transformers' `generate`.
    """
    config, device = lm.config.get_text_config(), lm.device.type
    width = getattr(config, "hidden_size", 0)
    heads = getattr(config, "num_attention_heads", None) or 1  # state-space models have none
    layers = config.per_layer_config if config.is_heterogeneous else [config] * getattr(config, "num_hidden_layers", 1)
    kv_width = sum(
        (getattr(layer, "num_key_value_heads", None) or heads) * (getattr(layer, "head_dim", None) or width // heads)
        for layer in layers
    )
    itemsize = (torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else lm.dtype).itemsize
    values = 2 * kv_width * (prompt_tokens + new_tokens)
    if padded_prefill:  # one layer's MLP and, without a fused kernel, its attention scores
        scores = 3 * heads * prompt_tokens if config._attn_implementation == "eager" else prompt_tokens
        values += prompt_tokens * (20 * width + scores)
    return values * itemsize + config.vocab_size * _LOGIT_BYTES


class RowLimit:
    """How many rows run at once: at most `batch_size`, as many as fit, and half as many after running out of memory.

    Args:
        bytes_of: The memory that one row needs, from the length of its batch's longest prompt.
    """

    def __init__(self, batch_size: int, bytes_of: Callable[[int], int], device: torch.device) -> None:
        self.limit, self.bytes_of, self.device = batch_size, cache(bytes_of), device
        self._batch_size, self._budget = batch_size, free_memory(device) * _MEMORY_SHARE

    def __call__(self, longest_prompt: int) -> int:
        fitting = max(1, int(self._budget // self.bytes_of(longest_prompt)))
        if fitting < self.limit:
            _log_split(self._batch_size)
        return min(fitting, self.limit)

    def attempt(self, work: Callable[[], None], rows: int) -> bool:
        """Run `work` on at most `rows` at once. False if it ran out of memory, and is worth trying again with fewer."""
        try:
            work()
            return True
        except (RuntimeError, MemoryError) as error:
            if rows == 1 or not is_out_of_memory(error):
                raise
        # Only here has the error's traceback let go of the failed batch's tensors.
        self.limit = -(-rows // 2)
        logger.warning(f"Out of memory while generating {rows} rows at once. Retrying with {self.limit}.")
        gc.collect()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()
        return False


def in_static_batches(complete: Callable[[list[int]], None], prompts: TokenRows, limit: RowLimit) -> None:
    """Call `complete` on the indices of each batch of `prompts`, for a model that cannot refill a running batch."""
    # Equal prompts land in one batch, and prompts of similar length waste the least cache.
    order = sorted(range(len(prompts)), key=lambda i: (len(prompts[i]), prompts[i]))
    pending = np.array_split(order, -(-len(order) // limit.limit))[::-1]
    while pending:
        batch = pending.pop()
        if len(batch) > limit(len(prompts[batch[-1]])):
            pending += np.array_split(batch, 2)[::-1]
        elif not limit.attempt(partial(complete, batch.tolist()), len(batch)):
            pending.append(batch)


@cache  # GRPO generates at every step
def _log_split(batch_size: int) -> None:
    logger.info(f"Generating fewer than {batch_size} rows at once, so that the KV cache fits in free memory.")
