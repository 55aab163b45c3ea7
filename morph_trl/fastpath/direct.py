"""The backbone of a Llama-like model, run without calling its modules.

q, k and v are one product, and so are the gate and up projections. The last layer finishes only the tokens whose
hidden states are wanted. At one token, Transformers' and PEFT's Python takes longer than the arithmetic does.
The products come from `packing` for decoding on a CPU, from `projection` for training there, and from `gpu_layers`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from morph_trl.fastpath.kernels import RMSNorm, has_foreign_forward, linear_parts
from morph_trl.fastpath.packing import Group, Product
from morph_trl.models.architectures import architecture
from morph_trl.models.hooks import LayerHooks, forward_hooks
from morph_trl.models.layouts import Layout
from morph_trl.utils.types import Kwargs

# What a product does to its input first: a norm, `swiglu`, or nothing.
Before: TypeAlias = LlamaRMSNorm | Literal["gate"] | None
Project: TypeAlias = Callable[[Group, Before], Product]
Norm: TypeAlias = Callable[[LlamaRMSNorm], Product]
# From ids and positions [rows, columns] to the last hidden states [tokens, hidden], of all or of some flat indices.
Backbone: TypeAlias = Callable[[Tensor, Tensor, Layout, Tensor | None], Tensor]


def direct_groups(lm: PreTrainedModel, supports: Callable[[nn.Module], object] = linear_parts) -> list[Group] | None:
    """The four groups of projections of each layer, or None if the model's own modules have to run."""
    if not architecture(lm.config).llama_layers:
        return None
    backbone = lm.base_model
    if not type(lm).__module__.startswith("transformers."):
        return None
    own = [backbone, backbone.norm, *(part for layer in backbone.layers for part in (layer, *layer.children()))]
    own += [part for layer in backbone.layers for name, part in layer.self_attn.named_children() if "norm" in name]
    if any(type(module).__module__ != type(lm).__module__ for module in own):  # replaced, or wrapped by PEFT
        return None
    groups = [group for layer in backbone.layers for group in _groups(layer)]
    activations = {type(layer.mlp.act_fn) for layer in backbone.layers}
    if activations != {type(ACT2FN["silu"])} or not all(supports(module) for group in groups for module in group):
        return None
    skipped = [*backbone.layers.modules(), backbone, backbone.norm]
    return None if any(map(_is_altered, skipped)) else groups


def _groups(layer: LlamaDecoderLayer) -> list[Group]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        (attention.q_proj, attention.k_proj, attention.v_proj),
        (attention.o_proj,),
        (mlp.gate_proj, mlp.up_proj),
        (mlp.down_proj,),
    ]


def _is_altered(module: nn.Module) -> bool:
    """Whether a feature, a library or the user has hooked or patched `module`, which a direct run would skip."""
    own = vars(module)
    pre_hooks = sum(not getattr(hook, "only_guards", False) for hook in module._forward_pre_hooks.values())
    patched = "_call_impl" in own and not getattr(own["_call_impl"], "has_layer_hooks", False)
    if pre_hooks > ("attention_configs" in own) or module._forward_hooks or patched:
        return True
    return bool(module._backward_hooks or module._backward_pre_hooks) or has_foreign_forward(module)


