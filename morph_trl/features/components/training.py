"""Trains an adapter with components: keeps those that the data can train, marks the rows, and adds their losses."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerState, TrainingArguments

from morph_trl.checkpointing.store import manifest_of
from morph_trl.feature import Components, Feature, Loss, Rows
from morph_trl.features.components import MorphConfig, mark, parameter_counts, read_vocabulary, trainable_components
from morph_trl.features.components.active import ActiveComponents, active_components, sidecar_of
from morph_trl.features.components.adding import check_only_skills, freeze_earlier_skills, skills_being_added
from morph_trl.features.components.budget import BudgetCallback
from morph_trl.features.components.config import check_skills
from morph_trl.features.components.dataset import add_held_out_skills, data_overrides, has_column, mark_rows, skills_in
from morph_trl.features.components.loss import ComponentLoss
from morph_trl.features.components.mod import Mod
from morph_trl.features.components.reasoner import Reasoner
from morph_trl.features.components.refit import RefitCallback
from morph_trl.features.components.steps import COLUMN, learns_steps, with_step_labels
from morph_trl.features.components.wiring import ignore_marks
from morph_trl.models.architectures import position_limit
from morph_trl.models.distributed import check_shardable
from morph_trl.trainers.config import data_settings
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs, Row


class ComponentCallback(TrainerCallback):
    """Ramps up an untrained reasoner's iterations, calls `Component.after_step`, and warns if `mod` hardly skips.

    It is built before a checkpoint is loaded, so that a resumed run knows that its reasoner began untrained.
    """

    def __init__(self, active: ActiveComponents, accelerator: Accelerator, warn: Callable[[str], None]) -> None:
        self.controls, self.accelerator, self.warn = active.controls, accelerator, warn
        self.mod = mod.config if isinstance(mod := active.parts.get("mod"), Mod) else None
        reasoner = active.parts.get("reasoner")
        self.ramp = reasoner.config if isinstance(reasoner, Reasoner) and reasoner.needs_ramp else None
        self.fixed_iterations: int | None = None  # from a `using_iterations` block around `train`

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.fixed_iterations = self.controls.iterations

    def on_step_begin(self, config: TrainingArguments, state: TrainerState, *args: Any, **kwargs: Any) -> None:
        if self.ramp and not self.fixed_iterations:
            self.controls.iterations = self.ramp.iterations_at(state.global_step, state.max_steps)

    def on_optimizer_step(self, *args: Any, model: nn.Module, **kwargs: Any) -> None:
        self.controls.iterations = self.fixed_iterations  # so that evaluation sees the model as it would be saved
        for component in active.parts.values() if (active := active_components(model)) else ():
            component.after_step(self.accelerator.reduce)

    def on_train_end(self, config: TrainingArguments, state: TrainerState, *args: Any, **kwargs: Any) -> None:
        self.ramp = None
        shares = [entry["mod/skipped"] for entry in state.log_history if "mod/skipped" in entry]
        if (mod := self.mod) and mod.gates_tokens and mod.weight and shares and shares[-1] < (1 - mod.target) / 2:
            self.warn(
                f"mod skips {shares[-1]:.0%} of its sublayers, where its target is {1 - mod.target:.0%}, so the model "
                "is slower than without it. `--components '{mod: {routing: static}}'` always meets the target."
            )


def _has_static_mod(components: Components) -> bool:
    return "mod" in components and not components["mod"].gates_tokens


class ComponentTraining(Feature):
    marked: Components = {}  # the components that this run's rows are marked for
    tokenizer: PreTrainedTokenizerBase
    labels_steps = False  # whether the scratchpad learns the rows' steps
    loss: ComponentLoss | None = None
    callback: ComponentCallback | None = None

    @property
    def keeps_direct_layers(self) -> bool:  # type: ignore[override]
        return not any(config.gates_tokens for config in self.run.components.values())

    def check(self) -> None:
        run = self.run
        if not run.components or run.train is None:
            return
        if not run.method.trains_components:
            raise MorphError(f"{run.method.name.upper()} does not train components. Use a plain LoRA adapter.")
        if run.new_adapter and not run.method.supervised and _has_static_mod(run.components):
            raise MorphError("A static mod chooses its sublayers in SFT. Train it there, and continue in that adapter.")
        if run.new_adapter and run.args.load_best_model_at_end and _has_static_mod(run.components):
            raise MorphError(
                "A new static mod meets its budget only after 30% of the run, and `load_best_model_at_end` could keep "
                "an earlier checkpoint. Leave that option out."
            )
        dataset = run.train
        if run.init_kwargs.get("formatting_func") and "input_ids" not in (dataset.column_names or ()):
            dataset = Dataset.from_dict({run.args.dataset_text_field: [""]})  # such rows become plain text
        kept, left_out = trainable_components(dataset, run.method.name, run.components, data_settings(run.args))
        outcome = "left out" if run.new_adapter else "kept, but not trained"
        run.notes += [f"the component {name} is {outcome}: {reason}" for name, reason in left_out.items()]
        if run.new_adapter:
            run.notes += add_held_out_skills(kept, run.components, run.held_out)
            run.components = kept
        for rows in (dataset, *run.held_out):
            check_skills(run.components, ({"skill_token": skill} for skill in skills_in(rows)))
        # An existing adapter's scratchpad and skills apply to any row. Its verifier needs wrong rows only to learn.
        self.marked = {name: config for name, config in run.components.items() if name != "verifier" or name in kept}
        run.data_settings |= data_overrides(self.marked, run.method)
        self._check_conflicts()
        self._leave_room_for_scratchpad()
        self._check_steps()

    def _check_conflicts(self) -> None:
        args, kwargs = self.run.args, self.run.init_kwargs
        check_shardable(args, "Training components")
        marks = " and ".join(name for name, config in self.marked.items() if config.learns_from)
        tokenized = "input_ids" in (getattr(self.run.train, "column_names", None) or ())
        skipped = (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
        unprepared = skipped or (tokenized and not args.remove_unused_columns)
        splits = getattr(args, "packing", False) and args.packing_strategy != "bfd"
        agentic = any(kwargs.get(key) for key in ("tools", "rollout_func", "environment_factory"))
        reentrant = args.activation_checkpointing and (args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        engine = getattr(args, "use_vllm", False) or getattr(args, "use_transformers_continuous_batching", False)
        conflicts = {
            "a model that takes images": not self.run.text_only,
            "`use_reentrant` checkpointing, which gives their losses no gradient": reentrant,
            "`compute_loss_func` or label smoothing": kwargs.get("compute_loss_func") or args.label_smoothing_factor,
            "vLLM or continuous batching": engine,
            f"rows that the trainer does not prepare, which {marks} would need": marks and unprepared,
            f"packing that splits rows, which {marks} would need whole; use 'bfd'": marks and splits,
            f"tools or rollouts, where {marks} would not know the prompt": marks and agentic,
        }
        if conflict := next((text for text, holds in conflicts.items() if holds), None):
            raise MorphError(f"Components do not work with {conflict}. Change that, or use `LoraConfig`.")

    def _leave_room_for_scratchpad(self) -> None:
        """Lower `max_length` so that a row and its scratchpad fit a model with learned position embeddings."""
        args, limit = self.run.args, position_limit(self.run.config)
        if "scratchpad" in self.marked and limit and getattr(args, "max_length", None):
            room = limit - self.marked["scratchpad"].positions
            if args.max_length > room:
                args.max_length = room
                logger.info(f"`max_length` is lowered to {room}: the scratchpad takes the model's other positions.")

    def _check_steps(self) -> None:
        """Rows that spell out their scratchpad must still fit in `max_length`, at which packing cuts."""
        run = self.run
        if not learns_steps(self.marked) or run.train is None:
            return
        self.labels_steps = run.method.supervised and has_column(run.train, COLUMN)
        if not self.labels_steps and run.new_adapter:
            raise MorphError(f"A scratchpad with `target: steps` learns in SFT, from rows with a `{COLUMN}` column.")
        if not self.labels_steps:
            run.notes.append(f"the scratchpad gets no loss on its steps: that takes SFT, and a `{COLUMN}` column")
        elif run.args.max_length:
            run.data_settings["max_length"] = run.args.max_length - self.marked["scratchpad"].positions

    def configure(self, init_kwargs: Kwargs) -> None:
        """Put the components that `check` kept into a new adapter's config. A recipe passes a plain `LoraConfig`."""
        config, components = init_kwargs.get("peft_config"), self.run.components
        if isinstance(config, MorphConfig):
            init_kwargs["peft_config"] = config = copy.deepcopy(config)
            config.components = copy.deepcopy(components)
        elif config is not None and self.run.new_adapter and components:
            lora = {option.name: getattr(config, option.name) for option in fields(config) if option.init}
            init_kwargs["peft_config"] = MorphConfig(**lora, components=components)
        if skills := skills_being_added(init_kwargs["model"]):
            if not self.run.method.supervised:
                raise MorphError("An added skill is learned in SFT.")
            check_only_skills(self.run.train, skills)

    def prepare(self, dataset: Rows, tokenizer: PreTrainedTokenizerBase) -> Rows:
        self.tokenizer = tokenizer
        return dataset

    def finish(self, dataset: Rows) -> Rows:
        dataset = mark_rows(dataset, self.marked, self.run.method)
        if not self.labels_steps:
            return dataset
        positions = self.marked["scratchpad"].positions
        return dataset.map(with_step_labels, fn_kwargs={"positions": positions, "tokenizer": self.tokenizer})

    def setup_model(self, trainer: Trainer) -> None:
        self.model, tokenizer = trainer.model, trainer.processing_class
        if sidecar_of(self.model) is None:
            return
        read_vocabulary(self.model, tokenizer)
        freeze_earlier_skills(self.model)
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            reference = trainer.accelerator.unwrap_model(reference)
            if sidecar_of(reference) is None:
                ignore_marks(reference)
            else:
                read_vocabulary(reference, tokenizer)
        self.loss = ComponentLoss(trainer, self.run.method, self.run.data_settings.get("keep_wrong", False))
        if active := active_components(self.model):
            self.callback = ComponentCallback(active, trainer.accelerator, trainer.warn)
            trainer.add_callback(self.callback)
            if self.run.method.supervised and _has_static_mod(self.run.components):
                trainer.add_callback(BudgetCallback(trainer))
            if "verifier" in self.marked and self.marked["verifier"].refit_epochs:
                trainer.add_callback(RefitCallback(trainer))

    def parameter_counts(self, model: nn.Module) -> dict[str, int]:
        return {name: count for name, count in parameter_counts(model).items() if name in self.run.components}

    def fingerprint(self, model: nn.Module) -> object:
        active = active_components(model)
        return active and (sorted(active.parts), active.controls.skill, active.controls.iterations)

    def load(self, trainer: Trainer, checkpoint: Path) -> None:
        freeze_earlier_skills(self.model)
        if self.callback and not manifest_of(checkpoint):
            self.callback.ramp = None  # releases that wrote no manifest had no ramp

    def wrap_prompts(self, rows: list[Row], prompt_ids: list[list[int]]) -> list[list[int]]:
        if not any(config.learns_from for config in self.marked.values()):
            return prompt_ids
        skills = [row.get("skill_token") if "skill_module" in self.marked else None for row in rows]
        return [mark(self.model, ids, skill=skill) for ids, skill in zip(prompt_ids, skills, strict=True)]

    def wrap_loss(self, compute: Callable[[], Loss], inputs: Mapping[str, Tensor], num_items: Tensor | None) -> Loss:
        return self.loss(compute, inputs, num_items) if self.loss else compute()

    def after_evaluation(self, metrics: dict[str, float], prefix: str) -> None:
        if self.loss:
            self.loss.correct_evaluation(metrics, f"{prefix}_loss")
