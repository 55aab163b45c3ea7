"""`morph-trl sweep`: one training stage under every combination of some values, chosen between on validation rows.

Trials run one after another, and each is evaluated after every quarter. One is dropped if it is worse, by more than
noise, than the best finished trial was at that point. Nothing here reads a test split.
"""

import gc
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from morph_trl.checkpointing.folder import contents
from morph_trl.checkpointing.health import Diverged
from morph_trl.checkpointing.identity import changed_settings
from morph_trl.evaluation.callback import EvaluationCallback
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.fastpath.allocator import return_freed_memory
from morph_trl.models.record import read_record, write_record
from morph_trl.models.saved import saved_record
from morph_trl.pipeline.policy import starting_model
from morph_trl.pipeline.ranking import Entry, headline, rank, score, verdict, write_ranking
from morph_trl.pipeline.run_directory import START_MODEL, check_output_dir, input_digests, requested_settings
from morph_trl.pipeline.stage import checked_inputs, run_stage
from morph_trl.stage.options import Stage
from morph_trl.stage.parsing import parse_stage, stage_from_command
from morph_trl.trainers.base import MorphTrainer
from morph_trl.utils.errors import MorphError
from morph_trl.utils.files import lock_folder
from morph_trl.utils.logging import logger, warnings_only
from morph_trl.utils.types import JsonDict

SWEEP = "_sweep.json"
MAX_TRIALS, QUARTERS = 200, 4
# Prefixes of the options that decide the validation rows, on which all trials must be paired, or that a sweep sets.
_FIXED = (
    *("seed", "eval_", "dataset_", "task", "columns", "prompt_pattern", "template", "max_rows"),
    *("output_dir", "resume_"),
)
_NOT_IN_A_SWEEP = (
    *("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"),
    *("push_to_hub", "resume_from_checkpoint"),
)


class _Hopeless(Exception):
    """Ends a trial. The message says why."""


@dataclass
class Trial:
    values: JsonDict
    folder: Path

    def file(self, quarter: int) -> Path:
        """Beside the trial's folder, which is an ordinary run's."""
        return self.folder.with_name("_validation") / f"{self.folder.name}-{quarter}.json"

    def evaluation(self, quarter: int = QUARTERS) -> Evaluation | None:
        return Evaluation.load(self.file(quarter)) if self.file(quarter).is_file() else None


