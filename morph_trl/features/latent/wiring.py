"""Attaching the latent loop to a model, by patching its `forward`, `generate` and `save_pretrained`."""

import copy
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from morph_trl.data.masks import IGNORE
from morph_trl.features.latent.context import Context, ContextLayout
from morph_trl.features.latent.loop import LatentLoop, packed, teacher_forced, think
from morph_trl.models.architectures import ARCHITECTURES, architecture, position_limit
from morph_trl.models.common import causal_lm, head_logits
from morph_trl.models.hooks import Source
from morph_trl.models.layouts import accept_layouts
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Kwargs, Model

ATTRIBUTE = "latent_loop"
_IGNORED_KWARGS = ("use_cache", "return_dict", "logits_to_keep", "position_ids")  # positions follow from the mask


def latent_loop(model: Model) -> LatentLoop | None:
    """The active loop. None for a plain model, and while the adapter that it belongs to is disabled."""
    lm = causal_lm(model)
    if (loop := getattr(lm, ATTRIBUTE, None)) is None:
        return None
    switches = (module.disable_adapters for module in lm.modules() if hasattr(module, "base_layer"))
    return None if hasattr(lm, "peft_config") and not loop.in_base and next(switches, False) else loop


def check_architecture(config: PreTrainedConfig) -> None:
    if not architecture(config).fast_path:
        raise MorphError(
            f"The latent loop cannot run in a {config.model_type} model. Choose one of: {', '.join(ARCHITECTURES)}."
        )


def not_plain(name: str) -> MorphError:
    return MorphError(
        f"{name} reasons in latents, and only latent training runs its loop, or DPO. Train it with `morph-trl latent` "
        "or `LatentTrainer`, or start from the model that it was trained from."
    )


def check_positions(config: PreTrainedConfig, needed: int) -> None:
    if (limit := position_limit(config)) and needed > limit:
        raise MorphError(f"A prompt, its latents and its answer need {needed} positions, and the model has {limit}.")


def attach(model: Model, loop: LatentLoop) -> None:
    """Make `loop` a submodule, where the optimizer and DDP find it. It is saved in a file of its own."""
    lm = causal_lm(model)
    check_architecture(lm.config)
    if (width := loop.up.in_features) != lm.config.hidden_size:
        raise MorphError(f"The latent loop has width {width}, and the model {lm.config.hidden_size}: they do not fit.")
    accept_layouts(lm)
    if not hasattr(lm, ATTRIBUTE):
        lm.base_model.register_forward_pre_hook(_RefuseBypass(lm), with_kwargs=True)
        lm.register_state_dict_post_hook(_drop_from_state_dict)
        lm.register_load_state_dict_post_hook(_ignore_missing_keys)
    lm.add_module(ATTRIBUTE, loop.to(lm.device))
    _override(lm, "forward", _forward)
    _override(lm, "generate", _generate)
    for owner in (lm, model):
        _override(owner, "save_pretrained", _save_pretrained)


def detach(model: Model) -> LatentLoop | None:
    """Remove the loop and return it. The model then runs as a plain one."""
    if (loop := getattr(lm := causal_lm(model), ATTRIBUTE, None)) is not None:
        setattr(lm, ATTRIBUTE, None)
    return loop


def _override(owner: Model, name: str, function: Callable[..., object]) -> None:
    @wraps(getattr(type(owner), name))  # `generate` and the trainer read the signatures
    def method(*args: Any, **kwargs: Any) -> object:
        return function(*args, **kwargs)

    setattr(owner, name, MethodType(method, owner))


