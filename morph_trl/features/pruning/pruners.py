"""One-shot pruning in two passes: `survey` chooses experts by some criteria, and `remove` carries out one choice.

A model's own experts are pruned a layer at a time. An adapter's are masked in the whole model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from morph_trl.features.pruning.calibration import CalibrationSample, calibrate, check_finite, padded_batches
from morph_trl.features.pruning.cost import HEALED, ORIGINAL, UNHEALED, Cost, Reading, costs
from morph_trl.features.pruning.healing import heal
from morph_trl.features.pruning.layers import Layers
from morph_trl.features.pruning.masks import ExpertLayer, Kept, set_masks
from morph_trl.features.pruning.mixture import Mixture
from morph_trl.features.pruning.reconstruction import choose_greedily
from morph_trl.features.pruning.routing import RECONSTRUCTION, Routing
from morph_trl.features.pruning.slicing import replace_experts, required_layers
from morph_trl.features.pruning.stream import Block, Documents, Stream, synchronized_time
from morph_trl.models.common import causal_lm, inference
from morph_trl.models.hardware import BF16_FROM_WIDTH, cpu_has_bf16
from morph_trl.models.layouts import accept_layouts
from morph_trl.models.upcast import in_fp32
from morph_trl.utils.types import Model


@dataclass(frozen=True)
class Survey:
    routing: Routing
    kept: dict[str, Kept]  # by criterion
    costs: dict[str, Cost]  # by criterion, on the rows that were given to try them on


@dataclass(frozen=True)
class Healing:
    documents: Documents
    epochs: int
    seed: int


class LayerwisePruner:
    def __init__(self, layers: Layers, cpu_in_fp32: bool) -> None:
        self.layers, self.model = layers, layers.lm
        self.experts = required_layers(self.model)
        weight = self.model.get_input_embeddings().weight
        gains = not cpu_in_fp32 and weight.shape[1] >= BF16_FROM_WIDTH and cpu_has_bf16()
        in_bf16 = weight.dtype == torch.bfloat16 and (weight.is_cuda or weight.is_cpu and gains)
        self.dtype = torch.bfloat16 if in_bf16 else torch.float32
        accept_layouts(self.model)

    @torch.no_grad()
    def survey(self, documents: Documents, count: int, criteria: Sequence[str], seed: int, trial: Documents) -> Survey:
        """Choose `count` experts by each criterion, from the original model's pass. Measure each choice on `trial`."""
        stream, tried = self._stream(documents), self._streams(trial, [ORIGINAL, *criteria])
        sums = np.zeros((len(self.experts), 1, self.experts[0].count, 3))
        routing = Routing(sums, [layer.kept for layer in self.experts])
        kept: dict[str, Kept] = {name: [] for name in criteria}
        for block, slot, mixture in self._each_layer("Choosing experts"):
            stream.attend(block)
            if mixture is None:
                stream.mix(block, None)
            else:
                in_use, own = routing.kept[slot], torch.zeros(len(mixture), 3, device=stream.hidden.device)
                if RECONSTRUCTION in criteria:
                    kept[RECONSTRUCTION].append(
                        [in_use[i] for i in choose_greedily(mixture, block, stream, count, seed)]
                    )
                stream.mix(block, mixture, own)
                check_finite(own)
                sums[slot, 0, in_use] = own.cpu().numpy()
                for name in set(criteria) - {RECONSTRUCTION}:
                    kept[name].append(routing.choose(count, name, seed)[slot])
            for name, own_stream in tried.items():
                own_stream.run(block, _select(mixture, kept[name][slot]) if mixture and name in kept else mixture)
        return Survey(routing, kept, self._costs(trial, tried))

    @torch.no_grad()
    def remove(
        self, kept: Kept, held_out: Documents, measured: Kept, healing: Healing | None = None
    ) -> dict[str, Cost]:
        """Leave the model with the experts `kept`. Returns the cost on `held_out` of the choice `measured`."""
        read = self._streams(held_out, [ORIGINAL, UNHEALED, *[HEALED] * bool(healing)])
        fitted = self._streams(healing.documents if healing else [], [ORIGINAL, HEALED])
        for block, slot, mixture in self._each_layer("Healing" if healing else "Pruning", keep=True):
            smaller = mixture and _select(mixture, kept[slot])
            if healing:
                fitted[ORIGINAL].run(block, mixture)
                fitted[HEALED].attend(block)
                if smaller:
                    smaller = heal(
                        smaller, block, fitted[HEALED], fitted[ORIGINAL], healing.epochs, healing.seed + slot
                    )
                fitted[HEALED].mix(block, smaller)
            mixtures = {ORIGINAL: mixture, UNHEALED: mixture and _select(mixture, measured[slot]), HEALED: smaller}
            for name in sorted(read, reverse=slot % 2 == 1):  # in turns, since the first is slowed by cold weights
                read[name].run(block, mixtures[name])
            if smaller:
                replace_experts(self.model, smaller.layer, smaller.router, smaller.gate_up, smaller.down)
        return self._costs(held_out, read)

    def weights(self) -> dict[str, Tensor] | None:
        return self.layers.weights()

    def _each_layer(self, title: str, keep: bool = False) -> Iterator[tuple[Block, int, Mixture | None]]:
        """Each layer, its place among those with experts, and the experts if it has any."""
        slots = {layer.index: slot for slot, layer in enumerate(self.experts)}
        for index in tqdm(range(self.model.config.num_hidden_layers), title, unit="layer", disable=None):
            with self.layers.loaded(index, keep) as layer:
                mixture = Mixture.of(self.experts[slots[index]], self.dtype) if index in slots else None
                yield Block.of(self.model, layer, self.dtype), slots.get(index, -1), mixture

    def _stream(self, documents: Documents) -> Stream:
        return Stream(self.model, documents, self.dtype)

    def _streams(self, documents: Documents, names: Sequence[str]) -> dict[str, Stream]:
        return {name: self._stream(documents) for name in names} if documents else {}

    def _costs(self, documents: Documents, streams: dict[str, Stream]) -> dict[str, Cost]:
        readings = {name: Reading(stream.outputs(), stream.seconds) for name, stream in streams.items()}
        return costs(self.model, documents, readings) if documents else {}


