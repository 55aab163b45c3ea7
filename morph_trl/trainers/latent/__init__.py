"""Latent reasoning: the trainer, its config, its rows and the targets of its InfoNCE term."""

from morph_trl.trainers.latent.config import LatentConfig
from morph_trl.trainers.latent.trainer import LatentTrainer

__all__ = ["LatentConfig", "LatentTrainer"]
