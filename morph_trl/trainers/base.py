"""`MorphTrainer`: what all of our trainers add to TRL's. Each override delegates to the layer that does the work."""

import inspect
import os
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from accelerate import PartialState
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from morph_trl.checkpointing.trainer import CheckpointingTrainer
from morph_trl.data.defaults import set_default_kwargs
from morph_trl.data.prepare import prepare
from morph_trl.data.templates import stop_at_end_of_turn
from morph_trl.data.unused import component_columns, find_unused, reward_columns
from morph_trl.export.card import Labels
from morph_trl.export.trainer import run_facts, write_card
from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.install import install_fast_path
from morph_trl.feature import FEATURES, Feature, Loss, Rows, RunSetup, detect
from morph_trl.methods import METHODS
from morph_trl.models.common import causal_lm
from morph_trl.models.distributed import describe_launch
from morph_trl.models.hardware import oom_advice, peak_memory
from morph_trl.models.hub_kernels import asks_for_kernels, without_hub_kernels
from morph_trl.models.loading import explained_weights
from morph_trl.models.memory_advice import STARTUP_ADVICE, training_advice
from morph_trl.models.new_tokens import grow_vocabulary
from morph_trl.models.setup import prepare_for_training
from morph_trl.trainers.config import data_settings
from morph_trl.trainers.setup import set_up_run
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_sharded
from morph_trl.utils.types import Kwargs

if TYPE_CHECKING:
    from morph_trl.export.publisher import HubPublisher


