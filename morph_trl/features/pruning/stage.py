"""Pruning in a recipe: `prune_every`, `prune_keep` and `prune_criterion`."""

from transformers import Trainer

from morph_trl.features.pruning.callback import ExpertPruningCallback
from morph_trl.features.pruning.slicing import check_experts
from morph_trl.models.distributed import check_shardable
from morph_trl.stage.hooks import Inputs, ModelInfo, StageFeature


class PruningStage(StageFeature):
    """Checks the model's experts, and adds `ExpertPruningCallback` to the trainer."""

    def _callback(self) -> ExpertPruningCallback:
        options = self.stage.model
        return ExpertPruningCallback(options.prune_every, options.prune_keep, options.prune_criterion)

    def check_launch(self) -> None:
        if self.stage.model.prune_every:
            check_shardable(self.stage.args, "Pruning")

    def check_model(self, start: ModelInfo) -> None:
        if self.stage.model.prune_every:
            check_experts(start.config, start.components or self.stage.components, self._callback().keep)

    def setup_trainer(self, trainer: Trainer, inputs: Inputs) -> None:
        if self.stage.model.prune_every:
            trainer.add_callback(self._callback())
