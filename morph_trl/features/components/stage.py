"""Components in a recipe: parses the option, adds those that the columns need, and drops those that do not fit."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, Trainer

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.unused import component_columns
from morph_trl.feature import Components
from morph_trl.features.components import MorphConfig, steps, trainable_components
from morph_trl.features.components.active import active_components
from morph_trl.features.components.adding import add_skills, check_only_skills, with_skills
from morph_trl.features.components.anatomy import host_of
from morph_trl.features.components.config import component_configs
from morph_trl.features.components.costs import cost_lines
from morph_trl.features.components.dataset import column_values, has_column, skills_in
from morph_trl.features.components.judge import check_judge, no_verifier, verifier_reward
from morph_trl.features.components.registry import COMPONENTS, RECOMMENDED
from morph_trl.models.distributed import check_shardable
from morph_trl.models.saved import adapter_base, base_config
from morph_trl.stage.hooks import Inputs, ModelInfo, StageFeature
from morph_trl.stage.options import named_components
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, warnings_only, with_interval
from morph_trl.utils.types import JsonDict

_VERIFIER_METRICS = ("verifier_auc", "best_of_n", "one_sample")
_PROMPT_OPTIONS = ("system_prompt", "template", "chat_template_path")


class ComponentStage(StageFeature):
    trainer: Trainer | None = None

    def read_options(self) -> None:
        self.stage.components = parse_components(self.stage.model.components)

    def check_launch(self) -> None:
        if self.stage.components:
            check_shardable(self.stage.args, "Training components")
        if self._verifier_source():
            check_shardable(self.stage.args, "The reward `verifier`")

    def check_model(self, start: ModelInfo) -> None:
        stage, model = self.stage, self.stage.model
        if stage.components and (model.architecture or not model.use_peft):
            raise MorphError(
                "`components` go in an adapter on a trained model: no `architecture` or `use_peft: false`."
            )
        if stage.components and start.is_adapter and not start.components:
            raise MorphError(
                "The starting model is an adapter with no components, and training continues in it. Start from its "
                "base, or from the model that `morph-trl export --format merged` makes of it."
            )
        if stage.components and not start.is_adapter:
            trust = stage.args.trust_remote_code
            stage.components = fitting_components(stage.components, model.components, start.config, trust)
        if model.add_skills:
            if not stage.method.supervised or stage.data.replay or model.prune_every:
                raise MorphError("`add_skills` trains only the new skills, in SFT: no `replay` or `prune_every`.")
            reworded = [key for key in _PROMPT_OPTIONS if stage.given.get(key) not in (None, "none")]
            if reworded:
                raise MorphError(
                    f"`{reworded[0]}` would change the earlier skills' prompts too. Leave it out with `add_skills`: "
                    "the adapter has its own saved."
                )
            with_skills(start.components, model.add_skills)
        if (judge := self._verifier_source()) and not start.predicted:
            check_judge(judge[0], stage.args.trust_remote_code, judge[1])
        elif judge and not stage.data.verifier and "verifier" not in start.components:
            raise no_verifier("The model that it starts from")

    def transform(self, inputs: Inputs) -> None:
        """Enable the component that reads each column of documents, images or videos, and the added skills."""
        stage = self.stage
        if skills := stage.model.add_skills:
            check_only_skills(inputs.train, skills)
            inputs.components = with_skills(inputs.components, skills)
        for name, component in COMPONENTS.items():
            column = component.config_class.learns_from
            if column not in ATTACHMENTS or name in inputs.components or not has_column(inputs.train, column):
                continue
            if stage.declines_components or not stage.method.supervised:
                why = "`components` is none" if stage.declines_components else f"{name} is trained in SFT"
                inputs.notes.append(f"the model is not shown `{column}`: {why}")
                continue
            self._enable(name, column)
            inputs.notes.append(
                f"`{column}` switches on {name}{'' if stage.model.use_peft else ', and with it `use_peft`'}"
            )
            stage.model.use_peft, inputs.components = True, dict(stage.components)

    def _enable(self, name: str, column: str) -> None:
        stage, model, trust = self.stage, self.stage.model, self.stage.args.trust_remote_code
        needs = f"The rows have `{column}`, which the component {name} reads"
        advice = "To train on the text alone, give `--components none`."
        if adapter_base(model.model_name_or_path, model.model_revision):
            raise MorphError(f"{needs}, and the starting adapter lacks it. Start from its base. {advice}")
        if stage.given.get("use_peft") is False or model.architecture or model.muon:
            raise MorphError(
                f"{needs}. It goes in an adapter: no `use_peft: false`, `architecture` or `muon`. {advice}"
            )
        stage.components = component_configs({**stage.components, name: None})
        config = base_config(model.model_name_or_path, model.model_revision, trust)
        try:
            fitting_components({name: stage.components[name]}, name, config, trust)
        except MorphError as error:
            raise MorphError(f"{needs}. {error} {advice}") from None

    def complete(self, inputs: Inputs) -> None:
        if steps.COLUMN in inputs.settings.carried:  # the trainer would refuse bad steps only after the weights load
            positions = inputs.components["scratchpad"].positions
            for rows in inputs.datasets:
                for value in column_values(rows, steps.COLUMN):
                    steps.step_tokens(value, positions, inputs.tokenizer)
        if inputs.components:
            inputs.notes += [
                f"components: {', '.join(inputs.components)}",
                "the components need `morph_trl` to run: PEFT alone refuses the adapter, and it cannot be merged",
                "for stock Transformers or GGUF, `morph-trl export --drop_components` takes the LoRA part alone",
            ]

    def columns_read(self, inputs: Inputs) -> set[str]:
        return component_columns(inputs.components)

    def load_reward(self, name: str) -> Callable | None:
        if name != "verifier" or not (judge := self._verifier_source()):
            return None
        logger.info(f"The reward `verifier` asks a frozen copy of {judge[0]}.")
        return verifier_reward(judge[0], revision=judge[1], trust_remote_code=self.stage.args.trust_remote_code)

    def _verifier_source(self) -> tuple[str, str | None] | None:
        """Return the path and revision of the model behind the reward `verifier`; by default the starting model."""
        data, model = self.stage.data, self.stage.model
        if "verifier" not in (data.reward_funcs or ()):
            return None
        path = data.verifier or model.model_name_or_path
        if Path(path).resolve().is_relative_to(Path(self.stage.args.output_dir).resolve()):
            raise MorphError(
                f"The judge {path} is in this run's `output_dir`, where the policy is saved, and a judge must stay as "
                "it is. Name a model from an earlier run in `verifier`."
            )
        return path, None if data.verifier else model.model_revision

    def after_loading(self, model: PreTrainedModel) -> None:
        if self.stage.model.add_skills:
            add_skills(model, *self.stage.model.add_skills)

    def setup_trainer(self, trainer: Trainer, inputs: Inputs) -> None:
        self.trainer = trainer
        asked, inherited = self.stage.components, inputs.inherited
        differing = [
            name for name, own in asked.items() if name not in inherited or own not in (inherited[name], type(own)())
        ]
        if inherited and differing:
            logger.warning(
                f"Training continues in the starting adapter, which keeps its own components ({', '.join(inherited)}): "
                f"`components` has no effect on {', '.join(differing)}."
            )

    def report(self, metrics: dict[str, JsonDict]) -> None:
        if shown := [f"{name} {with_interval(metrics[name])}" for name in _VERIFIER_METRICS if name in metrics]:
            logger.info(f"The verifier on held-out questions, with 95% intervals: {', '.join(shown)}")
        if self.trainer and (active := active_components(self.trainer.model)):
            with self.trainer.accelerator.autocast():
                logger.info("\n".join(cost_lines(self.trainer.model, active)))

    def predict(self, result: ModelInfo, mined: str | None) -> ModelInfo:
        """Predict the components for mined rows, which do not exist yet but will have the skills of the task's rows."""
        if self.stage.model.add_skills:
            return replace(result, components=with_skills(result.components, self.stage.model.add_skills))
        if mined is None or result.components:
            return result
        if (task := self.stage.task) is None:
            return replace(result, components=self.stage.components)
        skills, labels = skills_in(task.rows("train")) or (None,), (True, False) if mined == "labelled" else (None,)
        rows = [
            {"prompt": "?", "completion": "!", "skill_token": s, "label": label} for s in skills for label in labels
        ]
        kept, _ = trainable_components(Dataset.from_list(rows), self.stage.method.name, self.stage.components)
        return replace(result, components=kept)


