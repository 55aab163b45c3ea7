"""`morph-trl eval`: generate and score, or compare two models."""

import argparse
from dataclasses import fields
from os.path import expanduser
from typing import TYPE_CHECKING

from morph_trl.cli.flags import (
    add_beams_flag,
    add_job_flag,
    add_model_flags,
    add_reading_flags,
    add_task_flags,
    add_tool_flags,
    other_flag_given,
    parse_with_data,
    reading_options,
    task_options,
)
from morph_trl.cli.output import emit
from morph_trl.cli.tables import show_evaluation
from morph_trl.data.job import TABLE_TASKS
from morph_trl.evaluation.ranks import across_ranks
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict

if TYPE_CHECKING:
    from morph_trl.pipeline.evaluate import EvalRequest

DATA_HELP = "held-out rows: files, a folder or a Hub id"
# With --task, only classification and extraction take some of these.
WITHOUT_TASK = (
    *("split", "dataset_config", "columns", "prompt_pattern", "encoding", "skip_broken"),
    *("template", "skip_base", "reward_funcs", "ignore_job"),
)
_WITH_BENCHMARK = (
    *("model", "second", "benchmark", "limit", "batch_size", "seed", "metric", "skip_base", "skip_drift"),
    *("dtype", "load_in_4bit", "trust_remote_code", "output", "json"),
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl eval",
        description="Generate and score, with 95% intervals, beside the model that MODEL was trained from. The task "
        "that MODEL remembers grades, or --task. With neither, the answers in --data give loss, exact match and chrF.",
    )
    model = parser.add_argument("model", metavar="MODEL", type=expanduser, help="a folder or a Hub id")
    second = parser.add_argument(
        "second", metavar="MODEL2", type=expanduser, nargs="?", help="also evaluate this, and give MODEL2 minus MODEL"
    )
    add_task_flags(parser, required=False)
    parser.add_argument(
        "--benchmark",
        metavar="NAME",
        type=expanduser,
        help="a task or group of lm-evaluation-harness, or its YAML file",
    )
    add_evaluation_flags(parser)
    parser.add_argument(
        "--ablations",
        nargs="+",
        metavar="HOW",
        help="evaluate a latent model again for each: zero, swap, or a number of latents; or none "
        "(default: zero, swap, and half as many)",
    )
    parser.add_argument(
        "--skip_drift", action="store_true", help="do not measure the drift from the first model on general prompts"
    )
    judging = parser.add_argument_group("a win rate against the first model")
    judging.add_argument("--judge_model", metavar="MODEL", type=expanduser, help="a chat model, or its name at the URL")
    judging.add_argument("--judge_url", metavar="URL", help="an OpenAI-compatible endpoint; its key is JUDGE_API_KEY")
    judging.add_argument(
        "--judge_rubric", metavar="TEXT", help="what makes an answer better (default: correct and clear)"
    )
    own = add_reference_flags(parser)
    own.add_argument("--skip_base", action="store_true", help="do not evaluate the model that MODEL was trained from")
    args = parse_with_data(parser, argv, [model, second], DATA_HELP)
    if args.benchmark and (name := other_flag_given(parser, args, _WITH_BENCHMARK)):
        raise MorphError(f"--{name} has no effect with --benchmark. Leave it out.")
    emit(lambda: _run(args), show_evaluation, args.json)
    return 0


def add_evaluation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FILE", type=expanduser, help="write every row, with its completion and score, as JSONL"
    )
    parser.add_argument("--metric", metavar="NAME", help="the headline metric, on which the comparison concludes")
    add_model_flags(parser, samples=1)
    add_beams_flag(parser)
    add_tool_flags(parser)
    parser.add_argument(
        "--verifier",
        metavar="MODEL",
        type=expanduser,
        help="with --task: pick the best sample by this model's verifier, not MODEL's",
    )
    parser.add_argument(
        "--held_out", action="store_true", help="use only the questions that `eval_fraction` kept out of training"
    )


def add_reference_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    own = parser.add_argument_group("with no --task, or with classification or extraction")
    own.add_argument("--split", help="the split of a Hub dataset or a folder (default: test)")
    add_reading_flags(own)
    own.add_argument("--template", help="as in training (default: none after training on raw strings, else auto)")
    own.add_argument(
        "--reward_funcs", nargs="+", action="extend", metavar="NAME", help="grade by these, as in GRPO, not by answers"
    )
    add_job_flag(own)
    return own


@across_ranks()
def _run(args: argparse.Namespace) -> JsonDict:
    request = eval_request(args, [name for name in (args.model, args.second) if name])

    from morph_trl.pipeline.evaluate import evaluate_saved

    return evaluate_saved(request)


def eval_request(args: argparse.Namespace, models: list[str]) -> "EvalRequest":
    """From those of `eval`'s flags that `args` has."""
    for flag in WITHOUT_TASK if args.task and args.task not in TABLE_TASKS else ():
        if getattr(args, flag, None):
            raise MorphError(f"--{flag} has no effect with --task. Leave it out.")

    from morph_trl.pipeline.evaluate import EvalRequest

    options = task_options(args.task_options, test_data=args.data)
    given: JsonDict = vars(args) | {"models": models, "task_options": options, "reading": reading_options(args)}
    return EvalRequest(**{option.name: given[option.name] for option in fields(EvalRequest) if option.name in given})