class DirectBackbone:
    """A `Backbone`. Build it only for a model that has `direct_groups`, and whose `ForwardHooks` run directly.

    Args:
        norm: By default the CPU's.
        in_fp32: Whether the hidden states are in fp32, or in the dtype of the embeddings.
    """

    def __init__(self, lm: PreTrainedModel, project: Project, norm: Norm | None = None, in_fp32: bool = True) -> None:
        self.backbone, self.in_fp32, norm = lm.base_model, in_fp32, norm or _norm
        self.layers = [_Layer.of(layer, project, norm) for layer in self.backbone.layers[: lm.config.num_hidden_layers]]
        self.norm, self.hooks = norm(self.backbone.norm), forward_hooks(lm)

    def __call__(
        self,
        input_ids: Tensor,
        positions: Tensor,
        layout: Layout,
        wanted: Tensor | None = None,
        pass_kwargs: Kwargs | None = None,
    ) -> Tensor:
        if (hooks := self.hooks.layer_hooks(input_ids, layout, pass_kwargs or {})) is None:
            return self.from_embeddings(self.backbone.embed_tokens(input_ids), positions, layout, wanted)
        hidden = self.from_embeddings(hooks.embeddings(), positions, layout, hooks=hooks)
        hooks.finish(hidden)
        return hidden if wanted is None else hidden.index_select(0, wanted)

    def from_embeddings(
        self,
        x: Tensor,
        positions: Tensor,
        layout: Layout,
        wanted: Tensor | None = None,
        outputs: list[Tensor] | None = None,
        hooks: LayerHooks | None = None,
    ) -> Tensor:
        """Each layer's output is appended to `outputs`, if that is given."""
        x = x.flatten(0, 1)
        x = x.float() if self.in_fp32 else x
        if (multiplier := getattr(self.backbone, "embedding_multiplier", 1)) != 1:
            x = x * multiplier
        cos, sin = (part.unsqueeze(2) for part in self.backbone.rotary_emb(x, positions))  # [rows, columns, 1, size]
        sin[..., : sin.shape[-1] // 2].neg_()  # so that rotating by half is one `roll`
        for layer in self.layers:
            if hooks:
                run = partial(layer.run_with_hooks, cos, sin, layout, hooks)
            else:
                run = partial(layer.run, cos, sin, layout, wanted if layer is self.layers[-1] else None)
            x = layer.checkpoint(run, x) if layer.checkpoint else run(x)
            if outputs is not None:
                outputs.append(x)
        return self.norm(x)


@dataclass(frozen=True)
class _Layer:
    qkv: Product
    head_norms: tuple[Product, Product] | None
    output: Product
    gate_up: Product
    down: Product
    heads: tuple[int, int]  # of queries, and of keys
    rotates: bool
    index: int
    settings: tuple[float, float, int | None]  # attention's scale, dropout and window
    residual_multiplier: float
    checkpoint: Callable[[Product, Tensor], Tensor] | None

    @classmethod
    def of(cls, layer: LlamaDecoderLayer, project: Project, norm: Norm) -> "_Layer":
        attention, (qkv, output, gate_up, down) = layer.self_attn, _groups(layer)
        config = attention.config
        # Mistral reads its window from the config. Llama and Granite have none, whatever their config holds.
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        recomputes = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
        return cls(
            project(qkv, layer.input_layernorm),
            (norm(attention.q_norm), norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
            project(output, None),
            project(gate_up, layer.post_attention_layernorm),
            project(down, "gate"),
            (config.num_attention_heads, config.num_key_value_heads),
            bool(getattr(attention, "use_rope", True)),
            attention.layer_idx,
            (attention.scaling, attention.attention_dropout if attention.training else 0.0, window),
            getattr(layer, "residual_multiplier", 1),
            layer._gradient_checkpointing_func if recomputes else None,
        )

    def run(self, cos: Tensor, sin: Tensor, layout: Layout, wanted: Tensor | None, x: Tensor) -> Tensor:
        mixed = self._attend(cos, sin, layout, x)
        if wanted is not None:
            x, mixed = x.index_select(0, wanted), mixed.index_select(0, wanted)
        x = x.add(self.output(mixed), alpha=self.residual_multiplier)
        return x.add(self.down(self.gate_up(x)), alpha=self.residual_multiplier)

    def run_with_hooks(self, cos: Tensor, sin: Tensor, layout: Layout, hooks: LayerHooks, x: Tensor) -> Tensor:
        x = hooks.before_layer(self.index, x)
        if (self.index, "attention") not in hooks.skipped:
            x = x.add(self.output(self._attend(cos, sin, layout, x)), alpha=self.residual_multiplier)
        own = None if (self.index, "mlp") in hooks.skipped else self.down(self.gate_up(x))
        added = hooks.after_mlp(self.index, x, own)
        return x if added is None else x.add(added, alpha=self.residual_multiplier)

    def _attend(self, cos: Tensor, sin: Tensor, layout: Layout, x: Tensor) -> Tensor:
        (rows, columns, _, size), (heads, key_heads) = cos.shape, self.heads
        qkv = self.qkv(x).view(rows, columns, -1, size)
        qk, value = qkv.split_with_sizes((heads + key_heads, key_heads), 2)
        if self.head_norms:
            parts = zip(self.head_norms, qk.to(cos.dtype).split_with_sizes(self.heads, 2), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 2)
        if self.rotates:
            qk = (qk * cos).addcmul_(qk.roll(size // 2, 3), sin)
        query, key = qk.transpose(1, 2).split_with_sizes(self.heads, 1)
        return layout.attend(self.index, query, key, value.transpose(1, 2), *self.settings).reshape(rows * columns, -1)


def packed_projection(products: dict[Group, Product], group: Group, before: Before) -> Product:
    """The `Project` of decoding: `before`, and then the product with the group's packed weights."""
    product = products[group]
    if before is None:
        return product
    first = swiglu if before == "gate" else _norm(before)
    return lambda x: product(first(x))


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, of the two side by side. Not for autograd."""
    gate, up = x.chunk(2, 1)
    return silu(gate).mul_(up)


def _norm(module: LlamaRMSNorm) -> Product:
    weight, epsilon = module.weight, module.variance_epsilon
    if torch.is_grad_enabled():
        return lambda x: RMSNorm.apply(x, weight, epsilon)
    # x / sqrt(mean(x²) + epsilon), in the fewest operations.
    scaled, floor = weight.float() * len(weight) ** 0.5, torch.tensor((epsilon * len(weight)) ** 0.5)
    return lambda x: x.div(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(scaled)
