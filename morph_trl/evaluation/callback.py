"""Run the evaluation of `morph-trl eval` whenever a trainer evaluates."""

from __future__ import annotations

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from morph_trl.evaluation.completions import Decoding
from morph_trl.evaluation.ranks import across_ranks
from morph_trl.evaluation.references import References
from morph_trl.evaluation.results import Evaluation
from morph_trl.evaluation.running import evaluate
from morph_trl.evaluation.selection import limit_rows
from morph_trl.models.distributed import check_shardable
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import unknown
from morph_trl.utils.types import EvalRows


class EvaluationCallback(TrainerCallback):
    """Generate for `rows`, and add `eval_<metric>` to the trainer's metrics and its log.

    Any of the metrics can be the `metric_for_best_model`. The trainer's own, such as `eval_loss` and GRPO's
    `eval_reward`, keep their values.

    Args:
        trainer: The trainer that this callback is added to.
        task: Grades the completions. If None, they are compared with the rows' own answers, which gives
            `eval_exact_match` and `eval_chrf`.
        rows: Held-out rows. Defaults to the task's test split.
        limit: Use only the first `limit` rows.
        samples: Completions per prompt.
        temperature: Defaults to 0 (greedy) for one sample, and to 1 for several.
        max_new_tokens: Defaults to the task's, or with no task to a budget based on the longest answer.
        batch_size: Defaults to the trainer's `per_device_eval_batch_size`.
        seed: The sampling seed. Training's random state is left unchanged.
        template: With no task, the template that the rows are trained in. Defaults to the trainer's.

    Attributes:
        last: The latest evaluation, or None before the first.
        with_loss: With no task, whether it has each row's loss and preference too. The trainer logs its own loss.
        spares_test_split: Whether a run's closing evaluation takes these rows too, in place of the task's test split.
    """

    with_loss = spares_test_split = False

    def __init__(
        self,
        trainer: Trainer,
        task: Task | None = None,
        rows: EvalRows | None = None,
        *,
        limit: int | None = None,
        samples: int = 1,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        template: str | None = None,
    ) -> None:
        check_shardable(trainer.args, "Generating in an evaluation")
        self.trainer = trainer
        template = template or getattr(trainer.args, "template", None)
        self.last: Evaluation | None = None
        self.task: Task
        if task is None:
            self.task = References(rows, trainer.processing_class, template, limit)
            self.rows = self.task.rows()
        else:
            self.task = task
            self.rows = limit_rows(task.rows("test") if rows is None else rows, limit)
        batch_size = trainer.args.per_device_eval_batch_size if batch_size is None else batch_size
        self.decoding = Decoding.of(self.task, samples, temperature, max_new_tokens, batch_size, seed)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Go first, so that callbacks which read the metrics, such as early stopping, find these among them.
        handler = self.trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **kwargs: Any,
    ) -> None:
        model, tokenizer = self.trainer.accelerator.unwrap_model(self.trainer.model), self.trainer.processing_class
        ablations = None if state.global_step >= state.max_steps else "none"  # run them at the last step only
        # Every rank gets all the rows back, so they agree on the best checkpoint.
        with across_ranks(self.trainer.accelerator), self.trainer.accelerator.autocast():
            if not isinstance(self.task, References):
                self.last = evaluate(model, tokenizer, self.task, self.rows, **vars(self.decoding), ablations=ablations)
            elif self.rows or self.with_loss:  # plain text has no prompts, and the trainer gives its loss
                self.last = self.task.evaluate(model, tokenizer, self.decoding, self.with_loss, ablations)
        found = {f"eval_{name}": entry["value"] for name, entry in (self.last.metrics if self.last else {}).items()}
        if added := {name: value for name, value in found.items() if name not in metrics}:
            metrics.update(added)
            self.trainer.log(added)
        best = args.metric_for_best_model
        wanted = best and f"eval_{best.removeprefix('eval_')}"
        # With several evaluation sets this is called for each, and sees only that one's metrics.
        if wanted and wanted not in metrics and not isinstance(self.trainer.eval_dataset, dict):
            raise unknown("metric_for_best_model", wanted, [name for name in metrics if name.startswith("eval_")])
