"""Latent reasoning: SFT with `num_latents` continuous steps before the answer, and loss terms that shape them.

The loop and the curriculum are Coconut's (Hao et al. 2024). Here a stage adds one latent and removes an equal share of
the written steps, and the optimizer is not reset between stages. The terms are in `steps`, `results`, `written` and
`targets`.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import PartialState
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_utils import TrainOutput
from transformers.utils import ModelOutput

from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.feature import Loss, Rows
from morph_trl.features.latent.config import LatentConfig, refuse
from morph_trl.features.latent.loop import LATENT_FILE, LatentLoop, saved_loop
from morph_trl.features.latent.results import result_loss
from morph_trl.features.latent.rows import LatentCollator, LatentRows, latent_labels
from morph_trl.features.latent.scoring import SFT_HEAD, answer_fused_calls
from morph_trl.features.latent.targets import TargetBank, similarities
from morph_trl.features.latent.wiring import attach, check_architecture, check_positions, detach
from morph_trl.features.latent.written import distance, read_written, states_before_value
from morph_trl.models.common import causal_lm
from morph_trl.models.distributed import check_shardable
from morph_trl.models.layouts import accept_layouts
from morph_trl.models.loading import load_model
from morph_trl.models.setup import adapter_of, is_text_only, loading_options, model_config
from morph_trl.trainers.sft import MorphSFTTrainer
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_sharded
from morph_trl.utils.types import JsonDict, Kwargs, Model

_COLUMNS = ("input_ids", "labels", "row")


class LatentTrainer(MorphSFTTrainer):
    """`SFTTrainer`, with the same arguments and a `LatentConfig`. The latent loop is saved with the model.

    Attributes:
        loop: The projector that feeds each hidden state back as an input. None if `num_latents` is 0.
        targets: The encoded InfoNCE targets. None if that term is off.
    """

    method = "latent"
    config_class = LatentConfig
    length_option = "max_answer_length"
    loop: LatentLoop | None = None
    targets: TargetBank | None = None
    _rows_in_step = 0  # over all accumulation steps and processes

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._given_model: PreTrainedModel | None = None
        try:
            super().__init__(*args, **kwargs)
            self._set_up()
        except BaseException:
            if self._given_model is not None and self.loop:  # the caller's model must not be left without its loop
                attach(self._given_model, self.loop)
            raise

    def _set_up(self) -> None:
        refuse({"sharded weights or a `parallelism_config`": is_sharded(self)})
        if reason := unsupported_reason(self.model):
            raise MorphError(f"The latent loop cannot run exactly in this model: {reason}. Choose another.")
        config, lm = self.args, causal_lm(self.model)
        check_positions(lm.config, self.rows.longest() + config.num_latents)
        accept_layouts(lm)
        if config.num_latents and config.infonce_weight:  # now, before a checkpoint replaces the starting weights
            texts = [answer.targets(config.latent_target, config.num_latents) for answer in self.rows.worked]
            self.targets = TargetBank(texts, *self._target_encoder(), config)
        if config.num_latents:
            self.loop = self.loop or LatentLoop.for_model(lm, config.seed)
            self.loop.num_latents, self.loop.bottleneck = config.num_latents, config.bottleneck
            self.loop.in_base, self.loop.answer_only = False, bool(config.answer_only or config.curriculum_steps)
            self.loop.set_parts(bool(config.step_weight), config.num_latents * config.pause_tokens, config.seed)
            attach(self.model, self.loop.requires_grad_())
            size = sum(weight.numel() for weight in self.loop.parameters())
            logger.info(f"{config.num_latents} latents, through a loop of {size:,} trainable parameters.")
        elif self.loop:
            logger.warning(
                "With `num_latents` 0 the starting model's loop is dropped, and the result is a plain model."
            )
            self.loop = None
        if not self.loop:
            self.method = "sft"  # for the card and the run record
        answer_fused_calls(self.model, SFT_HEAD, config.fast_path, traced=bool(config.written_weight))
        self.data_collator = LatentCollator(self.processing_class.pad_token_id)

    def _target_encoder(self) -> tuple[Model, PreTrainedTokenizerBase]:
        if not (path := self.args.target_encoder):
            return self.model, self.processing_class
        with torch.random.fork_rng(devices=[]):
            encoder, tokenizer = load_model(path, trust_remote_code=self.args.trust_remote_code)
        theirs, ours = encoder.config.hidden_size, self.model.config.hidden_size
        if reason := unsupported_reason(encoder) or theirs != ours and f"its width is {theirs}, and not {ours}":
            raise MorphError(f"{path} cannot be the `target_encoder`: {reason}.")
        accept_layouts(causal_lm(encoder))
        return encoder, tokenizer

    def _configure(self, init_kwargs: Kwargs) -> None:
        super()._configure(init_kwargs)
        if not isinstance(init_kwargs["args"], LatentConfig):
            raise MorphError(f"`LatentTrainer` needs a `LatentConfig`, not a {type(init_kwargs['args']).__name__}.")
        check_shardable(init_kwargs["args"], "Latent training")
        model, adapter = init_kwargs["model"], adapter_of(init_kwargs)
        unsupported = ("data_collator", "formatting_func", "compute_loss_func")
        refuse(
            {
                **{f"a `{name}`": init_kwargs.get(name) for name in unsupported},
                "a model that takes images": not is_text_only(init_kwargs),
                "components": getattr(adapter, "components", ()),
                "learned prompts": adapter and adapter.is_prompt_learning,
            }
        )
        check_architecture(model_config(init_kwargs))
        # The loop stays detached until TRL is done, or a new adapter would wrap its layers and freeze them.
        if isinstance(model, str):
            self.loop = saved_loop(model, loading_options(init_kwargs["args"])["revision"])
        else:
            self._given_model, self.loop = model, detach(model)

    def _fused_head(self) -> None:
        """The loop makes its own forward passes, so the fast path is not installed."""

    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase,
        args: LatentConfig,
        packing: bool,
        formatting_func: Callable[[JsonDict], str] | None,
        dataset_name: str,
    ) -> Rows:
        if dataset_name != "train" and set(getattr(dataset, "column_names", None) or ()) == set(_COLUMNS):
            return dataset
        with PartialState().local_main_process_first():
            rows = LatentRows(dataset, processing_class, args, self.run.data_settings.get("skip_broken", False))
        prefix = "" if dataset_name == "train" else f"[{dataset_name}] "
        if not self.run.reported:
            logger.info(prefix + rows.summary.short())
        logger.info(f"{prefix}Latent data: {rows.notes}.")
        if dataset_name == "train":
            self.rows = rows
        return rows.dataset().shuffle(seed=args.seed) if args.shuffle_dataset else rows.dataset()

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = list(_COLUMNS)

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Tensor]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Tensor]], Tensor | None]:
        """Collate one optimizer step's batches at its curriculum stage, which the prefetching loader cannot know."""
        if self.loop and self.args.curriculum_steps:
            stage = self.loop.num_latents = self.args.stage_at(self.state.global_step, self.state.max_steps)
            epoch_iterator = (
                self.data_collator([self.rows.example(row, stage) for row in batch["row"].tolist()])
                for batch in epoch_iterator
            )
        batches, tokens = super().get_batch_samples(epoch_iterator, num_batches, device)
        rows = torch.tensor(sum(len(batch["row"]) for batch in batches), device=device)
        self._rows_in_step = int(self.accelerator.reduce(rows, "sum"))
        return batches, tokens

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Loss:
        """TRL's loss, and in training the other terms too. An evaluation's loss stays comparable with SFT's."""
        outputs: list[ModelOutput] = []
        batch = {name: value for name, value in inputs.items() if name != "row"}
        states: list[Tensor] = []  # from which the loop makes each latent
        with (
            model.register_forward_hook(lambda _, __, output: outputs.append(output)),
            self.loop.register_forward_pre_hook(lambda _, args: states.append(args[0])) if self.loop else nullcontext(),
        ):
            loss = cast(Tensor, super().compute_loss(model, dict(batch), False, num_items_in_batch))
        if self.model.training:
            loss = loss + self._other_terms(outputs[0], states, inputs["row"].tolist(), num_items_in_batch is not None)
        if not return_outputs:
            return loss
        with torch.no_grad():  # TRL would leave out the labels, which say where the prompt ends
            return loss, model(**batch)

    def _other_terms(
        self, output: ModelOutput, states: list[Tensor], rows: list[int], accumulating: bool
    ) -> Tensor | float:
        """The batch's share of the weighted terms. Logs each loss, and the similarities that show a collapse."""
        args, latents, lm = self.args, output.latents, causal_lm(self.model)
        count, terms = latents.shape[1], {}  # each term has a value for each row
        metrics = {"lm_loss": -output.log_probs[output.label_mask], **similarities(latents)}
        if self.targets and count:
            terms["infonce"], metrics["retrieval_accuracy"] = self.targets.loss(latents, rows, self.state.global_step)
        with self.accelerator.autocast():
            if self.loop and self.loop.decoder and count:
                labels = latent_labels(self.rows.steps, rows, count).to(lm.device)
                losses, right = self.loop.decoder.loss(lm, latents, labels)
                terms["step"], metrics["step_accuracy"] = losses.mean(1), right.flatten()
            if args.result_weight and count:
                labels = latent_labels(self.rows.results, rows, count).to(lm.device)
                terms["result"] = result_loss(lm, torch.cat(states, 1), labels)
            if args.written_weight and count:
                prompt = output.passes[0]
                written, terms["written"] = read_written(
                    prompt, [self.rows.written[row] for row in rows], not args.result_weight
                )
            if args.self_distillation_weight and count:
                tails = torch.tensor([self.rows.tail(row, count) for row in rows], device=lm.device)
                student = states_before_value(output.passes[-2], output.passes[-1], tails)
                teacher = states_before_value(prompt, written, tails)
                terms["self_distillation"] = distance(student, teacher) * (tails > 0)
        metrics |= {f"{name}_loss": values for name, values in terms.items()}
        self._log_means(metrics | {"num_latents": torch.tensor([count], device=latents.device)})
        # A mean over the rows of the whole step. DDP averages the processes' gradients.
        per_step = accumulating and self._rows_in_step
        share = self._rows_in_step / self.accelerator.num_processes if per_step else len(rows)
        return sum(getattr(args, f"{name}_weight") * values.sum() for name, values in terms.items()) / share

    def _log_means(self, metrics: dict[str, Tensor]) -> None:
        sums = torch.stack([values.detach().float().sum() for values in metrics.values()])
        counts = sums.new_tensor([len(values) for values in metrics.values()])
        totals = self.accelerator.reduce(torch.stack([sums, counts], dim=1), "sum").tolist()
        for name, (total, count) in zip(metrics, totals, strict=True):
            if count:
                self._metrics["train"][name].append(total / count)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        result = super().train(*args, **kwargs)
        if self.loop and self.loop.num_latents < self.args.num_latents:
            logger.warning(
                f"The model is from before the end of the curriculum: it runs {self.loop.num_latents} of "
                f"{self.args.num_latents} latents, and writes the other steps. Lower `curriculum_steps`, or train on."
            )
        return result

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._restore_loop(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._restore_loop(self.state.best_model_checkpoint)
        super()._load_best_model()

    def _restore_loop(self, folder: str) -> None:
        if self.loop:
            saved = LatentLoop.load(Path(folder, LATENT_FILE))
            self.loop.load_state_dict(saved.state_dict())
            if self.args.curriculum_steps:
                self.loop.num_latents = saved.num_latents
