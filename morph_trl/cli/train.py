"""`morph-trl sft`, `dpo`, `grpo`, `latent` and `morph`."""

from functools import partial

from morph_trl.pipeline.morph import morph_stage
from morph_trl.pipeline.options import stage_from_command
from morph_trl.pipeline.stage import train_alone


def _train(method: str, argv: list[str]) -> None:
    train_alone(stage_from_command(method, argv))


def morph(argv: list[str]) -> None:
    train_alone(morph_stage(argv))


sft, dpo, grpo, latent = (partial(_train, method) for method in ("sft", "dpo", "grpo", "latent"))
