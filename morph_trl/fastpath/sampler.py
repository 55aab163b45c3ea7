"""Batched generation that draws from the same distribution as `generate`.

`decoding.Batch` runs the rows. This module chooses the weights and the backbone that it runs them on.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Protocol, get_args

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel

from morph_trl.fastpath import graphs, packing
from morph_trl.fastpath.allocator import keep_freed_memory
from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.fastpath.batching import RowLimit, TokenRows, in_static_batches, row_bytes
from morph_trl.fastpath.decoding import Batch
from morph_trl.fastpath.direct import Backbone, DirectBackbone, direct_groups, packed_projection
from morph_trl.fastpath.gpu_layers import gpu_backbone
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.kv_cache import Context
from morph_trl.fastpath.packing import Format, Group, PackedWeights, Weights
from morph_trl.fastpath.requests import queue_up
from morph_trl.fastpath.sampling import (
    Sampling,
    contiguous_head_input,
    finite_logits,
    mixed_dtype_autocast,
    non_finite_error,
    without_cudnn_attention,
)
from morph_trl.models.architectures import fused_experts, position_limit
from morph_trl.models.common import causal_lm, head_logits, inference
from morph_trl.models.hardware import cpu_has_bf16, free_memory, oom_advice
from morph_trl.models.hooks import Decoder, ForwardHooks, forward_hooks
from morph_trl.models.layouts import Layout, accept_layouts, run_backbone
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs, Model

# Packing copies every weight, which takes about as long as this many decoding steps save.
_PACK_FROM_STEPS = 12
# Fewer weights than this stay in the processor's cache, and gain nothing from rounding.
_ROUND_FROM_WEIGHTS = 2**23
_GRAPH_FROM_TOKENS = 8  # a capture takes as long as several eager steps
_BF16_FROM_ROWS = 16  # from here the arithmetic takes longer than reading the weights
_OOM_ADVICE = ["generate fewer tokens, or shorten the prompts: one row does not fit", "load the weights in 4 bits"]
# Settings of `generate` that `Sampling` carries, or that do not change the distribution.
_MATCHED = {
    *("max_new_tokens", "eos_token_id", "temperature", "top_k", "top_p", "min_p"),
    *("max_length", "pad_token_id", "bos_token_id", "use_cache", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}
_NEUTRAL: Kwargs = {"repetition_penalty": 1.0, "do_sample": True}
_kept_sampler: ContextVar["Sampler | None"] = ContextVar("kept_sampler", default=None)


class Streamer(Protocol):
    """As for Transformers' `generate`: it gets the prompt, and then each new token."""

    def put(self, tokens: Tensor) -> None: ...

    def end(self) -> None: ...


def generate(
    model: Model,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    batch_size: int = 64,
    progress: str | None = None,
    skills: Sequence[str | None] | None = None,
    *,
    weights: Weights | None = None,
    drafts: bool = True,
) -> list[list[int]]:
    """Generate one completion for each prompt. Repeat a prompt to sample it again.

    A model that the fast path does not support goes through Transformers' `generate`, with the same settings.

    Args:
        model: A causal language model, with or without an adapter.
        prompts: The token ids of each prompt, unpadded.
        sampling: The token limit, the stop tokens and the sampling settings.
        batch_size: The most rows to generate at once. Fewer are used if memory is short.
        progress: The label of a progress bar, or None for no bar.
        skills: One skill or None for each prompt, for a model with a `skill_module`.
        weights: What a CPU multiplies by: "16bit", "8bit" or "exact". By default 16 bits, where that is faster.
        drafts: While few rows are running, look up continuations in their text and verify them in one pass.
            Steps that are replayed as CUDA graphs have none.

    Returns:
        The token ids of each completion, ending in its stop token if it reached one.

    Raises:
        MorphError: If a prompt is empty or too long for the model, the logits are not finite, or one row does not fit
            in memory.
    """
    return sampler_for(model, weights, drafts).generate(prompts, sampling, batch_size, progress, skills)


def sampler_for(model: Model, weights: Weights | None = None, drafts: bool = True) -> "Sampler":
    """The one that `keeping_packed_weights` holds, or else a new one."""
    kept = _kept_sampler.get()
    reuses = kept and kept.model is model and (kept.weights, kept.drafts) == (weights, drafts)
    return kept if kept and reuses else Sampler(model, weights, drafts)


