"""Each latent as text, from the decoder that `step_weight` trains."""

from transformers import PreTrainedTokenizerBase

from morph_trl.fastpath.sampling import mixed_dtype_autocast
from morph_trl.features.latent.context import Context
from morph_trl.features.latent.loop import think
from morph_trl.features.latent.scoring import padded
from morph_trl.features.latent.wiring import latent_loop
from morph_trl.models.common import causal_lm, inference
from morph_trl.utils.types import Model

_BATCH = 32


def decode_latents(model: Model, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]]) -> list[list[str]]:
    """For each prompt, a text for each latent. Empty if the model runs no latents or has no decoder."""
    lm, loop, texts = causal_lm(model), latent_loop(model), list[list[str]]()
    if loop is None or loop.decoder is None or not (count := loop.num_latents):
        return []
    with inference(model), mixed_dtype_autocast(model):
        for start in range(0, len(prompts), _BATCH):
            ids, real = padded(prompts[start : start + _BATCH], lm.device)
            _, latents = think(Context.empty(lm, len(ids)), loop, ids, real)
            steps = loop.decoder.decode(lm, latents.flatten(0, 1), tokenizer.eos_token_id)
            flat = [tokenizer.decode(step, clean_up_tokenization_spaces=False).strip() for step in steps]
            texts += [flat[first : first + count] for first in range(0, len(flat), count)]
    return texts
