"""Pruning experts during training."""

import numpy as np
import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from morph_trl.features.pruning.masks import Kept, expert_layers, saved_masks, set_masks
from morph_trl.features.pruning.routing import Routing, RoutingRecorder, check_criterion
from morph_trl.features.pruning.slicing import check_keep, kept_count, required_layers, save_for_resuming, save_for_use
from morph_trl.models.distributed import check_shardable
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict

# Routing is recorded for this many steps before each round. Earlier steps had older weights, and recording has a cost.
WINDOW = 50
_STATE_VERSION = 1


class ExpertPruningCallback(TrainerCallback, ExportableState):
    """Every `every` optimizer steps, mask each layer's lowest-scoring experts, until `keep` of them are left.

    The removals are spread evenly over the run's rounds. The scores are measured on the training batches. The masks are
    saved with the model, and `morph-trl export` removes the masked experts.

    Args:
        every: Optimizer steps between rounds of pruning. 0 turns the callback off.
        keep: The share of each layer's experts that is left after the last round.
        criterion: `saliency`, `contribution`, `frequency` or `random`, as in `morph-trl prune`.
    """

    def __init__(self, every: int = 500, keep: float = 0.75, criterion: str = "saliency") -> None:
        if isinstance(every, bool) or not isinstance(every, int) or every < 0:
            raise MorphError(f"`every` is a number of optimizer steps, or 0 for no pruning; not {every!r}.")
        check_keep(keep)
        check_criterion(criterion)
        self.every, self.keep, self.criterion = every, keep, criterion
        self._schedule: dict[int, int] = {}  # step of a round: experts per layer after it
        self._kept: Kept = []
        self._start: int | None = None  # experts per layer when the run began
        self._sums: np.ndarray | None = None  # over all ranks, since the last round
        self._recorder: RoutingRecorder | None = None

    def state(self) -> JsonDict:
        """What a checkpoint stores, so that a resumed run removes the same experts."""
        sums = None if self._sums is None else self._sums.tolist()
        progress = {"format_version": _STATE_VERSION, "kept": self._kept, "sums": sums, "start": self._start}
        args = {"every": self.every, "keep": self.keep, "criterion": self.criterion}
        return {"args": args, "attributes": {}, "progress": progress}

    def on_init_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: PreTrainedModel | None = None,
        **_: object,
    ) -> None:
        if self.every:
            self._final_count(model, args)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: PreTrainedModel, **_: object
    ) -> None:
        self._stop_recording()
        self._schedule, self._kept, self._sums = {}, [], None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        if isinstance(saved, list):
            raise MorphError("The trainer has more than one ExpertPruningCallback. Keep one.")
        self._start = saved["progress"].get("start") if state.global_step else None
        if self.every:
            self._plan(model, self._final_count(model, args), state.max_steps)
        if state.global_step:
            self._resume(model, saved["progress"])
        if self._kept:
            save_for_resuming(model)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: PreTrainedModel, **_: object
    ) -> None:
        due = next((step for step in self._schedule if step > state.global_step), None)
        if due and due - state.global_step <= WINDOW and self._schedule[due] < len(self._kept[0]):
            self._recorder = RoutingRecorder(model, training=True)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: PreTrainedModel, **_: object
    ) -> None:
        if self._recorder is None:
            return
        sums = self._recorder.take()
        self._stop_recording()
        if args.world_size > 1:
            torch.distributed.all_reduce(sums)
        if sums.isfinite().all():  # fp16 overflows now and then, and the optimizer skips such a step too
            self._sums = sums.cpu().double().numpy() + (0 if self._sums is None else self._sums)
        if state.global_step in self._schedule:
            self._prune(model, state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: PreTrainedModel, **_: object
    ) -> None:
        self._stop_recording()
        if not self._kept:
            return
        count = expert_layers(model)[0].count
        if args.load_best_model_at_end and state.best_model_checkpoint:  # restore its masks with its weights
            best = saved_masks(state.best_model_checkpoint)
            self._kept = best["kept"] if best else [list(range(count)) for _ in self._kept]
            set_masks(model, self._kept)
        if self._schedule and len(self._kept[0]) > (goal := min(self._schedule.values())):
            logger.warning(
                f"The model keeps {len(self._kept[0])} of {count} experts a layer, not {goal}: it is from before the "
                "last round of pruning. `morph-trl prune` removes the rest."
            )
        save_for_use(model)

    def _final_count(self, model: PreTrainedModel | None, args: TrainingArguments) -> int:
        if getattr(args, "use_vllm", False):
            raise MorphError("vLLM would go on sampling with the masked experts. Turn `use_vllm` off, or prune later.")
        check_shardable(args, "Pruning")
        if model is None:
            raise MorphError("ExpertPruningCallback needs the trainer's model.")
        layer = required_layers(model)[0]
        return kept_count(layer.count, layer.router.top_k, self.keep)

    def _plan(self, model: PreTrainedModel, final: int, steps: int) -> None:
        self._kept = [layer.kept for layer in expert_layers(model)]
        start = self._start = self._start or len(self._kept[0])
        # A round on the last step leaves no training to recover in, so it is taken only if there is no other.
        rounds = range(self.every, steps, self.every) or range(self.every, steps + 1, self.every)
        if final >= start:
            logger.warning(f"No expert will be pruned: `keep` {self.keep:g} leaves all {start} that are in use.")
        elif not rounds:
            logger.warning(f"No expert will be pruned: the run has {steps} steps, and `every` is {self.every}.")
        else:
            left = range(len(rounds) - 1, -1, -1)
            self._schedule = {
                step: final + (start - final) * n // len(rounds) for step, n in zip(rounds, left, strict=True)
            }

    def _resume(self, model: PreTrainedModel, progress: JsonDict) -> None:
        if progress["format_version"] != _STATE_VERSION:
            raise MorphError("The checkpoint's pruning state is from a later release. Upgrade morph-trl.")
        if progress["kept"]:
            self._kept = progress["kept"]
            self._sums = None if progress["sums"] is None else np.array(progress["sums"])
            set_masks(model, self._kept)

    def _prune(self, model: PreTrainedModel, step: int) -> None:
        sums, self._sums = self._sums, None
        if sums is None or not sums.any():
            logger.warning(f"Step {step}: no expert is pruned, because no routing could be measured before it.")
            return
        layers, before = expert_layers(model), self._kept
        self._kept = Routing(sums, before).choose(self._schedule[step], self.criterion, step)
        set_masks(model, self._kept)
        removed = "; ".join(
            f"layer {layer.index}: {', '.join(map(str, sorted(set(old) - set(new))))}"
            for layer, old, new in zip(layers, before, self._kept, strict=True)
        )
        whose = "the adapter's " if layers[0].in_adapter else ""
        logger.info(
            f"Step {step}: {self._schedule[step]} of {whose}{layers[0].count} experts are left. Masked {removed}."
        )

    def _stop_recording(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None
