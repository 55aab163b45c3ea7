"""Detects a run that diverges or trains nothing. Fatal signs stop it, and milder ones are reported at its end."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import NoReturn

from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import Trainer

from morph_trl.checkpointing.store import describe_last_checkpoint
from morph_trl.utils.errors import MorphError

_NO_GRADIENT = "Check the data with `morph-trl inspect`; under `fp16`, every step may have overflowed."
_RECENT_STEPS = 9
_LOSS_RISE = 3.0  # nats. Batches of a healthy run differ by less.


class Diverged(MorphError):
    """A loss, a gradient or a weight is not finite."""


class ResumeRefused(MorphError):
    """A resume that is refused before it has changed anything."""


@dataclass
class Health:
    """What the optimizer steps have shown so far. Its fields are saved in a checkpoint's manifest."""

    had_gradient: bool = False
    had_update: bool = False
    first_loss: float | None = None
    recent_losses: list[float] = field(default_factory=list)

    def observe(self, loss: float, has_gradient: bool, learning_rate: float) -> None:
        self.had_gradient |= has_gradient
        self.had_update |= has_gradient and learning_rate > 0
        self.first_loss = loss if self.first_loss is None else self.first_loss
        self.recent_losses = [*self.recent_losses, loss][-_RECENT_STEPS:]

    def problem(self, has_rewards: bool, growth: str | None = None) -> str | None:
        """Why the final weights should not be trusted. With rewards, the loss says nothing about progress."""
        if not self.had_gradient:
            cause = "Every completion of a prompt got the same reward, or was masked." if has_rewards else _NO_GRADIENT
            return f"The run trained nothing: no step had a usable gradient. {cause}"
        if not self.had_update:
            return "The run trained nothing: the learning rate was 0 at every step. Check it, and `warmup_steps`."
        first, last = self.first_loss, median(self.recent_losses or [0.0])
        if not has_rewards and first is not None and last > max(first + _LOSS_RISE, 1.5 * first):
            growth = f"loss rose from {first:.3g} to {last:.3g}"
        return growth and f"The run seems to have diverged: the {growth}. Lower `learning_rate`."


class DivergenceMonitor:
    """Checks a trainer's losses, gradients and weights on all ranks together, and keeps the run's `health`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.health = trainer, Health()
        self._step_loss: Tensor | float = 0.0  # summed over the micro-batches of the current step
        self._largest_at_start = math.inf

    def reset(self) -> None:
        self.health, self._step_loss, self._largest_at_start = Health(), 0.0, _largest_weight(self.trainer.model)

    def add_loss(self, loss: Tensor) -> None:
        self._step_loss = self._step_loss + loss

    def check_step(self, grad_norm: Tensor | float | None) -> None:
        """Stop before the optimizer's update if the loss or the gradient is not finite on any rank."""
        trainer, loss, self._step_loss = self.trainer, float(self._step_loss), 0.0
        # DeepSpeed reports no norm before its first step.
        losses, norms = zip(*gather_object([(loss, 1.0 if grad_norm is None else float(grad_norm))]), strict=True)
        # In fp16 a gradient overflows now and then, and the loss scaler skips that step.
        for name, values in {"loss": losses, "gradient": () if trainer.args.fp16 else norms}.items():
            for rank, value in enumerate(values):
                if not math.isfinite(value):
                    where = f" on rank {rank}" if len(losses) > 1 else ""
                    self._fail(f"The {name} is not finite ({value}){where} in step {trainer.state.global_step + 1}")
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
        rate = max(1.0 if rate is None else float(rate) for rate in rates)  # Adafactor may choose its own
        self.health.observe(fmean(losses), any(0 < norm < math.inf for norm in norms), rate)

    def check_weights(self) -> None:
        """Call before saving: the step that breaks the weights has a finite loss, and would rotate out a good save."""
        if math.isinf(largest := _largest_weight(self.trainer.model)):
            self._fail(f"The weights are not finite after step {self.trainer.state.global_step}")
        if growth := self._weight_growth(largest, tolerance=10):
            self._fail(f"The {growth}")

    def problem(self) -> str | None:
        growth = self._weight_growth(_largest_weight(self.trainer.model), tolerance=1)
        return self.health.problem(hasattr(self.trainer, "reward_funcs"), growth)

    def _weight_growth(self, largest: float, tolerance: float) -> str | None:
        """Describes growth that no healthy run shows: Adam moves a weight by about the learning rate per step."""
        steps = self.trainer.state.global_step
        if largest - 2 * self._largest_at_start > (2 + 0.02 * steps) * tolerance:
            return f"largest weight grew from {self._largest_at_start:.3g} to {largest:.3g} by step {steps}"
        return None

    def _fail(self, cause: str) -> NoReturn:
        args = self.trainer.args
        precision = ", or train in bf16 or fp32" if args.fp16 else ""
        raise Diverged(
            f"{cause}, so the run has diverged and is stopped. {describe_last_checkpoint(Path(args.output_dir))} "
            f"Lower `learning_rate`{precision}, or look for extreme values in the data, the rewards and the model."
        )


def _largest_weight(model: nn.Module) -> float:
    """The largest magnitude among the trainable weights of all ranks; infinite if one is not finite."""
    shards = (
        getattr(weight.data, "_local_tensor", weight.data) for weight in model.parameters() if weight.requires_grad
    )
    ends = [abs(float(end)) for shard in shards if shard.numel() and not shard.is_meta for end in shard.aminmax()]
    return max(gather_object([max(ends, default=0.0) if all(map(math.isfinite, ends)) else math.inf]))