def _forward(lm: PreTrainedModel, *args: Any, **kwargs: Any) -> ModelOutput:
    if (loop := latent_loop(lm)) is None:
        return type(lm).forward(lm, *args, **kwargs)
    inputs = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    ids, mask, labels = (inputs.pop(name, None) for name in ("input_ids", "attention_mask", "labels"))
    unsupported = [
        name
        for name, value in inputs.items()
        if name not in _IGNORED_KWARGS and value is not None and value is not False
    ]
    if unsupported or ids is None or len(args) > 2:
        raise MorphError(
            "A latent model takes `input_ids`, `attention_mask` and `labels`"
            + (f", and not `{unsupported[0]}`." if unsupported else ".")
        )
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    if (decoder := vars(lm).get("latent_decoder")) is not None:
        return CausalLMOutputWithPast(logits=head_logits(lm, decoder(ids, real)))
    hidden, places, _ = teacher_forced(Context.empty(lm, len(ids)), loop, ids, real, labels)
    # Before the loop, the states are those of the plain model.
    states = Context.empty(lm, len(ids)).read_tokens(ids, real).hidden
    logits = head_logits(lm, states.masked_scatter(places[..., None], hidden))
    if labels is None:
        return CausalLMOutputWithPast(logits=logits)
    loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORE)
    return CausalLMOutputWithPast(loss=loss, logits=logits)


class _GenerateState:
    """Serves the forward passes of one `generate` call, each of which passes all the tokens so far."""

    def __init__(self, lm: PreTrainedModel, loop: LatentLoop) -> None:
        self.loop, self.context = loop, Context.empty(lm, 0)
        self.seen: Tensor | None = None

    def __call__(self, ids: Tensor, real: Tensor) -> Tensor:
        """The state [rows, 1, hidden] that predicts the next token."""
        marked = ids.where(real, -1)
        if self.seen is None:
            start = Context.empty(self.context.lm, len(ids))
            self.context, _ = think(start, self.loop, *packed(ids, real, left=True))
        else:
            if not torch.equal(marked[:, :-1], self.seen):  # beam search has reordered the rows
                self.context = self.context.select((marked[:, None, :-1] == self.seen).all(2).int().argmax(1))
            self.context = self.context.read_tokens(ids[:, -1:])
        self.seen = marked
        return self.context.hidden[:, -1:]


def _generate(lm: PreTrainedModel, *args: Any, **kwargs: Any) -> Tensor | ModelOutput:
    if (loop := latent_loop(lm)) is None:
        return type(lm).generate(lm, *args, **kwargs)
    config = kwargs.get("generation_config") or (args[1] if len(args) > 1 else None)
    caching = ("inputs_embeds", "cache", "past_key_values", "cache_implementation", "guidance_scale")
    for name in (*caching, "assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "prefill_chunk_size"):
        if kwargs.get(name, getattr(config, name, None)) is not None:
            raise MorphError(f"A latent model cannot generate with `{name}`. Leave it out.")
    # The decoder keeps the keys and values, so Transformers must not.
    kwargs.pop("use_cache", None)
    if config is None:
        kwargs["use_cache"] = False
    else:
        args, kwargs["generation_config"] = args[:1], copy.deepcopy(config)
        kwargs["generation_config"].use_cache = False
    lm.latent_decoder = _GenerateState(lm, loop)
    try:
        return type(lm).generate(lm, *args, **kwargs)
    finally:
        del lm.latent_decoder


def _save_pretrained(model: Model, save_directory: Source, *args: Any, **kwargs: Any) -> None:
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if (loop := getattr(causal_lm(model), ATTRIBUTE)) is not None and kwargs.get("is_main_process", True):
        loop.save(save_directory)


def _drop_from_state_dict(lm: PreTrainedModel, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}{ATTRIBUTE}.")]:
        del state[key]


def _ignore_missing_keys(lm: PreTrainedModel, keys: tuple[list[str], list[str]]) -> None:
    missing, _unexpected = keys
    missing[:] = [key for key in missing if ATTRIBUTE not in key.split(".")]


class _RefuseBypass:
    """A pre-hook that stops code which calls the backbone directly, as TRL's own trainers do."""

    only_guards = True  # so `fastpath.direct` may skip it

    def __init__(self, lm: PreTrainedModel) -> None:
        self.lm = lm

    def __call__(self, backbone: nn.Module, args: tuple, kwargs: Kwargs) -> None:
        if not isinstance(kwargs.get("layout"), ContextLayout) and latent_loop(self.lm) is not None:
            raise MorphError(
                "This would run a latent model without its loop. Train it with `LatentTrainer`, and run it with "
                "`generate` or by calling the whole model."
            )
