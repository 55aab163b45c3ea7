"""`ReferenceTrainer`: what DPO and KTO share. The reference is scored once, before training, wherever TRL can do that.

The cache of those scores is keyed on everything that changes them, not only on rows and weights.
"""

from dataclasses import dataclass, field

import torch
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher

from morph_trl.models.common import inference
from morph_trl.models.distributed import cannot_precompute
from morph_trl.models.reference import reference_fingerprint
from morph_trl.models.setup import adapter_of, eval_datasets
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import MorphArguments
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs


@dataclass
class ReferenceArguments(MorphArguments):
    precompute_ref_log_probs: bool = field(
        default=True, metadata={"help": "Score the reference once, before the first step, with one model in memory."}
    )


class ReferenceTrainer(MorphTrainer):
    """The base of a trainer whose TRL parent has `precompute_ref_log_probs`."""

    _precompute_model_hash: str

    def _configure(self, init_kwargs: Kwargs) -> None:
        args, train = init_kwargs["args"], init_kwargs.get("train_dataset")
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
        discount = getattr(self.args, "ld_alpha", None)
        settings = reference_fingerprint(reference, self.args), discount, self.ref_model is None, features
        self._precompute_model_hash = Hasher.hash((weights, repr(settings), self.data_collator))
        try:
            # Scoring draws a random number and a cache hit does not. Both must leave the same RNG state.
            with inference(reference), torch.random.fork_rng(devices=[]):
                return super()._precompute_ref_logps(dataset, name, batch_size)
        finally:
            self._precompute_model_hash = weights
