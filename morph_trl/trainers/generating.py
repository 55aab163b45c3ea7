"""`GeneratingTrainer`: what GRPO and distillation share. Prompts are checked, and completed by our sampler."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ProcessorMixin
from transformers.trainer_utils import TrainOutput
from transformers.utils import get_json_schema

from morph_trl.data.defaults import set_default_kwargs
from morph_trl.data.templates import stop_token_ids
from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.fastpath.sampler import Sampler, unmatched_options
from morph_trl.fastpath.sampling import Sampling, contiguous_head_input, finite_logits, without_cudnn_attention
from morph_trl.models.setup import map_datasets
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import check_prompt_count, prompts_per_generation
from morph_trl.trainers.grpo_text import Text, encode_prompts
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Kwargs

_PROMPT_COLUMNS = ("tools", "chat_template_kwargs", "skill_token")  # besides `prompt`, these decide its tokens


class GeneratingTrainer(MorphTrainer):
    """The base of a trainer whose TRL parent completes prompts in `_generate_single_turn`."""

    length_option = "max_completion_length"
    chat_template: str | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._is_vlm:
            self._stop_at_end_of_turn()
        self._rows: list[JsonDict] = []  # the `_PROMPT_COLUMNS` of the prompts that are being completed
        self.has_engine = self.use_vllm or getattr(self, "use_transformers_continuous_batching", False)
        prompts = prompts_per_generation(self.args)
        if isinstance(self.train_dataset, Sized) and (left := len(self.train_dataset) % prompts):
            logger.info(f"Each epoch leaves out {left:,} of {len(self.train_dataset):,} rows, which fill no batch.")
        rows = prompts * getattr(self.args, "num_generations", 1) // self.args.world_size
        self._sampler = Sampler(self.model, usual_rows=rows if hasattr(self.model, "peft_config") else None)
        self._uses_sampler = self.fast_path is not None and not self.has_engine and not unsupported_reason(self.model)
        if self._uses_sampler and (options := unmatched_options(self.model.generation_config, self.generation_kwargs)):
            self._uses_sampler = False
            logger.info(f"Generating with Transformers' `generate`, because of {', '.join(options)}.")

    def _configure(self, init_kwargs: Kwargs) -> None:
        args, tokenizer = init_kwargs["args"], init_kwargs.get("processing_class")
        if tokenizer is None or isinstance(tokenizer, ProcessorMixin) or init_kwargs.get("environment_factory"):
            return
        set_default_kwargs(tokenizer, args.chat_template_kwargs or {})
        map_datasets(init_kwargs, lambda rows, name: self._prepare_rows(rows, tokenizer, args, name))
        if hasattr(init_kwargs.get("train_dataset"), "__len__"):
            check_prompt_count(len(init_kwargs["train_dataset"]), args)

    def _stop_at_end_of_turn(self) -> None:
        """TRL takes a template's last token for the end of a turn. In Phi-3.5's that is EOS, after `<|end|>`."""
        stops = stop_token_ids(self.processing_class)
        self.eos_token_ids += [token for token in stops if token not in self.eos_token_ids]  # in place: vLLM shares it
        if not self.use_vllm and "eos_token_id" not in (self.args.generation_kwargs or {}):
            self.generation_config.eos_token_id = self.eos_token_ids

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        result = super().train(*args, **kwargs)
        self._sampler.packed.clear()
        return result

    @contextmanager
    def _completing(self, rows: list[JsonDict]) -> Iterator[None]:
        """TRL passes on only the prompts of the dataset's `rows`, and their other columns may decide their tokens."""
        self._rows = [{name: row.get(name) for name in _PROMPT_COLUMNS} for row in rows]
        try:
            yield
        finally:
            self._rows = []

    def _tokenize_prompts(self, prompts: list[Text]) -> tuple:
        if self._is_vlm or self.environment_factories or isinstance(prompts[0], str):
            return super()._tokenize_prompts(prompts)
        options = {"chat_template": self.chat_template, **self.chat_template_kwargs}
        schemas = [get_json_schema(function) for function in self.tools]
        return encode_prompts(self.processing_class, prompts, self._rows, schemas, options), None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> list[list[int]] | tuple:
        """The sampler's completions, or else whatever TRL's method returns."""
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
        return completions
