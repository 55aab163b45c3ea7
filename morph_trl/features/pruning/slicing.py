"""How many experts to keep, and removing the masked ones from a model's tensors."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from morph_trl.feature import Components
from morph_trl.features.pruning.masks import ExpertLayer, SavingMasks, expert_layers
from morph_trl.models.architectures import architecture
from morph_trl.models.hooks import Source
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Model

_SUPPORTED = "Mixtral, Qwen3-MoE, OLMoE, Granite-MoE, and adapters with the `moe_block` component"


def check_keep(keep: object) -> None:
    if isinstance(keep, bool) or not isinstance(keep, int | float) or not 0 < keep <= 1:
        raise MorphError(f"`keep` is the share of the experts that stay: above 0 and at most 1, not {keep!r}.")


def kept_count(experts: int, top_k: int, keep: float) -> int:
    """The fraction `keep` of a layer's experts, rounded. Refuses fewer than `top_k`."""
    check_keep(keep)
    if keep * experts < top_k - 1e-9:
        raise MorphError(
            f"`keep` {keep:g} leaves {keep * experts:g} of {experts} experts, fewer than the top-k: each token is "
            f"routed to {top_k}. Keep at least {-(-1000 * top_k // experts) / 1000:g}."
        )
    return int(keep * experts + 0.5)


def check_experts(config: PreTrainedConfig, components: Components, keep: float | None) -> None:
    """Refuse a model with no experts, and too low a `keep`. A `moe_block` takes precedence over the base's experts."""
    if "moe_block" not in components:
        check_prunable(config, keep)
    elif keep is not None:
        kept_count(components["moe_block"].experts, components["moe_block"].top_k, keep)


def check_prunable(config: PreTrainedConfig, keep: float | None) -> None:
    """From a Transformers config alone: refuse a model without experts, and a `keep` below its top-k."""
    if not (field := architecture(config).expert_count_field) or not getattr(config, field):
        raise _no_experts(config)
    if keep is not None:
        kept_count(getattr(config, field), config.num_experts_per_tok, keep)


def required_layers(model: Model) -> list[ExpertLayer]:
    """`expert_layers`, or an error if the model has none."""
    if not (layers := expert_layers(model)):
        raise _no_experts(model.config)
    return layers


def _no_experts(config: PreTrainedConfig) -> MorphError:
    routed = (
        getattr(config.get_text_config(), "num_experts_per_tok", None) and not architecture(config).expert_count_field
    )
    lack = "experts of a kind that is not supported" if routed else "no experts"
    return MorphError(f"This {config.model_type} model has {lack}. Routing statistics and pruning need {_SUPPORTED}.")


def slice_experts(model: PreTrainedModel) -> None:
    """Remove the masked experts from a model that has no adapter, without allocating memory."""
    for layer in expert_layers(model):
        kept = layer.kept
        if len(kept) == layer.count:
            continue
        for parameter in _parameters(layer):
            # In place: the old tensors stay memory-mapped, so copies would add to the peak memory.
            for new, old in enumerate(kept):
                if new != old:
                    parameter.data[new] = parameter.data[old]
            parameter.data = parameter.data[: len(kept)]
        _record_count(model, layer)


def replace_experts(model: PreTrainedModel, layer: ExpertLayer, router: Tensor, gate_up: Tensor, down: Tensor) -> None:
    """Give one of the model's own layers these experts, which are no more than it has, in its own memory."""
    parameters = layer.router.weight, layer.experts.gate_up_proj, layer.experts.down_proj
    for parameter, weight in zip(parameters, (router, gate_up, down), strict=True):
        parameter.data = parameter.data[: len(weight)].copy_(weight)
    _record_count(model, layer)


def _record_count(model: PreTrainedModel, layer: ExpertLayer) -> None:
    if hasattr(layer.router, "expert_mask"):
        layer.router.expert_mask.kept.clear()
    layer.router.num_experts = layer.experts.num_experts = model.num_experts = layer.count
    setattr(model.config, str(architecture(model.config).expert_count_field), layer.count)


def save_for_resuming(model: Model) -> None:
    """Make `save_pretrained` write the masks and every expert, whose shapes the optimizer state has."""
    model.save_pretrained = SavingMasks(model) if hasattr(model, "peft_config") else _SavingCurrentNames(model)


def save_for_use(model: Model) -> None:
    """Make `save_pretrained` omit an adapter's masked experts. Export removes those of the model itself."""
    model.save_pretrained = _SavingSliced(model) if expert_layers(model)[0].in_adapter else SavingMasks(model)


class _SavingCurrentNames(SavingMasks):
    """By default Transformers saves experts under their original keys, which a stock `Trainer` skips on resuming."""

    def __call__(self, save_directory: Source, *args: Any, **kwargs: Any) -> None:
        super().__call__(save_directory, *args, **{"save_original_format": False} | kwargs)


class _SavingSliced(SavingMasks):
    """Saves the active adapter with its kept experts only. The model in memory stays as it is."""

    def __call__(self, save_directory: Source, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("state_dict") is not None:  # gathered from shards: these are not the model's tensors
            return super().__call__(save_directory, *args, **kwargs)
        layers, name, configs = expert_layers(self.model), self.model.active_adapter, self.model.peft_config
        whole = [(parameter, parameter.data, layer.kept) for layer in layers for parameter in _parameters(layer)]
        config, smaller = configs[name], copy.deepcopy(configs[name])
        layers[0].block.record_count(smaller, len(layers[0].kept))
        try:
            configs[name] = smaller
            for parameter, data, kept in whole:
                parameter.data = data[kept]
            # No expert is masked in what is saved now, so no masks are written.
            super().__call__(save_directory, *args, **kwargs | {"selected_adapters": [name]})
        finally:
            configs[name] = config
            for parameter, data, _ in whole:
                parameter.data = data


def _parameters(layer: ExpertLayer) -> list[nn.Parameter]:
    return [layer.router.weight, *layer.experts.parameters()]
