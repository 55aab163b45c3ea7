"""A latent model in the other trainers: DPO runs its loop and leaves it as it is, and the rest refuse it."""

import copy

from torch import nn
from transformers import Trainer
from trl.trainer.utils import hash_module

from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.feature import Feature
from morph_trl.features.latent.config import refuse
from morph_trl.features.latent.loop import LatentLoop, saved_loop
from morph_trl.features.latent.scoring import answer_fused_calls
from morph_trl.features.latent.wiring import attach, detach, latent_loop, not_plain
from morph_trl.models.distributed import check_shardable
from morph_trl.models.setup import loading_options
from morph_trl.utils.types import Kwargs


class LatentTraining(Feature):
    loop: LatentLoop | None = None  # of the model that DPO starts from

    def check(self) -> None:
        run, model = self.run, self.run.init_kwargs.get("model")
        if run.method.feature == "latent" or model is None:  # a recipe has checked its starting model
            return
        if saved_loop(model, loading_options(run.args)["revision"]) if isinstance(model, str) else latent_loop(model):
            if not run.method.paired:
                raise not_plain("The starting model")
            refuse({"components": run.components})
            check_shardable(run.args, "Latent training")
            run.args.template = getattr(run.args, "template", None) or "qa"  # or plain prompts would stay raw

    def before_init(self, init_kwargs: Kwargs) -> None:
        """The loop stays detached until TRL is done, or a new adapter would wrap its layers."""
        if self.run.method.paired:
            model, revision = init_kwargs["model"], loading_options(self.run.args)["revision"]
            self.loop = saved_loop(model, revision) if isinstance(model, str) else detach(model)
            self.runs_forward = self.loop is not None
            if self.loop:
                self.loop.in_base = not hasattr(model, "peft_config")

    def setup_model(self, trainer: Trainer) -> None:
        if self.loop is None:
            return
        self.loop.requires_grad_(False)
        refuse({f"this model: {(reason := unsupported_reason(trainer.model))}": reason})
        for model in filter(None, (trainer.model, trainer.ref_model)):
            attach(model, self.loop if model is trainer.model else latent_loop(model) or copy.deepcopy(self.loop))
            answer_fused_calls(model, trainer._fused_head(), getattr(trainer.args, "fast_path", True))

    def fingerprint(self, model: nn.Module) -> object:
        loop = latent_loop(model)
        return loop and (hash_module(loop), loop.num_latents, loop.bottleneck)

    def parameter_counts(self, model: nn.Module) -> dict[str, int]:
        loop = latent_loop(model)
        count = sum(weight.numel() for weight in loop.parameters() if weight.requires_grad) if loop else 0
        return {"latent_loop": count} if count else {}
