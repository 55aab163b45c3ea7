"""The latent loop of Coconut (Hao et al. 2024, "Training Large Language Models to Reason in a Continuous Latent
Space"): the last hidden state becomes the next input embedding, a fixed number of times.

It departs from the paper in passing the state through a trained projector, in having no tokens that open and close the
latents, and in the optional bottleneck.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.features.latent.context import Context
from morph_trl.features.latent.steps import StepDecoder
from morph_trl.models.hooks import Source
from morph_trl.models.saved import find_file, saved_record
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger

LATENT_FILE = "latent.safetensors"
FORMAT_VERSION = 2  # which adds the decoder and the pause tokens. A loop with neither is still saved in format 1
MOST_LATENTS = 256

# Takes each row's prompt and the latents [rows, latents, hidden], and returns the latents to use instead.
Replacement = Callable[[list[tuple[int, ...]], Tensor], Tensor]


class LatentLoop(nn.Module):
    """The projector from a hidden state to the next input embedding, and the loop's settings."""

    scale: Tensor

    def __init__(self, width: int, num_latents: int, bottleneck: bool = False, scale: float = 1.0) -> None:
        """`scale` is the root mean square of a token's embedding, which is what the model expects of an input."""
        super().__init__()
        self.num_latents, self.bottleneck = num_latents, bottleneck
        self.replacement: Replacement | None = None  # set for an ablation
        self.answer_only = False  # whether the model writes no steps. Files that lack this leave it to the run's record
        self.in_base = False  # whether it also runs while the adapter is disabled
        self.up, self.down, self.norm = nn.Linear(width, width), nn.Linear(width, width), nn.LayerNorm(width)
        self.register_buffer("scale", torch.tensor(scale))
        self.decoder: StepDecoder | None = None
        self.pauses: nn.Embedding | None = None  # learned inputs of the projector, in place of the hidden states

    @classmethod
    def for_model(cls, lm: PreTrainedModel, seed: int) -> "LatentLoop":
        """A new loop with no latents yet, identical on every rank. The global RNG state is not touched."""
        table = lm.get_input_embeddings()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            sample = table(torch.randint(lm.config.vocab_size, (1024,)).to(lm.device)).float()
            return cls(sample.shape[1], 0, scale=float(sample.square().mean().sqrt()))

    def set_parts(self, decoder: bool, pauses: int, seed: int = 0) -> None:
        """Keep, add or remove the step decoder and that many pause tokens. The global RNG state is not touched."""
        width, old = self.up.in_features, self.pauses
        for name, dropped in (("step_weight", self.decoder and not decoder), ("pause_tokens", old and not pauses)):
            if dropped:
                logger.warning(f"The starting model was trained with `{name}`. Without it, those weights are dropped.")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            self.decoder = (self.decoder or StepDecoder(width)) if decoder else None
            self.pauses = nn.Embedding(pauses, width) if pauses else None
            if old and self.pauses:
                self.pauses.weight[: old.num_embeddings] = old.weight[:pauses]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.down(gelu(self.up(hidden.to(self.norm.weight.dtype))))) * self.scale

    def save(self, folder: Source) -> None:
        version = FORMAT_VERSION if self.decoder or self.pauses else 1
        settings = {"format_version": version, "num_latents": self.num_latents, "bottleneck": self.bottleneck}
        settings["answer_only"] = self.answer_only
        weights = {name: weight.clone() for name, weight in self.state_dict().items()}  # cuDNN's GRU shares a buffer
        save_file(weights, Path(folder, LATENT_FILE), {"latent": json.dumps(settings)})

    @classmethod
    def load(cls, file: Path) -> "LatentLoop":
        try:
            with safe_open(file, "pt") as saved:
                settings = json.loads(saved.metadata()["latent"])
                weights = {name: saved.get_tensor(name) for name in saved.keys()}  # noqa: SIM118  (not a dict)
            if (version := settings["format_version"]) in (1, FORMAT_VERSION):
                if settings["num_latents"] not in range(MOST_LATENTS + 1):
                    raise ValueError(f"num_latents must be from 0 to {MOST_LATENTS}")
                with torch.device("meta"):
                    loop = cls(len(weights["norm.weight"]), int(settings["num_latents"]), bool(settings["bottleneck"]))
                    loop.set_parts("decoder.out.weight" in weights, len(weights.get("pauses.weight", ())))
                loop.answer_only = bool(settings.get("answer_only"))
                loop.load_state_dict(weights, assign=True)
                return loop
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise MorphError(f"{file} is missing or damaged ({str(error)[:200]}). Copy the model again.") from error
        raise MorphError(
            f"{file} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade morph-trl."
        )


