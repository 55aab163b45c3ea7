"""KTO (Ethayarajh et al., 2024) on answers labelled good or bad. Besides `MorphTrainer`'s additions, it differs in:

1. The reference is scored once, before training: see `ReferenceTrainer`.
2. Rows are checked and tokenized by `data.prepare`. In a conversation, the label is about the last answer.
3. `max_steps` that end before the data does turn the precomputation off, which would score rows that are never used.
"""

from collections.abc import Sized
from dataclasses import dataclass, field

from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import KTOConfig, KTOTrainer

from morph_trl.data.unpaired import unpaired
from morph_trl.fastpath.head import Head
from morph_trl.feature import Rows
from morph_trl.models.setup import adapter_of
from morph_trl.trainers.reference import ReferenceArguments, ReferenceTrainer
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs

_IMBALANCE = 2  # the paper keeps the two sides' total weights within 4/3 of each other
_COLLAPSED = -3  # a good row's reward, at which the loss's sigmoid has under a fifth of its slope left to raise it
_COLLAPSE = (
    "The good answers have become far less likely, along with the bad ones, and the model may no longer answer. "
    "Raise `desirable_weight` and `beta`, or lower `learning_rate`."
)


@dataclass
class MorphKTOConfig(ReferenceArguments, KTOConfig):
    """`KTOConfig`, with the additions of `MorphDPOConfig`.

    Args:
        shuffle_dataset: Shuffle the training rows once, as TRL does. Every epoch then takes them in that order.
    """

    shuffle_dataset: bool = field(default=True, metadata={"help": "Shuffle the training rows once, before training."})

    def __post_init__(self) -> None:
        super().__post_init__()
        estimates_kl = self.loss_type == "kto"
        if estimates_kl and (self.per_device_train_batch_size < 2 or self.train_sampling_strategy != "sequential"):
            raise MorphError(
                "KTO estimates its KL from neighbouring rows, so it needs a `per_device_train_batch_size` of at least "
                "2 and the sequential `train_sampling_strategy`. `loss_type: apo_zero_unpaired` needs neither."
            )


class MorphKTOTrainer(ReferenceTrainer, KTOTrainer):
    """`KTOTrainer`, with the same arguments.

    It takes a `prompt` and a `completion`, or `messages`, with a `label`; or pairs, which give two rows each. The
    reference is the starting policy, its adapter included.
    """

    method = "kto"
    config_class = MorphKTOConfig

    def _configure(self, init_kwargs: Kwargs) -> None:
        args, train = init_kwargs["args"], init_kwargs.get("train_dataset")
        seen = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if isinstance(train, Sized) and 0 < seen < len(train) and adapter_of(init_kwargs) is not None:
            logger.info("`max_steps` ends before the data does, so the reference is scored at each step.")
            args.precompute_ref_log_probs = False
        super()._configure(init_kwargs)

    def _fused_head(self) -> Head:
        return Head(("log_probs", "entropy", "mean_logits"))

    def _prepare_dataset(
        self, dataset: Rows, processing_class: PreTrainedTokenizerBase, args: KTOConfig, dataset_name: str
    ) -> Rows:
        if self._is_vlm:
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        dataset = self._prepare_rows(unpaired(dataset), processing_class, args, dataset_name)
        if dataset_name == "train" and isinstance(dataset, Dataset):
            self._check_balance(sum(dataset["label"]), len(dataset))
        if dataset_name == "train" and getattr(args, "shuffle_dataset", True):
            dataset = dataset.shuffle(seed=args.seed)  # a stream, within a buffer of 1,000 rows
        if not self.calculate_KL:
            return dataset
        return dataset.map(_with_neighbours, batched=True, batch_size=args.per_device_train_batch_size)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        if self.state.log_history[-1].get("rewards/chosen", 0) < _COLLAPSED:
            self.warn(_COLLAPSE)

    def _check_balance(self, good: int, rows: int) -> None:
        bad = rows - good
        logger.info(f"Labels: {good:,} good, {bad:,} bad.")
        if not (good and bad):
            self.warn(
                f"Every row is labelled {'good. SFT suits that' if good else 'bad, so none shows what to write'}."
            )
        elif not 1 / _IMBALANCE <= good * self.desirable_weight / (bad * self.undesirable_weight) <= _IMBALANCE:
            balanced = bad * self.undesirable_weight / good
            self.warn(
                f"One label outweighs the other. `desirable_weight: {balanced:.2g}` would balance them. Where bad "
                "answers differ from good ones in few tokens, it can take three times that."
            )


def _with_neighbours(batch: dict[str, list]) -> dict[str, list]:
    """TRL estimates the KL on each prompt with the answer of the row before it."""
    return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}