class _Referee(TrainerCallback):
    """Asks for an evaluation after each quarter, saves it, and drops a trial that has fallen behind `leader`."""

    def __init__(self, trial: Trial, leader: Trial | None, metric: str | None) -> None:
        self.trial, self.leader, self.metric = trial, leader, metric

    def attach(self, trainer: MorphTrainer, evaluation: EvaluationCallback | None) -> None:
        if evaluation is None:
            raise MorphError("A sweep needs a `task`, or rows with answers, to tell its trials apart.")
        self.evaluation, evaluation.with_loss, evaluation.spares_test_split = evaluation, True, True
        trainer.add_callback(self)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        before, now = (step * QUARTERS // state.max_steps for step in (state.global_step - 1, state.global_step))
        control.should_evaluate = now > before

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        quarter, own = state.global_step * QUARTERS // state.max_steps, self.evaluation.last
        assert own is not None
        name = headline([own], self.metric)
        own.save(self.trial.file(quarter))
        if quarter < QUARTERS and self.leader and (ahead := self.leader.evaluation(quarter)):
            gap = compare(ahead, own)[name]
            if gap["direction"] != "unclear" and score(own, name) < score(ahead, name):
                raise _Hopeless(
                    f"after {quarter / QUARTERS:.0%}, against {self.leader.folder.name}, {name} is {gap['verdict']}"
                )


class Sweep:
    """Construction checks every trial's settings. `argv` are the flags of the method's own command."""

    def __init__(self, method: str, argv: Sequence[str], values: JsonDict, metric: str | None, keep_all: bool) -> None:
        self.method, self.metric, self.keep_all = method, metric, keep_all
        base = stage_from_command(method, argv)
        typed = {flag[2:].partition("=")[0].replace("-", "_") for flag in argv if flag.startswith("--")}
        for option in filter(base.given.get, _NOT_IN_A_SWEEP):
            if option in typed:
                raise MorphError(f"A sweep decides `{option}` by itself. Remove it.")
            logger.info(f"A sweep decides `{option}` by itself, so the recipe's is not used.")
        if base.args.world_size > 1:
            raise MorphError("A sweep runs in one process. Start it without `accelerate launch`.")
        # A recipe's own `output_dir` is its single run's.
        self.folder = Path(base.args.output_dir if "output_dir" in typed else "output/sweep")
        self.shared = {key: value for key, value in base.given.items() if key not in (*values, *_NOT_IN_A_SWEEP)}
        if not (base.data.eval_data or base.data.eval_fraction):
            self.shared["eval_fraction"] = 0.1
        self.combinations = _combinations(values)
        stages = [self._stage(Trial(own, self.folder)) for own in self.combinations]
        if not any(stage.model.use_peft for stage in stages) and any(key.startswith("lora_") for key in values):
            raise MorphError("LoRA's options have no effect without `--use_peft`, so the trials would be the same.")

    def _stage(self, trial: Trial) -> Stage:
        return parse_stage(self.method, self.shared | trial.values | {"output_dir": str(trial.folder)})

    def run(self) -> JsonDict:
        check_output_dir(self.folder)
        with lock_folder(self.folder):
            record = self._open()
            known = [entry["values"] for entry in record["trials"]]
            record["trials"] += [{"values": own} for own in self.combinations if own not in known]
            write_record(self.folder, record, SWEEP)
            trials = [Trial(own["values"], self.folder / f"trial-{n}") for n, own in enumerate(record["trials"], 1)]
            finished: list[Trial] = []
            for trial, entry in zip(trials, record["trials"], strict=True):
                settled = entry.get("status") in ("finished", "failed", *["dropped"] * (not self.keep_all))
                if trial.values in self.combinations and not settled:
                    logger.info(f"\n== {trial.folder.name} of {len(trials)}: {json.dumps(trial.values)}")
                    entry |= self._train(trial, None if self.keep_all else self._leader(finished))
                    write_record(self.folder, record, SWEEP)
                finished += [trial] * (entry.get("status") == "finished")
            stopped = [
                {"run": str(trial.folder), **entry}
                for trial, entry in zip(trials, record["trials"], strict=True)
                if "status" in entry and trial not in finished
            ]
            return self._conclude(finished, stopped)

    def _open(self) -> JsonDict:
        """The sweep's record. Trials can be added to it, but nothing that they share may change."""
        stage = self._stage(Trial(self.combinations[0], self.folder))
        swept = self.combinations[0]
        settings = {
            key: value for key, value in requested_settings(stage).items() if key in self.shared or key == "method"
        }
        with starting_model(stage), warnings_only():
            digests = input_digests(stage, checked_inputs(stage))
        if "model_name_or_path" in swept:
            del digests[START_MODEL]
        now = {"settings": settings, "digests": digests, "metric": self.metric}
        if not (self.folder / SWEEP).is_file():
            if contents(self.folder):
                raise MorphError(f"{self.folder} already holds something else. Choose another `--output_dir`.")
            return now | {"trials": []}
        saved = read_record(self.folder / SWEEP)
        changes = changed_settings(saved["settings"], settings, saved["settings"].keys() | settings.keys())
        changes += [f"{name} changed" for name, value in digests.items() if saved["digests"].get(name, value) != value]
        if changes := changes + ["--metric changed"] * (saved["metric"] != self.metric):
            raise MorphError(
                f"{self.folder} holds another sweep: {'; '.join(changes)}. Undo that, or choose another `--output_dir`."
            )
        return saved

    def _leader(self, finished: list[Trial]) -> Trial | None:
        entries = self._entries(finished)
        best = rank(entries, self.metric)["best"] if entries else None
        return next((trial for trial in finished if str(trial.folder) == best), None)

    def _entries(self, finished: list[Trial]) -> list[Entry]:
        """Without the peak memory, which is that of all the trials so far."""
        return [
            Entry(str(x.folder), own, x.values, saved_record(x.folder).get("results", {}) | {"peak_memory_gb": None})
            for x in finished
            if (own := x.evaluation())
        ]

    def _train(self, trial: Trial, leader: Trial | None) -> JsonDict:
        try:
            run_stage(self._stage(trial), _Referee(trial, leader, self.metric).attach)
            return {"status": "finished", "reason": None}
        except (_Hopeless, Diverged) as cause:
            status, reason = "dropped" if isinstance(cause, _Hopeless) else "failed", str(cause).splitlines()[0]
        finally:
            gc.collect()  # a trainer and its model refer to each other
            return_freed_memory()
        logger.info(f"{trial.folder.name} is {status}: {reason}")
        return {"status": status, "reason": reason}

    def _conclude(self, finished: list[Trial], stopped: list[JsonDict]) -> JsonDict:
        if not (entries := self._entries(finished)):
            raise MorphError(
                f"No trial finished. The first: {stopped[0]['reason'] if stopped else 'it was not evaluated'}"
            )
        result, report = rank(entries, self.metric), self.folder / "report.html"
        notes = [f"{one['run']} {json.dumps(one['values'])} {one['status']}: {one['reason']}" for one in stopped]
        notes.append("These are validation rows, and choosing on them flatters the best. Evaluate it on a test set.")
        write_ranking(report, "morph-trl sweep", result, notes)
        return result | {"stopped": stopped, "notes": notes, "conclusion": verdict(result), "report": str(report)}


def _combinations(values: JsonDict) -> list[JsonDict]:
    if not values or not all(isinstance(own, list) and own for own in values.values()):
        raise MorphError(
            "--values needs a list for each option, as in '{learning_rate: [1e-4, 1e-3], lora_r: [8, 32]}'."
        )
    if fixed := next((key for key in values if key.startswith(_FIXED) or key in _NOT_IN_A_SWEEP), None):
        raise MorphError(f"`{fixed}` cannot be swept: every trial must be judged on the same validation rows.")
    if (count := prod(map(len, values.values()))) > MAX_TRIALS:
        raise MorphError(f"The values make {count:,} trials, over the limit of {MAX_TRIALS}.")
    found = (dict(zip(values, own, strict=True)) for own in product(*values.values()))
    return list({json.dumps(own): own for own in found}.values())
