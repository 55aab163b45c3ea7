"""A recipe's checks and rows for `morph-trl latent`, and for DPO on its model."""

from dataclasses import replace

from morph_trl.features.latent.config import refuse
from morph_trl.features.latent.loop import saved_loop
from morph_trl.features.latent.rows import SHORTENED, as_answered, as_prompts, check_rows, writes_no_steps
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
        else:
            source = stage.model.model_name_or_path
            loop = None if start.predicted else saved_loop(source, stage.model.model_revision)
            if not (loop or start.predicted):
                return
            if not stage.method.paired:
                raise not_plain("The starting model")
            if loop:  # for the rows, and through the run's record for `eval` and for a copy that lacks the loop
                answer_only = loop.answer_only or writes_no_steps(saved_record(source).get("settings", {}))
                stage.given |= {"num_latents": loop.num_latents, "answer_only": answer_only}
        refuse({"components": stage.components or start.components, "`prune_every`": stage.model.prune_every})

    def transform(self, inputs: Inputs) -> None:
        if self.trains_latents:
            check_rows(inputs.train)
            if self.stage.task is None:
                inputs.map(as_prompts)
                inputs.held_out = inputs.held_out and as_answered(inputs.held_out, self.stage.given)
        elif writes_no_steps(self.stage.given):
            inputs.map(lambda rows: as_answered(rows, self.stage.given))
            inputs.notes.append(SHORTENED)

    def columns_read(self, inputs: Inputs) -> set[str]:
        return {"answer"}

    def predict(self, result: ModelInfo, mined: str | None) -> ModelInfo:
        if not self.trains_latents:
            return result
        looped = self.stage.args.num_latents > 0
        return replace(result, features=result.features | {"latent"} if looped else result.features - {"latent"})