class MorphTrainer(CheckpointingTrainer):
    """The base of our trainers. List it before TRL's trainer, whose arguments it then takes.

    It adds the chat template, checked data, the fast path, features, atomic checkpoints and safe uploads. A subclass
    sets `method` and `config_class`, and may override `_configure` and `_fused_head`.

    Attributes:
        method: The trainer's key in `morph_trl.methods.METHODS`.
        config_class: Its config.
        length_option: The config's field to lower after running out of memory.
        columns_read: Those that the trainer reads itself, which must not be reported as unused.
        fast_path: None if the run takes the plain path.
        run: What was known before the weights loaded, and the features that are on.
        warnings: Those about the training that a recipe repeats at its end, and in the report.
    """

    method: str
    config_class: ClassVar[type]
    length_option: str = "max_length"
    columns_read: ClassVar[set[str]] = set()
    fast_path: FastPath | None = None
    _flops_per_token: int | None = None
    _seconds_evaluating = 0.0

    def __init__(self, *args: Any, _run: RunSetup | None = None, **kwargs: Any) -> None:
        """`_run` comes from a recipe, which sets the run up before it loads the weights."""
        init_kwargs = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        if isinstance(model := init_kwargs["model"], str):
            model = init_kwargs["model"] = os.path.expanduser(model)
        source = model if isinstance(model, str) else model.name_or_path
        if init_kwargs.get("args") is None:
            init_kwargs["args"] = self.config_class(f"{source.split('/')[-1]}-{self._name}")
        self._models_prepared = False
        self.warnings: list[str] = []
        self.run = set_up_run(METHODS[self.method].under(init_kwargs["args"]), init_kwargs, source, _run)
        self._configure(init_kwargs)
        for feature in self.features:
            feature.before_init(init_kwargs)
        # If `args.bf16` is set, TRL casts an adapter on a quantized base to bf16, where small updates round away.
        # So it is off until Trainer's own constructor creates the accelerator.
        config = init_kwargs["args"]
        self._bf16, config.bf16 = config.bf16, False
        kernels = asks_for_kernels(config.model_init_kwargs) or getattr(init_kwargs["model"], "use_kernels", False)
        try:
            with oom_advice(STARTUP_ADVICE), explained_weights(source), without_hub_kernels(unless=kernels):
                super().__init__(**init_kwargs)
        except BaseException:
            for feature in self.features:
                feature.after_failed_init(init_kwargs)
            raise
        finally:
            config.bf16 = self._bf16
        if getattr(self, "ref_model", None) is not None and not self._is_vlm and not is_sharded(self):
            grow_vocabulary(self.ref_model, self.model.config.get_text_config().vocab_size)
        if not self._is_vlm and self.processing_class.chat_template:
            stop_at_end_of_turn(self.model, self.processing_class)
        self._prepare_models()

    def _configure(self, init_kwargs: Kwargs) -> None:
        """Change the arguments in place before TRL's constructor gets them."""

    def _fused_head(self) -> Head | None:
        """The outputs that TRL's trainer asks of its fused LM head. With None, no fast path is installed."""
        return None

    @property
    def features(self) -> Iterable[Feature]:
        return self.run.features.values()

    @property
    def running_metrics(self) -> dict[str, list[float]]:
        """The values that the next log line averages, for training or evaluation as the model's mode says."""
        return self._metrics["train" if self.model.training else "eval"]

    def warn(self, warning: str) -> None:
        """Log it once, and keep it among `warnings`."""
        if warning not in self.warnings:
            self.warnings.append(warning)
            logger.warning(warning)

    def parameter_counts(self) -> dict[str, int] | None:
        """An adapter's trainable parameters by feature, with the rest under "lora". None without an adapter."""
        if not hasattr(self.model, "peft_config"):
            return None
        counts = {name: n for feature in self.features for name, n in feature.parameter_counts(self.model).items()}
        total = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        return {"lora": total - sum(counts.values()), **counts}

    def create_accelerator_and_postprocess(self) -> None:
        if not self._models_prepared:
            self.args.bf16 = self._bf16
        super().create_accelerator_and_postprocess()

    def _prepare_models(self) -> None:
        """Runs once, after TRL has wrapped the models and before their first forward pass."""
        if self._models_prepared:
            return
        self._models_prepared = True
        prepare_for_training(self.model, self.args, is_sharded(self))
        for feature in self.features:
            feature.setup_model(self)
        if counts := self.parameter_counts():
            logger.info(f"Trainable parameters: {', '.join(f'{name} {count:,}' for name, count in counts.items())}")
        is_replaced = any(feature.runs_forward for feature in self.features)
        if getattr(self.args, "fast_path", True) and not is_replaced and (head := self._fused_head()):
            self.fast_path = install_fast_path(self, head, self.run.method.supervised)

    def _prepare_rows(
        self,
        dataset: Rows,
        tokenizer: PreTrainedTokenizerBase,
        args: TrainingArguments,
        name: str,
        packing: bool | None = None,
    ) -> Rows:
        """Check, tokenize and mask a dataset in place of TRL, and log what was cut, dropped or unused."""
        source, settings = dataset, replace(data_settings(args, packing=packing), **self.run.data_settings)
        with PartialState().local_main_process_first():
            for feature in self.features:
                dataset = feature.prepare(dataset, tokenizer)
            dataset, summary = prepare(dataset, tokenizer, self.run.method, settings)
            dataset = self._finish_rows(dataset)
        if name == "train":
            set_default_kwargs(tokenizer, summary.template_kwargs)
        if not self.run.reported:
            logger.info(summary.short() if name == "train" else f"[{name}] {summary.short()}")
        if not self.run.from_recipe and name == "train":  # a recipe has named the unused columns already
            rewards = self.run.init_kwargs.get("reward_funcs") or []
            read = reward_columns(rewards if isinstance(rewards, list) else [rewards], source.column_names or ())
            read |= component_columns(self.run.components) | self.columns_read
            find_unused(source, tokenizer, self.run.method, settings, read, summary.unused).log()
        return dataset

    def _finish_rows(self, dataset: Rows) -> Rows:
        for feature in self.features:
            dataset = feature.finish(dataset)
        return dataset

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train, then log the throughput and the peak memory, which are also among the result's metrics."""
        describe_launch(self.args, causal_lm(self.accelerator.unwrap_model(self.model)), self.train_dataset)
        start, before, self._seconds_evaluating = time.perf_counter(), self._total_train_tokens, 0.0
        budget = self.fast_path.budget if self.fast_path else None
        with oom_advice(training_advice(self.args, self.length_option, budget)):
            result = super().train(*args, **kwargs)
        tokens, seconds = self._total_train_tokens - before, time.perf_counter() - start - self._seconds_evaluating
        speed, peak = tokens / seconds, peak_memory(self.args.device) / 1e9
        result.metrics.update(tokens=tokens, tokens_per_second=speed, peak_memory_gb=peak)
        logger.info(f"{tokens:,} tokens in {seconds:.0f} s: {speed:,.0f} tokens/s, peak memory {peak:.2f} GB")
        return result

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Loss:
        compute = partial(
            super().compute_loss, model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
        )
        for feature in self.features:
            compute = partial(feature.wrap_loss, compute, inputs, num_items_in_batch)
        return compute()

    def floating_point_ops(self, inputs: dict[str, Tensor]) -> int:
        """Trainer's, without its walk over all modules for every batch, which is a twentieth of a step on a GPU."""
        if self._flops_per_token is None:
            self._flops_per_token = super().floating_point_ops({"input_ids": torch.empty(1)})
        return self._flops_per_token * inputs["input_ids"].numel() if "input_ids" in inputs else 0

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Its time does not count against training's tokens per second."""
        start, before = time.perf_counter(), self._seconds_evaluating  # with several datasets, it calls itself
        metrics = super().evaluate(*args, **kwargs)
        self._seconds_evaluating = before + time.perf_counter() - start
        return metrics

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        output = super().evaluation_loop(*args, **kwargs)
        for feature in self.features:
            feature.after_evaluation(output.metrics, kwargs.get("metric_key_prefix", "eval"))
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # `load_model` would apply an earlier model's feature files. This model's features write theirs again.
        for name in (name for entry in FEATURES.values() for name in entry.files if self.args.should_save):
            Path(output_dir or self.args.output_dir, name).unlink(missing_ok=True)
        super().save_model(output_dir, _internal_call)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        checkpoint = Path(resume_from_checkpoint)
        self.run.add_features(detect(has_file=lambda name: (checkpoint / name).is_file()))
        for feature in self.features:
            feature.load(self, checkpoint)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write README.md into `output_dir`. TRL's card calls a local base "None", and does not escape names."""
        if self.is_world_process_zero():
            write_card(self, run_facts(self, self.state.global_step), Labels(model_name, dataset_name, tags))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **labels: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save, then upload only the weights, the tokenizer and a card. `labels` are as in `create_model_card`."""
        return self._publisher().push_model(commit_message, blocking, token, revision, private, labels)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self._publisher().open_repository(token, private)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._publisher().push_checkpoint(Path(checkpoint_folder))

    def _publisher(self) -> "HubPublisher":
        from morph_trl.export.publisher import HubPublisher  # most runs never push

        return HubPublisher(self)