def _select(mixture: Mixture, kept: list[int]) -> Mixture:
    """By the layer's own numbers, which also count masked experts."""
    return mixture.select([mixture.layer.kept.index(expert) for expert in kept])


class AdapterPruner:
    """The same two passes for a `moe_block`. Its experts cannot be healed, or chosen by reconstruction."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.experts: list[ExpertLayer] = required_layers(model)

    def survey(self, documents: Documents, count: int, criteria: Sequence[str], seed: int, trial: Documents) -> Survey:
        routing = calibrate(self.model, CalibrationSample(list(documents)))
        kept = {name: routing.choose(count, name, seed) for name in criteria}
        return Survey(routing, kept, self._costs(trial, kept))

    def remove(self, kept: Kept, held_out: Documents, measured: Kept) -> dict[str, Cost]:
        found = self._costs(held_out, {UNHEALED: measured})
        set_masks(self.model, kept)
        return found

    def weights(self) -> None:
        return None

    def _costs(self, documents: Documents, choices: dict[str, Kept]) -> dict[str, Cost]:
        if not documents:
            return {}
        lm, in_use, readings = causal_lm(self.model), [layer.kept for layer in self.experts], {}
        with inference(self.model):
            for name, kept in (choices | {ORIGINAL: in_use}).items():  # which leaves the masks as they were
                set_masks(self.model, kept)
                outputs, start = dict[int, Tensor](), synchronized_time(lm.device)
                for members, input_ids, mask in padded_batches(documents, lm.device, "Measuring"):
                    with in_fp32(lm):
                        hidden = lm.base_model(input_ids=input_ids, attention_mask=mask, use_cache=False)[0]
                    outputs |= dict(zip(members, hidden, strict=True))
                readings[name] = Reading(
                    [outputs[row] for row in range(len(documents))], synchronized_time(lm.device) - start
                )
            return costs(lm, documents, readings)
