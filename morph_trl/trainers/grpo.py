"""Group relative policy optimization (Shao et al., 2024). Besides `MorphTrainer`'s additions, it differs from TRL in:

1. Prompts are checked by `data.prepare`, and rendered as in SFT and evaluation.
2. Completions come from our sampler (see `GeneratingTrainer`), and keep their reasoning tags.
3. Rewards also get `finished`, and are monitored.
4. A group stays in one micro-batch (`fastpath.groups`), and groups with zero advantages get no backward pass.
5. It can check for a reward signal first (`signal_check`), replace flat groups (`dynamic_sampling`), and scale
   rewards by their group's mean (`advantages`).
"""

from collections import defaultdict
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput
from trl import GRPOTrainer

from morph_trl.checkpointing.resume_state import GRPOResumeState
from morph_trl.fastpath.groups import ROW, Batch, Regrouping, idle_rows
from morph_trl.fastpath.head import Head
from morph_trl.rewards.monitor import RewardMonitor, flat_groups
from morph_trl.rewards.signal import CHECKED_PROMPTS, Signal
from morph_trl.trainers.advantages import replace_advantages
from morph_trl.trainers.dynamic_sampling import SampledBatch, check_dynamic_sampling, sample_batch
from morph_trl.trainers.generating import GeneratingTrainer
from morph_trl.trainers.grpo_config import MorphGRPOConfig
from morph_trl.trainers.grpo_text import Text, with_reasoning_tags
from morph_trl.trainers.prompt_history import PromptHistory
from morph_trl.trainers.signal_check import measure_signal
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_sharded
from morph_trl.utils.types import JsonDict

T = TypeVar("T")


