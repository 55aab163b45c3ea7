"""A latent model in the other trainers: DPO runs its loop and leaves it as it is, and the rest refuse it."""

import copy

from torch import nn
from transformers import PreTrainedTokenizerBase, Trainer
from trl.trainer.utils import hash_module

from morph_trl.data.templates import columns_of
from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.feature import Feature, Rows
from morph_trl.features.latent.config import check_loop_settings, refuse
from morph_trl.features.latent.loop import LatentLoop, saved_loop
from morph_trl.features.latent.rows import SHORTENED, as_answered
from morph_trl.features.latent.scoring import answer_fused_calls
from morph_trl.features.latent.wiring import attach, detach, latent_loop, not_plain
from morph_trl.models.distributed import check_shardable
from morph_trl.models.setup import loading_options
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs, Model


class LatentTraining(Feature):
    keeps_direct_layers = True
    loop: LatentLoop | None = None  # of the model that DPO starts from

    def check(self) -> None:
        run, model = self.run, self.run.init_kwargs.get("model")
        if run.method.feature == "latent" or model is None:  # a recipe has checked its starting model
            return
        if not run.method.paired and self._loop_of(model):
            raise not_plain("The starting model")

    def _loop_of(self, model: "str | Model") -> LatentLoop | None:
        revision = loading_options(self.run.args)["revision"]
        return saved_loop(model, revision) if isinstance(model, str) else latent_loop(model)

    def configure(self, init_kwargs: Kwargs) -> None:
        args, model = self.run.args, init_kwargs["model"]
        if self.run.method.paired and (loop := self._loop_of(model)):
            refuse({"components": self.run.components})
            check_loop_settings(args)
            check_shardable(args, "Latent training")
            args.template = getattr(args, "template", None) or "qa"  # or plain prompts would stay raw
            self.loop, self.runs_forward = loop, True

    def prepare(self, dataset: Rows, tokenizer: PreTrainedTokenizerBase) -> Rows:
        if not (self.loop and self.loop.answer_only) or self.run.from_recipe:  # a recipe has done this
            return dataset
        refuse({"pairs that have no `prompt`": "prompt" not in columns_of(dataset)})
        logger.info(f"{SHORTENED.capitalize()}.")
        return as_answered(dataset, {"answer_only": True})

    def before_init(self, init_kwargs: Kwargs) -> None:
        """The loop stays detached until TRL is done, or a new adapter would wrap its layers."""
        if self.loop:
            self.loop.in_base = not hasattr(init_kwargs["model"], "peft_config")
            if not isinstance(init_kwargs["model"], str):
                detach(init_kwargs["model"])

    def after_failed_init(self, init_kwargs: Kwargs) -> None:
        if self.loop and not isinstance(init_kwargs["model"], str):
            attach(init_kwargs["model"], self.loop)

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
