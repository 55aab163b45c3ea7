"""Direct preference optimization (Rafailov et al., 2023). Besides `MorphTrainer`'s additions, it differs from TRL in:

1. The reference is scored once, before training, wherever TRL can do that.
2. The cache of those scores is keyed on everything that changes them, not only on rows and weights.
3. Pairs are checked and tokenized by `data.prepare`.
4. Two metrics: `margin` is new, and `rewards/accuracies` ignores rounding noise.
5. It warns when the chosen responses' likelihood collapses.
"""

from dataclasses import dataclass, field

import torch
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer

from morph_trl.fastpath.head import Head
from morph_trl.feature import Loss, Rows
from morph_trl.models.common import inference
from morph_trl.models.distributed import cannot_precompute
from morph_trl.models.reference import reference_fingerprint
from morph_trl.models.setup import adapter_of, eval_datasets
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.collapse import CollapseMonitor
from morph_trl.trainers.config import MorphArguments
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs

_ROUNDING = 5e-7  # the relative error of a log-probability in fp32


@dataclass
class MorphDPOConfig(MorphArguments, DPOConfig):
    """`DPOConfig`, with the additions of `MorphSFTConfig`.

    Args:
        precompute_ref_log_probs: As in TRL, but on by default. Where it cannot work it turns off, with a warning.
    """

    precompute_ref_log_probs: bool = field(
        default=True, metadata={"help": "Score the reference once, before the first step, with one model in memory."}
    )


class MorphDPOTrainer(MorphTrainer, DPOTrainer):
    """`DPOTrainer`, with the same arguments.

    The reference is the starting policy, its adapter included. Besides TRL's metrics it logs `margin`: the log-ratio
    of the chosen response minus that of the rejected one, not scaled by beta.
    """

    method = "dpo"
    config_class = MorphDPOConfig
    _precompute_model_hash: str

    def _configure(self, init_kwargs: Kwargs) -> None:
        args, train = init_kwargs["args"], init_kwargs.get("train_dataset")
        self._collapse = CollapseMonitor()
        reason: str | None
        if any(isinstance(dataset, IterableDataset) for dataset in (train, *eval_datasets(init_kwargs))):
            reason = "the data is streamed"
        elif args.sync_ref_model:
            reason = "`sync_ref_model` moves the reference"
        elif {"image", "images"}.intersection(getattr(train, "column_names", None) or ()):
            reason = "the data has images"
        else:
            reason = cannot_precompute(args, adapter_of(init_kwargs) is not None)
        if reason and args.precompute_ref_log_probs:
            args.precompute_ref_log_probs = False
            logger.warning(f"`precompute_ref_log_probs` is off, because {reason}: each step scores the reference.")

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        self._prepare_models()  # TRL calls this from its constructor, before ours has finished
        weights, reference = self._precompute_model_hash, self.ref_model or self.model
        features = [found for feature in self.features if (found := feature.fingerprint(reference))]
        settings = reference_fingerprint(reference, self.args), self.args.ld_alpha, self.ref_model is None, features
        self._precompute_model_hash = Hasher.hash((weights, repr(settings), self.data_collator))
        try:
            # Scoring draws a random number and a cache hit does not. Both must leave the same RNG state.
            with inference(reference), torch.random.fork_rng(devices=[]):
                return super()._precompute_ref_logps(dataset, name, batch_size)
        finally:
            self._precompute_model_hash = weights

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
            self.warnings.append(warning)
            logger.warning(warning)
        return result

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self.running_metrics
        if self.beta and "rewards/margins" in metrics:
            metrics["margin"] = [margin / self.beta for margin in metrics["rewards/margins"]]
        super().log(logs, start_time)