@contextmanager
def keeping_packed_weights(model: Model, usual_rows: int) -> Iterator[None]:
    """Inside, the calls of `generate` on `model` share one `Sampler`."""
    token = _kept_sampler.set(Sampler(model, usual_rows=usual_rows))
    try:
        yield
    finally:
        _kept_sampler.reset(token)


class Sampler:
    """`generate` for a caller that returns to one model, which may be trained in between: it keeps packed weights.

    With `usual_rows`, many calls are expected. It then packs however short a call is, and always for that many rows.
    """

    def __init__(
        self, model: Model, weights: Weights | None = None, drafts: bool = True, usual_rows: int | None = None
    ) -> None:
        if weights not in (None, *get_args(Weights)):
            raise MorphError(f"weights must be one of {', '.join(get_args(Weights))}, not {weights!r}.")
        self.model, self.lm, self.weights, self.drafts = model, causal_lm(model), weights, drafts
        if weights in ("16bit", "8bit") and (reason := self.cannot_round()):
            raise MorphError(f"Cannot decode with {weights} weights: {reason}.")
        self.packed, self.usual_rows = PackedWeights(), usual_rows
        self.graph = graphs.StepGraph() if graphs.wants_graphs(self.lm.device) else None
        self._context: Context | None = None

    def generate(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        batch_size: int = 64,
        progress: str | None = None,
        skills: Sequence[str | None] | None = None,
    ) -> list[list[int]]:
        """See the function `generate`."""
        if not prompts:
            return []
        rows = self.checked(prompts, sampling, skills)
        hooks, reason = forward_hooks(self.lm), unsupported_reason(self.model)
        padded, completions = bool(reason) or hooks.decodes, dict[int, list[int]]()
        bytes_of = partial(row_bytes, self.lm, new_tokens=sampling.max_new_tokens, padded_prefill=padded)
        steps = sampling.max_new_tokens * -(-len(rows) // batch_size)

        def finish(index: int, completion: list[int]) -> None:
            completions[index] = completion
            bar.update()

        def complete(indices: list[int]) -> None:
            batch = [rows[index] for index in indices]
            if reason:
                done = transformers_generate(self.model, batch, sampling)
            else:
                done = _decode(self.lm, hooks.decoder(batch, sampling.max_new_tokens, backbone), sampling)
            for index, completion in zip(indices, done, strict=True):
                finish(index, completion)

        with (
            self.prepared(min(batch_size, len(rows)), steps, hooks.decodes) as backbone,
            tqdm(total=len(rows), desc=progress, disable=progress is None, unit="row") as bar,
        ):
            limit = RowLimit(min(batch_size, len(rows)), bytes_of, self.lm.device)
            if padded:
                in_static_batches(complete, rows, limit)
            while left := {index: row for index, row in enumerate(rows) if index not in completions}:
                most = min(len(left), limit(min(map(len, left.values()))))
                limit.attempt(partial(self._continuously, backbone, left, sampling, limit, finish), most)
        return [completions[index] for index in range(len(rows))]

    def stream(self, prompt: list[int], sampling: Sampling, streamer: Streamer) -> None:
        """Generate one turn of a chat. What it begins with of the last turn is not computed again.

        The model must not change between turns.
        """
        hooks = forward_hooks(self.lm)
        with self.prepared(1, _PACK_FROM_STEPS) as backbone:
            unmatched = unmatched_options(self.lm.generation_config, _NEUTRAL)
            if unmatched or unsupported_reason(self.model) or not hooks.is_stateless:
                transformers_generate(self.model, [prompt], sampling, streamer=streamer)
                return
            inputs = hooks.expand(np.array(self.checked([prompt], sampling, None)[0]))[0]
            requests = queue_up([inputs], 1, share=False)
            batch, self._context = self.batch(hooks, backbone, sampling, self._context), None
            streamer.put(torch.tensor(prompt))
            for _, tokens, _ in batch.run(requests, lambda _: 1):
                for token in tokens:
                    streamer.put(torch.tensor([token]))
            self._context = batch.context
            streamer.end()

    def checked(
        self, prompts: Sequence[list[int]], sampling: Sampling, skills: Sequence[str | None] | None
    ) -> TokenRows:
        """The prompts, with the marks of the model's features."""
        if not all(prompts):
            raise MorphError("A prompt is empty, so there is nothing to continue.")
        if skills is not None and len(skills) != len(prompts):
            raise MorphError(f"There are {len(skills)} skills for {len(prompts)} prompts. Give one for each.")
        hooks = forward_hooks(self.lm)
        rows = [hooks.mark_prompt(*pair) for pair in zip(prompts, skills or [None] * len(prompts), strict=True)]
        if limit := position_limit(self.lm.config):
            needed = len(hooks.expand(np.array(max(rows, key=len)))[0]) + sampling.max_new_tokens - 1
            if needed > limit:
                raise MorphError(
                    f"The longest prompt and its completion need {needed} positions, and the model has {limit}."
                )
        return rows

    def _continuously(
        self,
        backbone: Backbone,
        prompts: dict[int, list[int]],
        sampling: Sampling,
        limit: RowLimit,
        finish: Callable[[int, list[int]], None],
    ) -> None:
        hooks, indices = forward_hooks(self.lm), list(prompts)
        batch = self.batch(hooks, backbone, sampling, None)
        inputs = [hooks.expand(np.array(prompt))[0] for prompt in prompts.values()]
        for row, _, finished in batch.run(queue_up(inputs, limit.limit, hooks.is_stateless and not batch.graph), limit):
            if finished:
                finish(indices[row.index], row.completion)

    def batch(
        self,
        hooks: ForwardHooks,
        backbone: Backbone,
        sampling: Sampling,
        context: Context | None,
        kind: type[Batch] = Batch,
    ) -> Batch:
        # Routing to experts has shapes that depend on the data.
        static = hooks.is_plain and not fused_experts(self.lm) and sampling.max_new_tokens >= _GRAPH_FROM_TOKENS
        usable = static and self.graph and not self.graph.failure
        graph = self.graph if usable and not graphs.has_foreign_hooks(self.lm.base_model) else None
        return kind(
            self.lm, hooks, backbone, sampling, self.drafts and hooks.is_stateless and not graph, graph, context
        )

    @contextmanager
    def prepared(self, rows: int, steps: int, feature_runs_direct: bool = False) -> Iterator[Backbone]:
        """The model ready to decode about `rows` at once, for at most `steps`."""
        if reason := unsupported_reason(self.model):
            _log_fallback(reason)
        else:
            accept_layouts(self.lm)
            keep_freed_memory()
        direct = not reason and forward_hooks(self.lm).runs_directly
        with (
            oom_advice(_OOM_ADVICE),
            inference(self.model),
            mixed_dtype_autocast(self.model),
            without_cudnn_attention(),
        ):
            try:
                if direct and (backbone := gpu_backbone(self.lm)):
                    yield backbone
                else:
                    direct |= feature_runs_direct and not reason
                    with self._packed_backbone(self.usual_rows or rows, steps, not reason, direct) as backbone:
                        yield backbone
            finally:
                if self.graph:
                    self.graph.reset()

    @contextmanager
    def _packed_backbone(self, rows: int, steps: int, supported: bool, direct: bool) -> Iterator[Backbone]:
        """The model's modules, or on a CPU its direct layers, with packed weights where those are faster."""
        lm, head = self.lm, self.lm.get_output_embeddings()
        layers: list[Group] = [(module,) for module in packing.linear_layers(lm)]
        weights = self._choose_weights(layers, rows, steps)
        fused = direct_groups(lm) if weights and direct and lm.device.type == "cpu" else None
        inside = {module for group in fused or () for module in group}
        alone = [group for group in layers if group[0] not in inside] if weights else []
        products = self.packed.products([*alone, *(fused or ())], weights, rows) if weights else {}
        if supported:
            use_lean_layers(lm)
        with packing.running({group: products[group] for group in alone}):
            if not fused:
                yield partial(_run_modules, lm)
                return
            with torch.autocast("cpu", enabled=False), torch.inference_mode():
                run = DirectBackbone(lm, partial(packed_projection, products))
                # It returns fp32, which only a packed head takes in any model.
                yield run if (head,) in products else lambda *inputs: run(*inputs).to(head.weight.dtype)

    def cannot_round(self) -> str | None:
        """Why there can be no 16- or 8-bit weights, or None if there can."""
        if os.environ.get("MORPH_TRL_FAST_PATH") == "0":
            return "MORPH_TRL_FAST_PATH is 0"
        if any(not parameter.is_cpu for parameter in self.lm.parameters()):
            return "they are for a CPU, and the model is not on one"
        if getattr(self.lm, "is_quantized", False):
            return "the model is quantized already"
        return None if packing.has_fbgemm() else "this build of torch has no FBGEMM kernels for this CPU"

    def _choose_weights(self, layers: list[Group], rows: int, steps: int) -> Format | None:
        """None stands for the model's own, which are exact too."""
        if self.weights in ("16bit", "8bit"):
            return self.weights
        device, count = self.lm.device, sum(module.weight.numel() for (module,) in layers)
        if steps < _PACK_FROM_STEPS and not self.packed and not self.usual_rows:
            return None
        exact = self.weights == "exact" or os.environ.get("MORPH_TRL_EXACT_DECODING") == "1"
        if not exact and count >= _ROUND_FROM_WEIGHTS and device.type == "cpu":
            reason = self.cannot_round()
            if not reason and (self.packed or 2 * count <= free_memory(device) / 3):
                in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
                return "bf16" if in_bf16 and rows >= _BF16_FROM_ROWS and cpu_has_bf16() else "16bit"
            _log_unpacked(reason or "a copy would take over a third of the free memory")
        # Merging LoRA into 16-bit weights, or under autocast, would round the sum and change the distribution.
        in_fp32 = all(module.weight.dtype == torch.float32 for (module,) in layers)
        merges = in_fp32 and not torch.is_autocast_enabled(device.type) and not unsupported_reason(self.model)
        pays = steps >= _PACK_FROM_STEPS  # a merged copy lasts for one call
        return "exact" if merges and pays and 4 * count <= free_memory(device) / 3 else None


def _run_modules(
    lm: PreTrainedModel, input_ids: Tensor, positions: Tensor, layout: Layout, wanted: Tensor | None
) -> Tensor:
    hidden = run_backbone(lm, positions, layout, input_ids=input_ids).last_hidden_state.flatten(0, 1)
    return hidden if wanted is None else hidden.index_select(0, wanted)


def unmatched_options(defaults: GenerationConfig, options: Kwargs) -> list[str]:
    """The settings of a `generate` call, made with `options` over a model's `defaults`, that this sampler lacks."""
    settings = defaults.to_diff_dict() | {name: value for name, value in options.items() if value is not None}
    return [f"`{name}`" for name, value in settings.items() if name not in _MATCHED and value != _NEUTRAL.get(name)]


@cache
def _log_fallback(reason: str) -> None:
    logger.info(f"Generating with Transformers' `generate`: {reason}.")


@cache
def _log_unpacked(reason: str) -> None:
    logger.info(f"Decoding without 16-bit weights: {reason}.")


def _decode(lm: PreTrainedModel, decoder: Decoder, sampling: Sampling) -> list[list[int]]:
    """Sample step by step from a feature's own decoder. A finished row leaves the batch."""
    stops, live = set(sampling.stop_ids), list(range(len(decoder.hidden)))
    completions: list[list[int]] = [[] for _ in live]
    for step in range(1, sampling.max_new_tokens + 1):
        tokens = sampling.next_tokens(head_logits(lm, decoder.hidden))
        if min(ids := tokens.tolist()) < 0:
            raise non_finite_error(lm, "logits are")
        for row, token in zip(live, ids, strict=True):
            completions[row].append(token)
        unfinished = [step < sampling.max_new_tokens and token not in stops for token in ids]
        if not any(unfinished):
            break
        if not all(unfinished):
            kept = decoder.keep(unfinished)
            live, tokens = [live[slot] for slot in kept], tokens[kept]
        decoder.step(tokens)
    return completions


def transformers_generate(
    model: Model, prompts: list[list[int]], sampling: Sampling, num_beams: int = 1, **options: Any
) -> list[list[int]]:
    """A completion for each prompt, from one call of `model.generate`, which also gets `options`."""
    width, stops = max(map(len, prompts)), list(sampling.stop_ids)
    padding = stops[0] if stops else 0
    input_ids = torch.tensor([[padding] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    settings = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    config = GenerationConfig(
        max_new_tokens=sampling.max_new_tokens,
        eos_token_id=stops or None,
        pad_token_id=padding,
        repetition_penalty=1.0,
        do_sample=sampling.temperature > 0,
        use_cache=True,
        num_beams=num_beams,
        **settings if sampling.temperature > 0 else {},
    )
    with mixed_dtype_autocast(model), finite_logits(model, stops), contiguous_head_input(model):
        output = model.generate(input_ids=input_ids, attention_mask=mask, generation_config=config, **options)
    rows = output[:, width:].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in stops), len(row))] for row in rows]
