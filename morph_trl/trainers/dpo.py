"""Direct preference optimization (Rafailov et al., 2023). Besides `MorphTrainer`'s additions, it differs from TRL in:

1. The reference is scored once, before training: see `ReferenceTrainer`.
2. Pairs are checked and tokenized by `data.prepare`.
3. Two metrics: `margin` is new, and `rewards/accuracies` ignores rounding noise.
4. It warns when the chosen responses' likelihood collapses.
"""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer

from morph_trl.fastpath.head import Head
from morph_trl.feature import Loss, Rows
from morph_trl.trainers.collapse import CollapseMonitor
from morph_trl.trainers.reference import ReferenceArguments, ReferenceTrainer
from morph_trl.utils.types import Kwargs

_ROUNDING = 5e-7  # the relative error of a log-probability in fp32


@dataclass
class MorphDPOConfig(ReferenceArguments, DPOConfig):
    """`DPOConfig`, with the additions of `MorphSFTConfig`.

    Args:
        precompute_ref_log_probs: As in TRL, but on by default. Where it cannot work it turns off, with a warning.
    """


class MorphDPOTrainer(ReferenceTrainer, DPOTrainer):
    """`DPOTrainer`, with the same arguments.

    The reference is the starting policy, its adapter included. Besides TRL's metrics it logs `margin`: the log-ratio
    of the chosen response minus that of the rejected one, not scaled by beta.
    """

    method = "dpo"
    config_class = MorphDPOConfig

    def _configure(self, init_kwargs: Kwargs) -> None:
        super()._configure(init_kwargs)
        self._collapse = CollapseMonitor()

    def _prepare_dataset(
        self, dataset: Rows, processing_class: PreTrainedTokenizerBase, args: DPOConfig, dataset_name: str
    ) -> Rows:
        if self._is_vlm:
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        if "chosen_ids" in (dataset.column_names or ()) and "chosen" not in dataset.column_names:  # tokenized already
            return self._finish_rows(dataset)
        return self._prepare_rows(dataset, processing_class, args, dataset_name)

    def _fused_head(self) -> Head:
        weighting = ("log_sum_sq_probs",) if self.use_weighting else ()
        return Head(("log_probs", "entropy", "mean_logits", "is_top1", *weighting))

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool) -> Loss:
        result, metrics = super()._compute_loss(model, inputs, return_outputs), self.running_metrics
        # While the policy equals the reference, every pair is a tie. The fast path batched the two differently,
        # though, so the accuracy would count the signs of rounding errors.
        sides = [(metrics[f"rewards/{side}"][-1], metrics[f"logps/{side}"][-1]) for side in ("chosen", "rejected")]
        if self.fast_path and all(abs(reward) <= _ROUNDING * self.beta * abs(logp) for reward, logp in sides):
            metrics["rewards/accuracies"][-1] = 0.0
        (reward, logp), has_sft_loss = sides[0], "sft" in self.loss_types
        if model.training and self.beta and (warning := self._collapse.observe(logp, reward / self.beta, has_sft_loss)):
            self.warn(warning)
        return result

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self.running_metrics
        if self.beta and "rewards/margins" in metrics:
            metrics["margin"] = [margin / self.beta for margin in metrics["rewards/margins"]]
        super().log(logs, start_time)
