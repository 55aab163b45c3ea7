"""`--dry_run`: a run's peak memory and time, predicted from a few real steps. Nothing is written to `output_dir`.

The first step warms up. The next two are for the memory: the lightest batch that the run is likely to meet, whose
activations a CPU's allocator keeps, and then the heaviest, with the longest row. The others each take rows of every
length, for the time.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from morph_trl.data.prepare import prepare
from morph_trl.evaluation.baselines import with_baselines
from morph_trl.models.common import inference
from morph_trl.models.hardware import free_memory, oom_advice, peak_memory, use_all_cores
from morph_trl.models.memory_advice import STARTUP_ADVICE, training_advice
from morph_trl.pipeline.inputs import limit_held_out
from morph_trl.pipeline.job import TEST_ROWS, evaluate_job, table_task
from morph_trl.pipeline.policy import starting_model
from morph_trl.pipeline.progress import Progress
from morph_trl.pipeline.run_directory import check_output_dir
from morph_trl.pipeline.stage import add_evaluation, build_trainer, checked_inputs
from morph_trl.pipeline.validation import generates_in_training
from morph_trl.stage.hooks import Inputs
from morph_trl.stage.options import Stage
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import prompts_per_generation
from morph_trl.utils.logging import logger, without_warnings
from morph_trl.utils.types import JsonDict

_UNTIMED_ROUNDS, _TIMED_ROUNDS, _ENOUGH_ROUNDS, _ENOUGH_SECONDS = 3, 8, 3, 20
_EVAL_ROWS = 32
_TIGHT = 0.85  # of the available memory


@dataclass
class RunSize:
    """A run as rounds. A round is one optimizer step, or for GRPO the steps that share one generation.

    Args:
        rows: The rows or prompts of one round, over all ranks.
        fill: The mean share of those that a round has. An epoch's last batch may be short.
    """

    steps: int
    epochs: float
    rows: int
    steps_per_round: float = 1
    fill: float = 1

    @classmethod
    def of(cls, stage: Stage, lengths: np.ndarray) -> "RunSize":
        """`lengths` are the tokens of each row that will be trained on."""
        args, count, accumulation = stage.args, len(lengths), stage.args.gradient_accumulation_steps
        rows, per_round, fill = args.train_batch_size * accumulation * args.world_size, 1.0, 1.0
        if hasattr(args, "max_completion_length"):  # such trainers drop an epoch's short last batch
            rows = prompts_per_generation(args)
            generation = getattr(args, "steps_per_generation", accumulation) * getattr(args, "num_iterations", 1)
            per_round = generation / accumulation
            per_epoch = math.ceil(count // rows * per_round)
        else:
            if getattr(args, "packing", False):
                rows = math.ceil(rows * args.max_length / lengths.mean())
            per_epoch = max(count // rows if args.dataloader_drop_last else math.ceil(count / rows), 1)
            rows = min(rows, count)
            fill = min(count / (per_epoch * rows), 1)
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        return cls(steps, steps / max(per_epoch, 1), rows, per_round, fill)

    def occasions(self, strategy: str, every: float) -> int:
        """How often the run evaluates or saves under `strategy`."""
        if strategy == "steps":
            return math.ceil(self.steps / (math.ceil(self.steps * every) if every < 1 else every))
        return math.ceil(self.epochs) if strategy == "epoch" else 0


def probe_rows(lengths: np.ndarray, size: RunSize, seed: int) -> np.ndarray:
    """The indices of each round's rows [rounds, rows]: a typical one, the lightest, the heaviest, then typical ones."""
    rng, order, width = np.random.default_rng(seed), np.argsort(lengths, kind="stable"), size.rows
    rounds = max(min(math.ceil(size.steps / size.steps_per_round), len(order) // width), 1)
    batches = rng.permutation(len(order))[: rounds * width].reshape(rounds, -1)
    totals = lengths[batches].sum(1)
    lightest, heaviest = batches[totals.argmin()], batches[totals.argmax()].copy()
    if order[-1] not in heaviest:
        heaviest[lengths[heaviest].argmax()] = order[-1]
    # One row from each of as many strata as a round has rows.
    typical = np.stack([rng.choice(stratum, 1 + _TIMED_ROUNDS) for stratum in np.array_split(order, width)], 1)
    return np.stack([typical[0], lightest, heaviest, *typical[1:]])


class _Stopwatch(TrainerCallback):
    """Notes when each step ends, and stops once enough rounds are timed."""

    def __init__(self, steps_per_round: int) -> None:
        self.steps_per_round, self.ends = steps_per_round, list[float]()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.ends = [time.perf_counter()]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.steps_per_round:
            return
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        timed = np.diff(self.ends)[_UNTIMED_ROUNDS:]
        if args.world_size == 1 and len(timed) >= _ENOUGH_ROUNDS and timed.sum() > _ENOUGH_SECONDS:
            control.should_training_stop = True


def dry_run(stage: Stage) -> JsonDict:
    """Make every check of a real run, and predict its `steps`, `seconds` and `peak_memory_gb`."""
    use_all_cores()
    check_output_dir(Path(stage.args.output_dir))
    args, start = stage.args, time.perf_counter()
    with starting_model(stage), TemporaryDirectory() as folder:
        inputs = checked_inputs(stage)
        limit_held_out(stage, inputs)
        for work in inputs.unmeasured:
            logger.warning(f"The estimates leave out {work}.")
        available = free_memory(args.device) + (0 if args.device.type == "cuda" else psutil.Process().memory_info().rss)
        size, probe, weights = _plan_probe(stage, inputs)
        evaluations: float = size.occasions(args.eval_strategy, args.eval_steps or 1)
        saves = 1 + size.occasions(args.save_strategy, args.save_steps)
        if isinstance(held_out := inputs.held_out, Dataset):
            inputs.held_out = held_out.select(np.unique(np.linspace(0, len(held_out) - 1, _EVAL_ROWS).astype(int)))
            evaluations *= len(held_out) / len(inputs.held_out)
        stopwatch = _Stopwatch(math.ceil(size.steps_per_round))
        _configure_probe(args, folder, stopwatch.steps_per_round * (_UNTIMED_ROUNDS + _TIMED_ROUNDS))
        with _failing_before_the_machine_does(args.device), oom_advice(STARTUP_ADVICE):
            trainer = _probe_trainer(stage, inputs, probe)
            trainer.add_callback(stopwatch)
            logger.info("Dry run: measuring a few steps.")
            trainer.train()
            seconds = _training_seconds(stopwatch, size, weights, start)
            with without_warnings():
                seconds += _other_seconds(trainer, stage, inputs, size, weights, evaluations, saves)
        budget = trainer.fast_path.budget if trainer.fast_path else None
    peak = peak_memory(args.device)
    logger.info("Dry run: nothing was trained or written.")
    return {
        "steps": size.steps,
        "peak_memory_gb": round(peak / 1e9, 2),
        "seconds": round(seconds, 1),
        "available_memory_gb": round(available / 1e9, 2),
        "advice": training_advice(args, trainer.length_option, budget) if peak > _TIGHT * available else [],
    }


def _plan_probe(stage: Stage, inputs: Inputs) -> tuple[RunSize, np.ndarray | None, np.ndarray]:
    """The run's size, the indices of the rows to measure on, and each round's work against the mean."""
    _, summary = prepare(inputs.train, inputs.tokenizer, stage.method, inputs.settings)
    lengths = summary.sizes
    size = RunSize.of(stage, lengths)
    if not isinstance(inputs.train, Dataset):
        logger.info("A stream's longest rows are not known, so its first ones are measured.")
        return size, None, np.ones(_UNTIMED_ROUNDS + _TIMED_ROUNDS)
    rounds = probe_rows(lengths, size, stage.args.seed)
    if stage.method.generates:  # the completions take most of the time, and a step may have several generations
        return size, rounds.repeat(math.ceil(1 / size.steps_per_round), 0).ravel(), np.ones(len(rounds))
    return size, summary.indices[rounds.ravel()], lengths[rounds].mean(1) / lengths.mean()


def _probe_trainer(stage: Stage, inputs: Inputs, probe: np.ndarray | None) -> MorphTrainer:
    """GRPO checks its reward signal on the whole data first. DPO must not score the reference on all of it."""
    if probe is not None and not stage.method.generates:
        inputs.train = inputs.train.select(probe)
    trainer = build_trainer(stage, inputs, Progress("", bar=False))
    if stage.method.uses_rewards:
        trainer.check_signal()
        trainer.args.check_prompts = 0
    if probe is not None and stage.method.generates:
        trainer.train_dataset = trainer.train_dataset.select(probe)
    return trainer


def _configure_probe(args: TrainingArguments, folder: str, steps: int) -> None:
    args.output_dir, args.push_to_hub, args.report_to, args.resume_from_checkpoint = folder, False, [], None
    args.max_steps, args.train_sampling_strategy, args.shuffle_dataset = steps, "sequential", False
    args.eval_strategy = args.save_strategy = args.logging_strategy = "no"
    args.load_best_model_at_end = args.eval_on_start = False


def _training_seconds(stopwatch: _Stopwatch, size: RunSize, weights: np.ndarray, start: float) -> float:
    """From `start` to the run's last step."""
    durations = np.diff(stopwatch.ends)
    per_round = durations[_UNTIMED_ROUNDS:].sum() / weights[_UNTIMED_ROUNDS : len(durations)].sum()
    warming = max(durations[0] - per_round * weights[0], 0)
    return stopwatch.ends[0] - start + warming + per_round * size.fill * size.steps / stopwatch.steps_per_round


def _other_seconds(
    trainer: MorphTrainer,
    stage: Stage,
    inputs: Inputs,
    size: RunSize,
    weights: np.ndarray,
    evaluations: float,
    saves: int,
) -> float:
    """Saving, evaluating, and DPO's reference pass. `evaluations` counts passes over the probe's held-out rows."""
    seconds = saves * _timed(trainer.save_model)
    if evaluations and isinstance(inputs.held_out, Dataset):
        add_evaluation(trainer, stage, inputs)
        seconds += evaluations * _timed(trainer.evaluate)
    if (task := table_task(stage)) and generates_in_training(stage) and (count := len(task.rows("test"))):
        start, result = time.perf_counter(), evaluate_job(trainer, stage, 2 * _EVAL_ROWS)
        if result:
            seconds += (time.perf_counter() - start) * min(count, TEST_ROWS) / result.n
            seconds += _timed(lambda: with_baselines(task, result))
    if getattr(stage.args, "precompute_ref_log_probs", False):
        rows = trainer.train_dataset.select(range(min(stage.args.train_batch_size, len(trainer.train_dataset))))
        batch = {name: value.to(stage.args.device) for name, value in trainer.data_collator(list(rows)).items()}
        with inference(trainer.model):
            per_row = _timed(lambda: trainer.compute_ref_log_probs(trainer.model, batch)) / len(rows) / weights[0]
        rows_of_run = size.rows * size.fill * size.steps / size.epochs
        seconds += per_row * (rows_of_run - len(trainer.train_dataset)) / stage.args.world_size
    return seconds


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def _failing_before_the_machine_does(device: torch.device) -> Iterator[None]:
    """Linux kills a process that outgrows the memory. Under a limit, the allocation fails, and we can give advice."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + free_memory(device)
    resource.setrlimit(resource.RLIMIT_DATA, (limit if before[0] < 0 else min(limit, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
