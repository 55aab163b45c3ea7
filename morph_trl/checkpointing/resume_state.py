"""Per-rank state that Trainer's checkpoint omits: sampler RNG, running metrics, buffered GRPO completions."""

import json
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sized
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer

from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict

# The trainer's attributes that a step changes before its optimizer update: in place, and by assignment.
_STEP_STATE = ("_tr_loss", "_metrics", "current_flos")
_GRPO_STEP_STATE = ("_step", "_buffered_inputs", "entropy_coef", "_last_world_entropy")


class ResumeState:
    """Tracks a trainer's position in its data, saves it in a file per rank, and restores it on resume."""

    reassigned_by_step: ClassVar[tuple[str, ...]] = ()

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.sampler: Sampler | None = None
        self.epoch = self.batches = 0  # the current epoch, and its micro-batches so far
        self._shuffle_rng = torch.get_rng_state()  # as it was when this epoch began
        self._first_step = 0  # from which `train_loss` is averaged
        self._before_first_epoch = True
        self._saved: JsonDict = {}  # this rank's state in the checkpoint that is being resumed

    def state_dict(self) -> JsonDict:
        trainer = self.trainer
        return {
            "epoch": self.epoch,
            "batches": self.batches,
            "shuffled_by": self._shuffle_rng,
            "loss": (self._first_step, trainer._total_loss_scalar, trainer._globalstep_last_logged, trainer._tr_loss),
            "metrics": trainer._metrics["train"],
        }

    def save(self, checkpoint: Path) -> None:
        _write(self._file(checkpoint), self.state_dict())

    def load(self, checkpoint: str | None, max_steps: int) -> tuple[int, int] | None:
        """Read this rank's file. For a stream, returns the epoch and batch to skip to: Trainer assumes one epoch."""
        args, state = self.trainer.args, self.trainer.state
        state.compute_steps(args, max_steps)  # or the checkpoint's `save_steps` would override a new one
        file = self._file(Path(checkpoint)) if checkpoint else None
        self._saved = _read(file, args.device) if file and file.is_file() else {}
        self._first_step, self._before_first_epoch = state.global_step, True
        if self._saved and not args.ignore_data_skip and not isinstance(self.trainer.train_dataset, Sized):
            return self._saved["epoch"], self._saved["batches"]
        return None

    def begin_epoch(
        self,
        epoch: int,
        train_dataloader: DataLoader,
        resume_from_checkpoint: str | None,
        steps_trained_in_current_epoch: int,
        **_: object,
    ) -> bool:
        """Takes the arguments of `Trainer._run_epoch`. Returns whether any step is left to train."""
        trainer, first, self._before_first_epoch = self.trainer, self._before_first_epoch, False
        self.epoch, self.batches = epoch, steps_trained_in_current_epoch if first else 0
        if first and resume_from_checkpoint:
            self.restore(train_dataloader)
            if not self.batches:  # as Trainer is about to do
                trainer._load_rng_state(resume_from_checkpoint)
        self._shuffle_rng = torch.get_rng_state()
        if finished := trainer.state.global_step >= trainer.state.max_steps:  # Trainer would take one more step
            trainer.control.should_training_stop = True
        return not finished

    def restore(self, loader: DataLoader) -> None:
        """Put the sampler and the running metrics back, at the start of the first epoch after a resume."""
        if hasattr(loader, "set_epoch"):  # with several ranks, the loader that skips batches does not pass this on
            loader.set_epoch(self.epoch)
        # GRPO's sampler draws each epoch's order from a generator of its own, and `group_by_length` from torch's.
        if getattr(self.sampler, "generator", None) is not None and not hasattr(self.sampler, "set_epoch"):
            for _ in range(self.epoch):
                deque(self.sampler or (), maxlen=0)
        if self._saved:
            torch.set_rng_state(self._saved["shuffled_by"].cpu())
            self._restore_metrics()

    def finalize(self) -> None:
        if self._saved and self._before_first_epoch:  # no epoch was left to run
            self._restore_metrics()

    def correct_train_loss(self, logs: dict[str, float]) -> None:
        """Average over the whole run. Trainer divides by the steps since the resume."""
        if "train_loss" in logs and self._saved:
            steps = self.trainer.state.global_step - self._first_step
            logs["train_loss"] = self.trainer._total_loss_scalar / max(steps, 1)

    def snapshot(self) -> Callable[[], None]:
        """Call between two steps. Returns a function that undoes a step that has not reached its optimizer update."""
        trainer, device = self.trainer, self.trainer.args.device
        values = {name: deepcopy(getattr(trainer, name)) for name in _STEP_STATE}
        values |= {name: getattr(trainer, name) for name in self.reassigned_by_step if hasattr(trainer, name)}
        position = (self.epoch, self.batches, self._shuffle_rng, trainer.state.num_input_tokens_seen)
        python_rng, numpy_rng, cpu_rng = random.getstate(), np.random.get_state(), torch.get_rng_state()
        device_rng = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

        def roll_back() -> None:
            vars(trainer).update(values)
            self.epoch, self.batches, self._shuffle_rng, trainer.state.num_input_tokens_seen = position
            random.setstate(python_rng)
            np.random.set_state(numpy_rng)
            torch.set_rng_state(cpu_rng)
            if device_rng is not None:
                torch.get_device_module(device).set_rng_state(device_rng, device)

        return roll_back

    def _restore_metrics(self) -> None:
        trainer, loss = self.trainer, self._saved["loss"]
        self._first_step, trainer._total_loss_scalar, trainer._globalstep_last_logged, trainer._tr_loss = loss
        trainer._metrics["train"] = defaultdict(list, self._saved["metrics"])

    def _file(self, checkpoint: Path) -> Path:
        args = self.trainer.args
        return checkpoint / f"_position_{args.process_index}_of_{args.world_size}.safetensors"


