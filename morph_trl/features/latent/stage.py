"""A recipe's checks and rows for `morph-trl latent`, and for DPO on its model."""

from dataclasses import replace

from morph_trl.features.latent.config import refuse
from morph_trl.features.latent.loop import saved_loop
from morph_trl.features.latent.rows import as_answered, as_prompts, check_rows, writes_no_steps
from morph_trl.features.latent.wiring import check_architecture, not_plain
from morph_trl.models.distributed import check_shardable
from morph_trl.models.saved import saved_record
from morph_trl.stage.hooks import Inputs, ModelInfo, StageFeature


class LatentStage(StageFeature):
    @property
    def trains_latents(self) -> bool:
        return self.stage.method.feature == "latent"

    def check_launch(self) -> None:
        if self.trains_latents:
            check_shardable(self.stage.args, "Latent training")

    def check_model(self, start: ModelInfo) -> None:
        stage = self.stage
        if self.trains_latents:
            check_architecture(start.config)
        elif not (start.predicted or saved_loop(stage.model.model_name_or_path, stage.model.model_revision)):
            return
        elif not stage.method.paired:
            raise not_plain("The starting model")
        elif writes_no_steps(saved_record(stage.model.model_name_or_path).get("settings", {})):
            stage.given["answer_only"] = True  # for the rows, and for `eval` through the run's record
        refuse({"components": stage.components or start.components, "`prune_every`": stage.model.prune_every})

    def transform(self, inputs: Inputs) -> None:
        if self.trains_latents:
            check_rows(inputs.train)
            if self.stage.task is None:
                inputs.map(as_prompts)
                inputs.held_out = inputs.held_out and as_answered(inputs.held_out, self.stage.given)
        elif writes_no_steps(self.stage.given):
            inputs.map(lambda rows: as_answered(rows, self.stage.given))
            inputs.notes.append("the model writes no steps, so only the closing line of each answer is kept")

    def columns_read(self, inputs: Inputs) -> set[str]:
        return {"answer"}

    def predict(self, result: ModelInfo, mined: str | None) -> ModelInfo:
        if not self.trains_latents:
            return result
        looped = self.stage.args.num_latents > 0
        return replace(result, features=result.features | {"latent"} if looped else result.features - {"latent"})
