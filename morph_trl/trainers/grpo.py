"""Group relative policy optimization (Shao et al., 2024). Besides `MorphTrainer`'s additions, it differs from TRL in:

1. Prompts are checked by `data.prepare`, and rendered as in SFT and evaluation.
2. Completions come from our sampler, which computes each prompt once, and keep their reasoning tags.
3. Rewards also get `finished`, and are monitored.
4. A group stays in one micro-batch (`fastpath.groups`), and groups with zero advantages get no backward pass.
5. It can check for a reward signal first (`signal_check`), replace flat groups (`dynamic_sampling`), and scale
   rewards by their group's mean (`advantages`).
"""

from collections import defaultdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import ProcessorMixin
from transformers.trainer_utils import TrainOutput
from transformers.utils import get_json_schema
from trl import GRPOTrainer

from morph_trl.checkpointing.resume_state import GRPOResumeState
from morph_trl.data.defaults import set_default_kwargs
from morph_trl.data.templates import stop_token_ids
from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.fastpath.groups import ROW, Batch, Regrouping, idle_rows
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.sampler import Sampler, unmatched_options
from morph_trl.fastpath.sampling import Sampling, contiguous_head_input, finite_logits, without_cudnn_attention
from morph_trl.rewards.monitor import RewardMonitor, flat_groups
from morph_trl.rewards.signal import CHECKED_PROMPTS, Signal
from morph_trl.trainers.advantages import replace_advantages
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import check_prompt_count
from morph_trl.trainers.dynamic_sampling import SampledBatch, check_dynamic_sampling, sample_batch
from morph_trl.trainers.grpo_config import MorphGRPOConfig
from morph_trl.trainers.grpo_text import Text, encode_prompts, with_reasoning_tags
from morph_trl.trainers.prompt_history import PromptHistory
from morph_trl.trainers.signal_check import measure_signal
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_sharded
from morph_trl.utils.types import JsonDict, Kwargs

T = TypeVar("T")
_PROMPT_COLUMNS = ("tools", "chat_template_kwargs", "skill_token")  # besides `prompt`, these decide its tokens