class GRPOResumeState(ResumeState):
    """Also keeps the completions that GRPO has not finished training on, and dynamic sampling's history."""

    reassigned_by_step = (*_GRPO_STEP_STATE, "prompt_history")

    def state_dict(self) -> JsonDict:
        step = self.trainer._step
        buffered = self.trainer._buffered_inputs if self._inside_generation(step) else []
        state = super().state_dict() | {"step": step, "generation": buffered, "shape": self._generation_shape()}
        if history := self.trainer.prompt_history:
            state["prompts"] = {"streaks": torch.from_numpy(history.streaks), "position": history.position}
        return state

    def restore(self, loader: DataLoader) -> None:
        super().restore(loader)
        trainer, args = self.trainer, self.trainer.args
        trainer._buffered_inputs = None
        if self._saved.get("shape") == self._generation_shape() and not args.ignore_data_skip:
            trainer._step, trainer._buffered_inputs = self._saved["step"], self._saved["generation"]
        elif self._inside_generation(trainer.state.global_step * args.gradient_accumulation_steps):
            logger.warning("The checkpoint lacks the completions that were in use. They are generated anew.")
        if (history := trainer.prompt_history) and not args.ignore_data_skip:
            saved = self._saved.get("prompts")
            if saved and len(saved["streaks"]) == len(history.streaks):
                streaks = saved["streaks"].cpu().numpy()
                trainer.prompt_history = replace(history, streaks=streaks, position=saved["position"])
            else:
                logger.warning("The checkpoint has no history of these prompts, so dynamic sampling starts a new one.")

    def _inside_generation(self, micro_batches: int) -> bool:
        return micro_batches % (self.trainer.args.steps_per_generation * self.trainer.num_iterations) != 0

    def _generation_shape(self) -> list[int]:
        args = self.trainer.args
        batch = [args.per_device_train_batch_size, args.gradient_accumulation_steps]
        return [*batch, args.steps_per_generation, self.trainer.num_iterations]


def _write(file: Path, value: JsonDict) -> None:
    """Save nested data without a pickle: tensors as safetensors, and the structure as JSON in its header."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(array: torch.Tensor | np.ndarray) -> Json:
        if not isinstance(array, torch.Tensor):
            return array.tolist()
        tensors[key := str(len(tensors))] = array.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"$tensor": key}

    file.parent.mkdir(parents=True, exist_ok=True)
    header = json.dumps(value, default=encode)
    save_file(tensors, file, {"value": header})


def _read(file: Path, device: torch.device) -> JsonDict:
    with safe_open(file, "pt") as stored:

        def decode(entry: JsonDict) -> torch.Tensor | JsonDict:
            return stored.get_tensor(entry["$tensor"]).to(device, copy=True) if "$tensor" in entry else entry

        return json.loads(stored.metadata()["value"], object_hook=decode)
