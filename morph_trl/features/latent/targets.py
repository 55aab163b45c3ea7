"""InfoNCE (van den Oord et al. 2018) between the latents and a frozen model's encodings of the gold text.

    loss = -log( exp(cos(z, t) / τ) / (exp(cos(z, t) / τ) + Σ_negatives exp(cos(z, n) / τ)) )

The negatives come from a cache of all rows' targets and not from the batch, so the loss is batch-independent.
"""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from morph_trl.data.masks import bos_ids, encode
from morph_trl.features.latent.config import LatentConfig
from morph_trl.features.latent.context import Context
from morph_trl.features.latent.rows import PAD
from morph_trl.features.latent.scoring import padded
from morph_trl.models.common import causal_lm, inference
from morph_trl.utils.logging import logger

_TOKENS_PER_PASS = 4096
_MAX_TARGET_TOKENS = 1024


def infonce(latents: Tensor, candidates: Tensor, valid: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each latent's loss, and whether its own target is the nearest.

    `latents` is [..., hidden], `candidates` [..., count, hidden] with the own target first, and `valid` [..., count].
    """
    with torch.autocast(latents.device.type, enabled=False):
        cosines = (normalize(candidates, dim=-1) @ normalize(latents.float(), dim=-1)[..., None])[..., 0]
    logits = (cosines / temperature).masked_fill(~valid, -torch.inf)
    return -logits.log_softmax(-1)[..., 0], (logits[..., :1] > logits[..., 1:]).all(-1)


class TargetBank:
    """The distinct targets of each slot, encoded once. There is a slot for each latent under `chunks` and `steps`."""

    def __init__(
        self, texts: list[list[str]], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: LatentConfig
    ) -> None:
        """`texts` has each row's text for each slot. `model` is the encoder, with the run's starting weights."""
        self.args, pools, indices = args, [], []
        prefix, cut = bos_ids(tokenizer), 0
        limit = min(_MAX_TARGET_TOKENS, model.config.max_position_embeddings - len(prefix))
        for slot in zip(*texts, strict=True):
            tokens = [tuple(ids) for ids in encode(tokenizer, list(slot))]
            cut += sum(len(ids) > limit for ids in tokens)
            tokens = [ids[:limit] or tuple(encode(tokenizer, [PAD])[0]) for ids in tokens]
            # A row's negatives are a contiguous slice of its slot's pool, so the pool is shuffled.
            pool = sorted(set(tokens))
            pools.append([pool[index] for index in np.random.default_rng(args.seed).permutation(len(pool))])
            index_of = {ids: index for index, ids in enumerate(pools[-1])}
            indices.append([index_of[ids] for ids in tokens])
        self.places = np.array(indices).T  # [rows, slots]: each row's target in the slot's pool
        self.sizes = np.array([len(pool) for pool in pools])  # [slots]
        if cut:
            logger.warning(f"{cut:,} of {self.places.size:,} InfoNCE targets are cut at {limit:,} tokens.")
        if constant := int((self.sizes == 1).sum()):
            logger.warning(
                f"InfoNCE leaves out {constant} of a row's {len(pools)} targets: they are the same in all rows, and so "
                "have no negatives. For short answers, set `latent_target` to final."
            )
        encoded = _encode(model, [ids for pool in pools for ids in pool], prefix, args)
        # A language model's states share one large direction, which would make all cosines alike.
        self.vectors = torch.cat([part - part.mean(0) for part in encoded.split(self.sizes.tolist())])

    def candidates(self, rows: list[int], step: int) -> tuple[np.ndarray, np.ndarray]:
        """Indices into `vectors` [rows, slots, 1 + negatives], each own target first, and which of them count.

        The negatives are distinct, none is the row's own target, and they depend only on the seed, step and row.
        """
        others = self.sizes[:, None] - 1
        draws = np.array([np.random.default_rng([self.args.seed, step, row]).integers(2**62) for row in rows])
        run = np.arange(min(self.args.num_negatives, others.max()))
        own = self.places[rows][..., None]
        negatives = (draws[:, None, None] + run) % np.maximum(others, 1)
        negatives = np.minimum(negatives + (negatives >= own), others)
        indices = np.concatenate([own, negatives], axis=2) + (np.cumsum(self.sizes) - self.sizes)[:, None]
        return indices, np.broadcast_to(np.arange(len(run) + 1) <= others, indices.shape)

    def loss(self, latents: Tensor, rows: list[int], step: int) -> tuple[Tensor, Tensor]:
        """For `latents` [rows, latents, hidden]: each row's loss, and whether each target with negatives is nearest."""
        if self.args.latent_target in ("final", "full"):
            latents = latents.float().mean(1, keepdim=True)
        # The early stages of a curriculum have the first latents only.
        indices, valid = (torch.tensor(x[:, : latents.shape[1]]) for x in self.candidates(rows, step))
        candidates, valid = self.vectors[indices].to(latents.device), valid.to(latents.device)
        losses, retrieved = infonce(latents, candidates, valid, self.args.infonce_temperature)
        has_negatives = valid[..., 1:].any(-1)
        return losses.sum(1) / has_negatives.sum(1).clamp(min=1), retrieved[has_negatives]


def _encode(model: PreTrainedModel, texts: list[tuple[int, ...]], prefix: list[int], args: LatentConfig) -> Tensor:
    """[texts, hidden] on the CPU: the mean of the last hidden states over each text."""
    lm, order = causal_lm(model), sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    vectors, done = torch.empty(len(texts), lm.config.hidden_size), 0
    quiet, keeps_adapter = args.disable_tqdm, args.target_encoder or not hasattr(model, "disable_adapter")
    base = nullcontext() if keeps_adapter else model.disable_adapter()
    with base, inference(model), tqdm(total=len(texts), desc="Encoding targets", unit="text", disable=quiet) as bar:
        while done < len(order):
            batch = order[done : done + max(_TOKENS_PER_PASS // len(texts[order[done]]), 1)]
            ids, real = padded([[*prefix, *texts[index]] for index in batch], lm.device)
            own = (real.cumsum(1) > len(prefix))[..., None]
            hidden = Context.empty(lm, len(batch)).read_tokens(ids, real).hidden.float()
            vectors[batch] = (hidden.where(own, 0).sum(1) / own.sum(1)).cpu()
            done += len(batch)
            bar.update(len(batch))
    return vectors


def similarities(latents: Tensor) -> dict[str, Tensor]:
    """Cosines between a row's latents, and between the latents of two rows at one step. Near 1, they have collapsed."""
    unit = normalize(latents.detach().float(), dim=-1)

    def between(x: Tensor) -> Tensor:
        """[groups, members, hidden] to each pair's cosine."""
        return (x @ x.mT)[:, ~torch.eye(x.shape[1], dtype=torch.bool, device=x.device)].flatten()

    return {"similarity_between_steps": between(unit), "similarity_between_rows": between(unit.transpose(0, 1))}