def parse_components(value: object) -> Components:
    """Parse the recipe option `components` into configs by name."""
    named = named_components(value)
    if group := next((name for name in ("all", "recommended") if named.get(name) is not None), None):
        raise MorphError(f"`{group}` takes no options. Give them to a component: `{group} '{{memory: {{top_k: 4}}}}'`.")
    everything: JsonDict = dict.fromkeys(COMPONENTS if named.pop("all", True) is None else ())
    everything |= RECOMMENDED if named.pop("recommended", True) is None else {}
    for name, options in named.items():  # these add to the recommended options
        mergeable = everything.get(name) and isinstance(options, dict | None)
        everything[name] = everything[name] | (options or {}) if mergeable else options
    components = {name: _parse_floats(options) for name, options in everything.items()}
    return MorphConfig(components=components).components


def _parse_floats(options: object) -> object:
    """Convert numeric strings among `options`: YAML reads `1e-2` as a string."""

    def number(value: object) -> object:
        try:
            return float(value) if isinstance(value, str) else value
        except ValueError:
            return value

    return {name: number(value) for name, value in options.items()} if isinstance(options, dict) else options


def fitting_components(
    components: Components, option: object, config: PreTrainedConfig, trust_remote_code: bool
) -> Components:
    """Return the components that a model of `config` supports, found by building both on the meta device.

    An unsupported one raises if the user's `option` names it, and is dropped with a warning if it came from `all`.
    """
    named, unsupported = named_components(option), {}
    with torch.device("meta"), warnings_only():
        host = host_of(AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code), components)
        for name, own in components.items():
            try:
                COMPONENTS[name](own, host)
            except MorphError as error:
                if name in named:
                    raise
                unsupported[name] = str(error).partition(". ")[0]  # the cause, without the advice
    for name, cause in unsupported.items():
        logger.warning(f"The component {name} is left out. {cause.rstrip('.')}.")
    return {name: own for name, own in components.items() if name not in unsupported}