class MorphGRPOTrainer(MorphTrainer, GRPOTrainer):
    """`GRPOTrainer`, with the same arguments.

    Rewards also get `finished`: whether each completion ended with a stop token. It logs `rewards/none_count` and
    `rewards/unjudged_rows`, and warns when most groups have equal rewards.
    """

    method = "grpo"
    config_class = MorphGRPOConfig
    length_option = "max_completion_length"
    resume_state_class = GRPOResumeState
    chat_template: str | None
    signal: Signal | None = None
    prompt_history: PromptHistory | None = None  # while training with `dynamic_sampling`
    _metrics: dict[str, dict[str, list]]
    _pending_extra_logs: dict[str, list]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._is_vlm:
            self._stop_at_end_of_turn()
        self._reward_monitor = RewardMonitor()
        self._regrouping: Regrouping | None = None
        self._loss_batch: Batch = {}  # the micro-batch whose loss is being computed
        self._replaying = False  # whether TRL is recomputing its metrics from stored scores
        self._inputs: list[JsonDict] = []  # this rank's rows of the generation batch that is being made
        self._rows: list[JsonDict] = []  # the `_PROMPT_COLUMNS` of the prompts that are being completed
        self._sampled: SampledBatch | None = None  # that batch, once dynamic sampling has filled it
        self._samples_dynamically = getattr(self.args, "dynamic_sampling", False)
        if self._samples_dynamically:
            check_dynamic_sampling(self)
        self._scales_by_mean = self.args.scale_rewards == "mean"
        if self._scales_by_mean:
            self.scale_rewards = "none"  # TRL refuses the name; its advantages are replaced
        self.has_engine = self.use_vllm or self.use_transformers_continuous_batching
        frozen, rows = hasattr(self.model, "peft_config"), self.args.generation_batch_size // self.args.world_size
        self._sampler = Sampler(self.model, usual_rows=rows if frozen else None)
        self._uses_sampler = self.fast_path is not None and not self.has_engine and not unsupported_reason(self.model)
        if self._uses_sampler and (options := unmatched_options(self.model.generation_config, self.generation_kwargs)):
            self._uses_sampler = False
            logger.info(f"Generating with Transformers' `generate`, because of {', '.join(options)}.")

    def _configure(self, init_kwargs: Kwargs) -> None:
        args, tokenizer = init_kwargs["args"], init_kwargs.get("processing_class")
        if tokenizer is None or isinstance(tokenizer, ProcessorMixin) or init_kwargs.get("environment_factory"):
            return
        set_default_kwargs(tokenizer, args.chat_template_kwargs or {})
        for key in ("train", "eval"):
            if isinstance(data := init_kwargs.get(f"{key}_dataset"), dict):
                init_kwargs[f"{key}_dataset"] = {
                    name: self._prepare_rows(d, tokenizer, args, name) for name, d in data.items()
                }
            elif data is not None:
                init_kwargs[f"{key}_dataset"] = self._prepare_rows(data, tokenizer, args, key)
        if hasattr(init_kwargs.get("train_dataset"), "__len__"):
            check_prompt_count(len(init_kwargs["train_dataset"]), args)

    def _stop_at_end_of_turn(self) -> None:
        """TRL takes a template's last token for the end of a turn. In Phi-3.5's that is EOS, after `<|end|>`."""
        stops = stop_token_ids(self.processing_class)
        self.eos_token_ids += [token for token in stops if token not in self.eos_token_ids]  # in place: vLLM shares it
        if not self.use_vllm and "eos_token_id" not in (self.args.generation_kwargs or {}):
            self.generation_config.eos_token_id = self.eos_token_ids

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
        self._sampler.packed.clear()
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
        self._rows = [{name: row.get(name) for name in _PROMPT_COLUMNS} for row in rows]
        # TRL decodes the prompt ids while it generates, and afterwards only scores them. So features wrap them last.
        prompt_ids, completion_ids, tool_mask, completions, *rest = super()._generate(prompts)
        if not (self._is_vlm or self.tools or self.rollout_func):
            decode = partial(with_reasoning_tags, self.processing_class)
            completions = list(map(decode, prompts, prompt_ids, completion_ids, completions))
        prompt_ids, self._rows = self._wrap_prompts(prompt_ids), []
        return prompt_ids, completion_ids, tool_mask, completions, *rest

    def _tokenize_prompts(self, prompts: list[Text]) -> tuple:
        if self._is_vlm or self.environment_factories or isinstance(prompts[0], str):
            return super()._tokenize_prompts(prompts)
        options = {"chat_template": self.chat_template, **self.chat_template_kwargs}
        schemas = [get_json_schema(function) for function in self.tools]
        return encode_prompts(self.processing_class, prompts, self._rows, schemas, options), None, {}

    def _wrap_prompts(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        for feature in self.features:
            prompt_ids = feature.wrap_prompts(self._rows, prompt_ids)
        return prompt_ids

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple:
        prompt_ids = self._wrap_prompts(prompt_ids)
        if not self._uses_sampler or self.fast_path is None:
            with (
                finite_logits(self.model, self.eos_token_ids),
                contiguous_head_input(self.model),
                without_cudnn_attention(),
            ):
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        config = self.generation_config  # TRL's settings, overridden by `generation_kwargs`
        stops = torch.tensor(config.eos_token_id).flatten().tolist()
        min_p = self.model.generation_config.min_p if config.min_p is None else config.min_p
        temperature = config.temperature if config.do_sample else 0.0
        sampling = Sampling(config.max_new_tokens, stops, temperature, config.top_k, config.top_p, min_p)
        with self.accelerator.autocast():
            self.fast_path.check(torch.tensor(prompt_ids[0]))  # the sampler shares its attention, and runs first
            completions = self._sampler.generate(prompt_ids, sampling, batch_size=len(prompt_ids))
        if not hasattr(self.model, "peft_config"):  # the next step changes the weights that were packed
            self._sampler.packed.clear()
        return completions, None, None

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
