"""GSM8K: grade-school word problems (Cobbe et al. 2021). The gold answer follows `####`."""

from collections.abc import Iterable
from dataclasses import dataclass

from morph_trl.tasks.base import Row
from morph_trl.tasks.questions import QuestionTask


@dataclass(kw_only=True, eq=False)
class GSM8K(QuestionTask):
    name = "gsm8k"
    max_new_tokens = 384

    def default_records(self, split: str) -> Iterable[Row]:
        return self.read("openai/gsm8k", config="main", split=split)
