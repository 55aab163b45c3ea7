"""The options that `MorphDistillationTrainer` adds to TRL's."""

from dataclasses import dataclass, field, fields

from trl import DistillationConfig

from morph_trl.models.distributed import check_shardable
from morph_trl.trainers.config import MorphArguments
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Kwargs

_MAX_LENGTH, _MAX_TOP_LOGITS = 1024, 1024
_FOR_SAMPLING = (
    *("max_completion_length", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs", "use_vllm"),
    *("cache_implementation", "chat_template_kwargs", "max_tool_calling_iterations", "log_completions"),
)


@dataclass
class MorphDistillationConfig(MorphArguments, DistillationConfig):
    """`DistillationConfig`, with the additions of `MorphSFTConfig`.

    Args:
        teacher_top_logits: Train on the rows' own answers or text, against this many of the teacher's top logits for
            each token. They are computed once, before the student loads, and cached. By default the student samples.
        max_length: With `teacher_top_logits`, the most tokens kept of a row.
        beta: 0 is the forward KL and 1 the reverse. By default 1 as in TRL, but 0 with `teacher_top_logits`.
    """

    teacher_top_logits: int | None = field(
        default=None,
        metadata={"help": "Train on the rows' own answers, against this many cached logits of the teacher a token."},
    )
    max_length: int | None = field(
        default=_MAX_LENGTH, metadata={"help": "With `teacher_top_logits`, the most tokens kept of a row."}
    )
    beta: float | None = field(
        default=None,
        metadata={"help": "0 is the forward KL and 1 the reverse. Default: 1, but 0 with `teacher_top_logits`."},
    )

    own_meaning = ("beta", "temperature")

    @staticmethod
    def unused_fields(settings: Kwargs) -> tuple[str, ...]:
        return ("max_length",) if settings.get("teacher_top_logits") is None else _FOR_SAMPLING

    def __post_init__(self) -> None:
        is_cached, defaults = self.teacher_top_logits is not None, {f.name: f.default for f in fields(self)}
        if self.teacher_top_logits is not None and not 1 <= self.teacher_top_logits <= _MAX_TOP_LOGITS:
            raise MorphError(f"`teacher_top_logits` must be from 1 to {_MAX_TOP_LOGITS}. Try 32.")
        if self.label_smoothing_factor:
            raise MorphError("`label_smoothing_factor` has no effect on distillation, which has no labels.")
        if not self.temperature > 0:
            raise MorphError("`temperature` divides both models' logits, so it must be above 0.")
        for name in self.unused_fields({"teacher_top_logits": self.teacher_top_logits}):
            if getattr(self, name) != defaults[name]:
                raise MorphError(f"`{name}` has no effect {'with' if is_cached else 'without'} `teacher_top_logits`.")
        if self.beta is None:
            self.beta = 0.0 if is_cached else 1.0
        self.teacher_in_fp32 = self.bf16 is False and not self.fp16  # as asked: both may still change for the student
        super().__post_init__()
        if is_cached:
            check_shardable(self, "`teacher_top_logits`")
