"""Group relative policy optimization (Shao et al., 2024). Besides `MorphTrainer`'s additions, it differs from TRL in:

1. Prompts are checked by `data.prepare`, and rendered as in SFT and evaluation.
2. Completions come from our sampler, which computes each prompt once, and keep their reasoning tags.
3. Rewards also get `finished`, and are monitored.
4. A group stays in one micro-batch (`fastpath.groups`), and groups with zero advantages get no backward pass.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import ProcessorMixin
from transformers.trainer_utils import TrainOutput
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

from morph_trl.checkpointing.resume_state import GRPOResumeState
from morph_trl.data.defaults import set_default_kwargs
from morph_trl.data.reasoning import THINK, decode_completion
from morph_trl.data.templates import encode_prompt, stop_token_ids
from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.fastpath.groups import ROW, Batch, Regrouping, idle_rows
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.sampler import Sampler, unmatched_options
from morph_trl.fastpath.sampling import Sampling, contiguous_head_input, finite_logits
from morph_trl.rewards.completions import open_reasoning_tag
from morph_trl.rewards.monitor import RewardMonitor
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import MorphArguments, check_prompt_count
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Kwargs

Text: TypeAlias = str | list[JsonDict]  # a prompt or a completion: plain, or as messages


@dataclass
class MorphGRPOConfig(MorphArguments, GRPOConfig):
    """`GRPOConfig`, with the additions of `MorphSFTConfig`."""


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
    _metrics: dict[str, dict[str, list]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._is_vlm:
            self._stop_at_end_of_turn()
        self._reward_monitor = RewardMonitor()
        self._regrouping: Regrouping | None = None
        self._loss_batch: Batch = {}  # the micro-batch whose loss is being computed
        self._replaying = False  # whether TRL is recomputing its metrics from stored scores
        self._rows: list[JsonDict] = []  # the rows whose prompts are being completed
        has_engine = self.use_vllm or self.use_transformers_continuous_batching
        self._sampler = Sampler(self.model)
        self._uses_sampler = self.fast_path is not None and not has_engine and not unsupported_reason(self.model)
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

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._regrouping = None  # a resume replaces the generation that it was made from
        result = super().train(*args, **kwargs)
        self._reward_monitor.close()
        self._sampler.packed.clear()
        return result

    def _generate(self, prompts: list[Text]) -> tuple:
        # TRL decodes the prompt ids while it generates, and afterwards only scores them. So features wrap them last.
        prompt_ids, completion_ids, tool_mask, completions, *rest = super()._generate(prompts)
        if not (self._is_vlm or self.tools or self.rollout_func):
            completions = list(map(self._with_reasoning_tags, prompts, prompt_ids, completion_ids, completions))
        return self._wrap_prompts(prompt_ids), completion_ids, tool_mask, completions, *rest

    def _with_reasoning_tags(self, prompt: Text, prompt_ids: list[int], ids: list[int], completion: Text) -> Text:
        """Decode `completion` again, so that a reward can tell its reasoning from its answer.

        TRL's decoding skips the special tokens that mark reasoning. And where the prompt opened the block, reasoning
        that was cut off has no tag at all.
        """
        tokenizer, messages = self.processing_class, [] if isinstance(prompt, str) else prompt
        if messages and (tokenizer.response_template or getattr(tokenizer, "response_schema", None)):
            return completion  # TRL has parsed it
        text = decode_completion(tokenizer, ids)
        prefill = str(messages[-1]["content"]) if messages and messages[-1]["role"] == "assistant" else ""
        opened = THINK.open in prefill.rpartition(THINK.close)[2] or open_reasoning_tag(
            tokenizer.decode(prompt_ids[-12:])
        )
        if opened and THINK.close not in text:
            text = THINK.open + text
        return [{"role": "assistant", "content": text}] if messages else text

    def _tokenize_prompts(self, prompts: list[Text]) -> tuple:
        # TRL would ignore a row's `tools` and `chat_template_kwargs`, and close a prefill. Render as SFT and `eval` do.
        if self._is_vlm or self.environment_factories or isinstance(prompts[0], str):
            return super()._tokenize_prompts(prompts)
        tokenizer, options = self.processing_class, {"chat_template": self.chat_template, **self.chat_template_kwargs}
        schemas = [get_json_schema(function) for function in self.tools]
        prompt_ids, previous, ids = [], None, []
        for prompt, row in zip(prompts, self._rows or [{}] * len(prompts), strict=True):
            if (prompt, row) != previous:  # a group repeats its prompt
                tools = row.get("tools") or schemas
                ids = encode_prompt(tokenizer, prompt, tools, row.get("chat_template_kwargs"), **options)
            prompt_ids.append(list(ids))
            previous = (prompt, row)
        return prompt_ids, None, {}

    def _wrap_prompts(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        for feature in self.features:
            prompt_ids = feature.wrap_prompts(self._rows, prompt_ids)
        return prompt_ids

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple:
        prompt_ids = self._wrap_prompts(prompt_ids)
        if not self._uses_sampler or self.fast_path is None:
            with finite_logits(self.model, self.eos_token_ids), contiguous_head_input(self.model):
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        config = self.generation_config  # TRL's settings, overridden by `generation_kwargs`
        stops = torch.tensor(config.eos_token_id).flatten().tolist()
        min_p = self.model.generation_config.min_p if config.min_p is None else config.min_p
        sampling = Sampling(config.max_new_tokens, stops, config.temperature, config.top_k, config.top_p, min_p)
        with self.accelerator.autocast():
            self.fast_path.check(torch.tensor(prompt_ids[0]))  # the sampler shares its attention, and runs first
            completions = self._sampler.generate(prompt_ids, sampling, batch_size=len(prompt_ids))
        if not hasattr(self.model, "peft_config"):  # the next step changes the weights that were packed
            self._sampler.packed.clear()
        return completions, None, None

    def _calculate_rewards(
        self, inputs: list[JsonDict], prompts: list[Text], completions: list[Text], completion_ids_list: list[list[int]]
    ) -> Tensor:
        ends = [bool(ids) and ids[-1] in self.eos_token_ids for ids in completion_ids_list]
        inputs = [row | {"finished": finished} for row, finished in zip(inputs, ends, strict=True)]
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        if self.model.training:
            for name, count in self._reward_monitor.observe(rewards, self.reward_weights, self.num_generations).items():
                self._metrics["train"][name] = [count]
        return rewards

    def _generate_and_score_completions(self, inputs: list[JsonDict]) -> Batch:
        before = self.state.num_input_tokens_seen
        self._rows = [
            {name: row.get(name) for name in ("tools", "chat_template_kwargs", "skill_token")} for row in inputs
        ]
        generation = super()._generate_and_score_completions(inputs)
        self._rows = []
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
