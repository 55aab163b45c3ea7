"""A teacher: checking that its logits mean to the student what they mean to it, and loading it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PreTrainedTokenizerBase, TrainingArguments
from trl.trainer.utils import add_fused_lm_head, hash_module

from morph_trl.data.templates import encode_prompt
from morph_trl.fastpath.backbone import unsupported_scoring_reason
from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.scoring import INFERENCE_BUDGET
from morph_trl.feature import detect
from morph_trl.models.architectures import position_limit
from morph_trl.models.common import causal_lm
from morph_trl.models.distributed import device_map
from morph_trl.models.hardware import model_precision
from morph_trl.models.loading import load_tokenizer, load_weights
from morph_trl.models.new_tokens import expose_head_bias
from morph_trl.models.quantization import four_bit, saved_quantization
from morph_trl.models.reference import model_settings
from morph_trl.models.saved import adapter_base, base_config, base_revision, fingerprint, saved_features
from morph_trl.trainers.cpu_precision import gains_from_bf16
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs, Model

MISSING = "Name the model to learn from, with `teacher_model_name_or_path`."
_USE_TEXT = "Let it write rows with `morph-trl mine` or `predict`, and train on those with `sft`."
_NOT_OPTIONS = {"torch_dtype": "dtype", "load_in_8bit": "load_in_4bit"}
_PLAIN_FEATURES = {"pruning", "tools"}  # with any other, a model's inputs are not just the token ids


@dataclass
class Teacher:
    """A model or its name, which is loaded only when needed.

    Args:
        options: Those of `from_pretrained`, and `load_in_4bit`.
    """

    source: str | Model
    args: TrainingArguments
    options: Kwargs

    @classmethod
    def of(cls, source: str | Model, args: TrainingArguments, options: Kwargs | None) -> Teacher:
        if not isinstance(source, str):
            if options or args.teacher_model_revision:
                raise MorphError("The teacher is loaded already, so its revision and init kwargs would have no effect.")
            return cls(source, args, {})
        if name := next((name for name in _NOT_OPTIONS if name in (options or ())), None):
            raise MorphError(f"`teacher_model_init_kwargs` takes `{_NOT_OPTIONS[name]}`, and not `{name}`.")
        defaults = {"revision": args.teacher_model_revision, "trust_remote_code": args.trust_remote_code}
        return cls(os.path.expanduser(source), args, defaults | (options or {}))

    @property
    def _naming(self) -> Kwargs:
        return {name: self.options[name] for name in ("revision", "trust_remote_code") if name in self.options}

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """None for a model in memory that was not loaded from files."""
        if isinstance(self.source, str):
            return load_tokenizer(self.source, **self._naming)
        with suppress(MorphError):
            return load_tokenizer(self.source.name_or_path) if self.source.name_or_path else None
        return None

    def check(self, student: PreTrainedTokenizerBase) -> str | None:
        """Refuse a teacher with other tokens, which TRL notices only by their number. Returns a warning, if any."""
        source, own = self.source, self.tokenizer
        named = isinstance(source, str)
        features = saved_features(source, self.options["revision"]) if isinstance(source, str) else detect(model=source)
        if other := set(features) - _PLAIN_FEATURES:
            raise MorphError(f"The teacher has the feature {min(other)!r}, which distillation cannot run. {_USE_TEXT}")
        if own is None:
            return None
        known = {index: token for token, index in own.get_vocab().items()}
        for token, index in sorted(student.get_vocab().items(), key=lambda item: item[1]):
            if known.get(index, None if named else token) != token:  # one in memory may have been given more tokens
                theirs = repr(known[index]) if index in known else "unknown"
                raise MorphError(
                    f"The models have different vocabularies: token {index} is {token!r} to the student, and {theirs} "
                    f"to the teacher. {_USE_TEXT}"
                )
        if own.chat_template and student.chat_template:
            turn = [{"role": "user", "content": "..."}]
            theirs, ours = (side.decode(encode_prompt(side, turn)) for side in (own, student))
            if theirs != ours:
                return f"The teacher is asked in the student's chat template, {ours!r}, and not its own, {theirs!r}."
        return None

    @property
    def dtype(self) -> torch.dtype:
        """As asked, or else 16 bits where a student of its size would compute in them."""
        args = self.args
        if not isinstance(self.source, str):
            return self.source.dtype
        config = base_config(self.source, **self._naming)
        if dtype := self.options.get("dtype"):
            dtype = config.dtype or torch.float32 if dtype == "auto" else dtype
            if not isinstance(dtype := getattr(torch, str(dtype).removeprefix("torch."), None), torch.dtype):
                raise MorphError("The teacher's `dtype` must be auto, bfloat16, float16 or float32.")
            return dtype
        if getattr(args, "teacher_in_fp32", not (args.bf16 or args.fp16)):
            return torch.float32
        return (
            torch.bfloat16
            if args.device.type == "cpu" and gains_from_bf16(config)
            else model_precision(args.device, config)
        )

    def fingerprint(self) -> str:
        """Changes with anything that changes its logits."""
        if not isinstance(self.source, str):
            if features := detect(model=self.source):  # whose state is outside the weights
                raise MorphError(f"To cache the logits of a teacher with {features[0]}, save it and give its folder.")
            return hash_module(self.source) + model_settings(self.source)
        base = adapter_base(self.source, revision := self.options["revision"])
        files = [fingerprint(self.source, revision), base and fingerprint(base, base_revision(self.source))]
        return repr((files, sorted(self.options.items()), self.dtype))

    def load(self) -> Model:
        model = self._load_weights(self.source) if isinstance(self.source, str) else self.source
        expose_head_bias(model)
        return model

    def _load_weights(self, path: str) -> Model:
        options: Kwargs = {"device_map": device_map(self.args)} | self.options | {"dtype": self.dtype}
        if (quantizes := options.pop("load_in_4bit", None)) is not False:
            saved = saved_quantization(path, self.dtype)
            options.setdefault("quantization_config", saved or (four_bit(self.dtype) if quantizes else None))
        with torch.random.fork_rng(devices=[]):  # PEFT initializes an adapter before it reads its weights
            return load_weights(path, self.tokenizer, **options).eval()


def check_length(model: Model, tokens: int, option: str) -> None:
    if (limit := position_limit(model.config)) and tokens > limit:
        raise MorphError(
            f"A row has {tokens:,} tokens, and {model.name_or_path} {limit:,} positions. Lower `{option}`."
        )


def teacher_fast_path(model: Model) -> FastPath | None:
    if reason := unsupported_scoring_reason(model):
        logger.warning(f"The teacher takes the plain path: {reason}.")
        return None
    add_fused_lm_head(causal_lm(model))  # what the fast path is checked against
    return FastPath(model, Head(), INFERENCE_BUDGET)