class MorphGRPOTrainer(GeneratingTrainer, GRPOTrainer):
    """`GRPOTrainer`, with the same arguments.

    Rewards also get `finished`: whether each completion ended with a stop token. It logs `rewards/none_count` and
    `rewards/unjudged_rows`, and warns when most groups have equal rewards.
    """

    method = "grpo"
    config_class = MorphGRPOConfig
    resume_state_class = GRPOResumeState
    signal: Signal | None = None
    prompt_history: PromptHistory | None = None  # while training with `dynamic_sampling`
    _metrics: dict[str, dict[str, list]]
    _pending_extra_logs: dict[str, list]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reward_monitor = RewardMonitor()
        self._regrouping: Regrouping | None = None
        self._loss_batch: Batch = {}  # the micro-batch whose loss is being computed
        self._replaying = False  # whether TRL is recomputing its metrics from stored scores
        self._inputs: list[JsonDict] = []  # this rank's rows of the generation batch that is being made
        self._sampled: SampledBatch | None = None  # that batch, once dynamic sampling has filled it
        self._samples_dynamically = getattr(self.args, "dynamic_sampling", False)
        if self._samples_dynamically:
            check_dynamic_sampling(self)
        self._scales_by_mean = self.args.scale_rewards == "mean"
        if self._scales_by_mean:
            self.scale_rewards = "none"  # TRL refuses the name; its advantages are replaced

    def _fused_head(self) -> Head:
        args = self.args
        return Head(("log_probs", "entropy"), self.temperature, args.cast_lm_head_to_fp32, self._entropy_bonus_enabled)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        self._regrouping = None  # a resume replaces the generation that it was made from
        self.prompt_history = PromptHistory.empty(len(self.train_dataset)) if self._samples_dynamically else None
        if getattr(self.args, "check_prompts", 0) and not resume_from_checkpoint:
            self.check_signal()
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        self._reward_monitor.close()
        return result

    def check_signal(self) -> Signal | None:
        """Sample `check_prompts` prompts, or else 16, and log whether there is anything to learn from. Trains nothing.

        Returns:
            What was measured, or None under FSDP and DeepSpeed, whose model cannot generate before training starts.
        """
        if is_sharded(self):
            logger.info("The check of the reward signal is skipped: the model is sharded.")
            return None
        self.signal = measure_signal(self, getattr(self.args, "check_prompts", 0) or CHECKED_PROMPTS)
        self.warnings += self.signal.log(self.length_option)
        return self.signal

    def own_share(self, rows: list[T]) -> list[T]:
        """This rank's part of a generation batch."""
        size = len(rows) // self.args.world_size
        return rows[self.args.process_index * size :][:size]

    def _generate(self, prompts: list[Text]) -> tuple:
        if self.prompt_history is None or not self.model.training:
            return self.complete(self._inputs, prompts)
        self._sampled, self.prompt_history = sample_batch(self, self.prompt_history)
        # In place: TRL goes on to use both lists.
        self._inputs[:] = [rollout.row for rollout in self._sampled.rollouts]
        prompts[:] = [row["prompt"] for row in self._inputs]
        return self._sampled.generated()

    def complete(self, rows: list[JsonDict], prompts: list[Text]) -> tuple:
        """TRL's `_generate`, for the `prompts` of dataset `rows`."""
        with self._completing(rows):
            # TRL decodes the prompt ids while it generates, and then only scores them. So features wrap them last.
            prompt_ids, completion_ids, tool_mask, completions, *rest = super()._generate(prompts)
            if not (self._is_vlm or self.tools or self.rollout_func):
                decode = partial(with_reasoning_tags, self.processing_class)
                completions = list(map(decode, prompts, prompt_ids, completion_ids, completions))
            return self._wrap_prompts(prompt_ids), completion_ids, tool_mask, completions, *rest

    def _wrap_prompts(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        for feature in self.features:
            prompt_ids = feature.wrap_prompts(self._rows, prompt_ids)
        return prompt_ids

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple:
        generated = super()._generate_single_turn(self._wrap_prompts(prompt_ids), *args, **kwargs)
        return generated if isinstance(generated, tuple) else (generated, None, None)

    def _calculate_rewards(
        self, inputs: list[JsonDict], prompts: list[Text], completions: list[Text], completion_ids_list: list[list[int]]
    ) -> Tensor:
        rewards = (
            self._sampled.rewards if self._sampled else self.score(inputs, prompts, completions, completion_ids_list)
        )
        if self.model.training:
            counts = self._reward_monitor.count(self._sampled.sampled if self._sampled else rewards)
            self._metrics["train"].update({name: [count] for name, count in counts.items()})
            self._reward_monitor.observe(rewards, self.reward_weights, self.num_generations)
        return rewards

    def score(self, rows: list[JsonDict], prompts: list[Text], completions: list[Text], ids: list[list[int]]) -> Tensor:
        """TRL's `_calculate_rewards`: [rows of all ranks, functions], which `last_rewards` also keeps."""
        ends = [bool(own) and own[-1] in self.eos_token_ids for own in ids]
        rows = [row | {"finished": finished} for row, finished in zip(rows, ends, strict=True)]
        self.last_rewards = super()._calculate_rewards(rows, prompts, completions, ids)
        return self.last_rewards

    def _generate_and_score_completions(self, inputs: list[JsonDict]) -> Batch:
        before, self._inputs = self.state.num_input_tokens_seen, list(inputs)
        generation = super()._generate_and_score_completions(self._inputs)
        kept, sampled = (self._sampled.rewards, self._sampled.sampled) if self._sampled else (self.last_rewards,) * 2
        if self._sampled:
            self._sampled.log(self)
        if self.model.training and (self._sampled or self.scale_rewards != "batch"):
            # TRL tests the standard deviation, which rounding keeps above zero for equal rewards such as 0.7.
            flat = flat_groups(sampled, self.reward_weights, self.num_generations)
            self._metrics["train"]["frac_reward_zero_std"][-1] = flat.float().mean().item()
        if self._scales_by_mean:
            generation["advantages"] = replace_advantages(self, kept)
        self._inputs, self._sampled = [], None
        self._total_train_tokens += self.state.num_input_tokens_seen - before
        if self.model.training:
            # TRL scores the old policy exactly when a generation outlives one optimizer step.
            one_step = "old_per_token_logps" not in generation and self.args.steps_per_generation > 1
            additive = self.loss_type != "bnpo" and self.top_entropy_quantile == 1 and not self._has_batch_terms()
            regroups = self.fast_path is not None and one_step and additive
            self._regrouping = Regrouping(generation, self.args.steps_per_generation) if regroups else None
        return generation

    def _has_batch_terms(self) -> bool:
        """Whether the loss has terms that are not a sum over rows weighted by their advantages."""
        return self.aux_loss_enabled or self._entropy_bonus_enabled

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        index = next((i for i, batch in enumerate(self._buffered_inputs or ()) if batch is inputs), None)
        if self._regrouping is None or index is None or ROW not in inputs:
            return self._loss_skipping_idle_rows(model, inputs)
        metrics, self._metrics = self._metrics, {"train": defaultdict(list)}
        try:
            self._loss_batch = self._regrouping.batches[index]
            loss = self._loss_skipping_idle_rows(model, self._loss_batch)
        finally:
            self._metrics, self._loss_batch = metrics, {}
        if index == len(self._buffered_inputs) - 1:  # every row has its scores: let TRL log its own micro-batches
            for batch in self._buffered_inputs:
                self._replaying, self._loss_batch = True, batch
                super()._compute_loss(model, batch)
            self._replaying, self._loss_batch = False, {}
        return loss

    def _loss_skipping_idle_rows(self, model: nn.Module, inputs: Batch) -> Tensor:
        if self.fast_path is None or self.beta or self._has_batch_terms():
            return super()._compute_loss(model, inputs)
        self.fast_path.idle_rows = idle_rows(inputs)
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.fast_path.idle_rows = frozenset()

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple:
        if self._regrouping is not None and self._replaying:
            return *self._regrouping.recall(self._loss_batch), None
        log_probs, entropies, aux_loss = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        if self._regrouping is not None and self._loss_batch:
            self._regrouping.keep(self._loss_batch, log_probs, entropies)
        return log_probs, entropies, aux_loss