def saved_loop(path: Source, revision: str | None = None) -> LatentLoop | None:
    """The latent loop saved with the model at `path`, or None if it has none."""
    if file := find_file(path, LATENT_FILE, revision):
        return LatentLoop.load(file)
    record = saved_record(path) if revision is None else {}
    if record.get("settings", {}).get("num_latents", record.get("method") == "latent"):
        raise MorphError(f"{path} was trained with latents, and its {LATENT_FILE} is missing. Copy the model again.")
    return None


def think(start: Context, loop: LatentLoop | None, ids: Tensor, real: Tensor) -> tuple[Context, Tensor]:
    """Run the prompts and the loop. Returns the context for the answer, and the latents [rows, latents, hidden].

    `ids` and `real` [rows, columns] are prompts, padded on the left. `start` is empty.
    """
    context = prompt = start.read_tokens(ids, real)
    latents = start.lm.get_input_embeddings()(ids[:, :0])
    if loop is None or not loop.num_latents:
        return context, latents
    if loop.pauses:  # more of them than were trained repeat the last
        inputs = loop.pauses.weight[torch.arange(loop.num_latents).clamp(max=loop.pauses.num_embeddings - 1)]
        latents = loop(inputs).to(latents.dtype).expand(len(ids), -1, -1)
    for step in range(latents.shape[1] + 1, loop.num_latents + 1):
        latents = torch.cat([latents, loop(context.hidden[:, -1:]).to(latents.dtype)], dim=1)
        if step < loop.num_latents:
            context = context.read(latents[:, -1:])
    if loop.replacement:
        latents = loop.replacement([tuple(row[kept].tolist()) for row, kept in zip(ids, real, strict=True)], latents)
    if loop.bottleneck:
        # An attention mask is not enough: above the first layer, the latents' keys and values have seen the prompt.
        return start.read(latents), latents
    return prompt.read(latents) if loop.replacement or loop.pauses else context.read(latents[:, -1:]), latents


def teacher_forced(
    start: Context, loop: LatentLoop | None, ids: Tensor, real: Tensor, labels: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the loop before each row's first label, or after a row with none. The rows may be padded in any way.

    Returns the hidden states [count, hidden] from each prompt's last token on, a mask [rows, columns] of their
    positions in `ids`, and the latents. The state at a prompt's last token is that of its last latent.
    """
    answer = torch.zeros_like(real) if labels is None else ((labels != IGNORE) & real).cumsum(1).bool() & real
    prompt = real & ~answer
    if not prompt.any(1).all():
        raise MorphError("The latent loop runs after a prompt, and a row has none. Give its tokens the label -100.")
    context, latents = think(start, loop, *packed(ids, prompt, left=True))
    hidden, kept = context.hidden[:, -1:], real.new_ones(len(ids), 1)
    if answer.any():
        tokens, is_token = packed(ids, answer, left=False)
        hidden = torch.cat([hidden, context.read_tokens(tokens, is_token).hidden], dim=1)
        kept = torch.cat([kept, is_token], dim=1)
    last_of_prompt = prompt & (prompt.cumsum(1) == prompt.sum(1, keepdim=True))
    return hidden[kept], last_of_prompt | answer, latents


def packed(ids: Tensor, chosen: Tensor, left: bool) -> tuple[Tensor, Tensor]:
    """Each row's `chosen` ids without gaps, padded on one side, and their attention mask."""
    counts = chosen.sum(1, keepdim=True)
    real = torch.arange(int(counts.max()), device=ids.device) < counts
    real = real.flip(1) if left else real
    return ids.new_zeros(real.shape).masked_scatter(real, ids[chosen]), real
