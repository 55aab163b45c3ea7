"""Whether sampling gives GRPO or mining anything to learn from, judged on a few prompts before they start."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from morph_trl.utils.logging import logger

CHECKED_PROMPTS = 16
_TOO_FEW = 1 / 8  # of the groups. At this share or below, nearly all sampling is wasted
_MOSTLY = 0.5


@dataclass(frozen=True)
class Signal:
    """The rewards of a few prompts' samples. A mean is None if nothing was judged.

    Args:
        prompts: How many were sampled.
        samples: Completions per prompt.
        greedy: The mean reward of greedy decoding.
        mean: The mean reward of a sample.
        best: The mean of each prompt's best reward, which is pass@k if `binary`.
        binary: Whether every reward was 0 or 1.
        unequal: The share of prompts whose samples differ in reward.
        cut_off: The share of samples that reached the token limit.
        unjudged: The share of samples whose reward was None.
    """

    prompts: int
    samples: int
    greedy: float | None
    mean: float | None
    best: float | None
    binary: bool
    unequal: float
    cut_off: float
    unjudged: float

    @classmethod
    def of(cls, groups: Sequence[Sequence[float | None]], greedy: Sequence[float | None], cut_off: float) -> "Signal":
        judged = [[reward for reward in group if reward is not None] for group in groups]
        rewards = [reward for group in judged for reward in group]
        return cls(
            prompts=len(groups),
            samples=len(groups[0]),
            greedy=_mean([reward for reward in greedy if reward is not None]),
            mean=_mean(rewards),
            best=_mean([max(group) for group in judged if group]),
            binary=set(rewards) <= {0, 1},
            unequal=fmean(len(set(group)) > 1 for group in judged),
            cut_off=cut_off,
            unjudged=1 - len(rewards) / sum(map(len, groups)),
        )

    def summary(self) -> str:
        best = f"pass@{self.samples}" if self.binary else f"best of {self.samples}"
        means = {"greedy": self.greedy, "sampled": self.mean, best: self.best}
        scores = ", ".join(f"{name} {value:.2f}" for name, value in means.items() if value is not None)
        unjudged = f", {self.unjudged:.0%} not judged" if self.unjudged else ""
        return (
            f"Checked {self.prompts} prompts: {scores or 'no reward'}. {self.unequal:.0%} of the groups have unequal "
            f"rewards; {self.cut_off:.0%} of the samples are cut off{unjudged}."
        )

    def problem(self, length_option: str, needs_contrast: bool = True) -> str | None:
        """Why there is little to learn from and what to do, or None if there is enough.

        Args:
            length_option: The option that limits a completion's length.
            needs_contrast: False where right samples are enough, as for SFT.
        """
        usable = self.unequal if needs_contrast else self.best or 0.0
        if usable > _TOO_FEW:
            return None
        if self.mean is None or self.unjudged > _MOSTLY:
            advice = "Most rewards are None. Check the gold answers, or that the judge's replies can be read."
        elif self.binary and self.mean > _MOSTLY:
            advice = "The model solves these prompts already. Use harder rows."
        elif self.cut_off > _MOSTLY:
            advice = f"Most samples are cut off. Raise `{length_option}`, or teach the model to stop with a short SFT."
        elif self.binary:
            advice = (
                "The model seldom samples a right answer. Start with a short SFT on 64 to 128 rows, or use easier "
                "rows, a larger model or a reward with partial credit."
            )
        else:
            advice = "The reward does not tell a prompt's samples apart. Grade more finely, or raise `temperature`."
        found = "samples with unequal rewards" if needs_contrast else "a right sample"
        count = f"{round(usable * self.prompts)} of {self.prompts} prompts had {found}"
        return f"There is {'little' if usable else 'nothing'} to learn from: {count}. {advice}"

    def log(self, length_option: str, needs_contrast: bool = True) -> list[str]:
        """Log the summary and any problem. Returns the warnings."""
        logger.info(self.summary())
        if problem := self.problem(length_option, needs_contrast):
            logger.warning(problem)
        return [problem] if problem else []


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
