"""The training commands' progress bar. It shows a few metrics; the log history and `report_to` get all of them."""

import re

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

SHOWN = {
    "loss": "loss",
    "lm_loss": "answer loss",
    "infonce_loss": "InfoNCE",
    "retrieval_accuracy": "retrieval",
    "mean_token_accuracy": "token accuracy",
    "rewards/accuracies": "preference accuracy",
    "margin": "margin",
    "reward": "reward",
    "completions/mean_length": "length",
    "rewards/none_count": "None rewards",
}
# An evaluation's line repeats the latest of these, so that all are read together.
GRPO_SHOWN = {"reward": "reward", "entropy": "entropy", "frac_reward_zero_std": "flat groups"}
_HIDDEN = re.compile("/|(runtime|per_second|num_tokens|entropy|_std)$")


class Progress(TrainerCallback):
    """Replaces Transformers' `ProgressCallback` and `PrinterCallback`. The caller closes it, also after an error."""

    def __init__(self, title: str, bar: bool) -> None:
        self.title, self.shows_bar = title, bar
        self.bar: tqdm | None = None
        self._latest: dict[str, float] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.is_world_process_zero:
            steps = {"initial": state.global_step, "total": state.max_steps}
            self.bar = tqdm(desc=self.title, unit="step", dynamic_ncols=True, disable=not self.shows_bar, **steps)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        self._latest |= {key: logs[key] for key in GRPO_SHOWN if "reward" in logs and key in logs}
        held_out = {key: key for key in logs if key.startswith("eval_") and not _HIDDEN.search(key)}
        names = SHOWN | (GRPO_SHOWN if self._latest else {}) | held_out
        values = self._latest | logs if held_out else logs
        shown = [f"{name} {values[key]:.4g}" for key, name in names.items() if values.get(key) is not None]
        if self.bar is not None and shown and "train_loss" not in logs:
            self.bar.write(f"step {state.global_step}: {', '.join(shown)}")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
