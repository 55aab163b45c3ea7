"""`morph-trl mine`: sample, score, and write preference pairs, SFT rows or labelled answers."""

import argparse
from os.path import expanduser

from morph_trl.cli.flags import (
    add_model_flags,
    add_reading_flags,
    add_task_flags,
    parse_with_data,
    reading_options,
    task_options,
)
from morph_trl.cli.output import emit
from morph_trl.evaluation.files import check_output
from morph_trl.evaluation.journal import COUNTS, FORMATS
from morph_trl.evaluation.ranks import across_ranks
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict

_SAMPLES = 8
_WITHOUT_TASK = ("url", "dataset_config", "columns", "prompt_pattern", "encoding", "skip_broken")
_FLAGS = (
    *("samples", "limit", "sample", "min_gap", "format", "temperature", "max_new_tokens", "batch_size", "seed"),
    *("keep_unfinished", "dry_run", "dtype", "load_in_4bit", "trust_remote_code"),
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl mine",
        description="Sample a task's training prompts, and write the best against the worst as DPO pairs, the "
        "correct completions as SFT rows, or all of them, labelled, for a verifier. "
        "With no task, MODEL is a teacher, and its answers to the prompts in --data become SFT rows. "
        "After an interruption, the same command continues.",
    )
    model = parser.add_argument("model", metavar="MODEL", type=expanduser, help="a folder or a Hub id")
    add_task_flags(parser, required=False)
    parser.add_argument("--output", metavar="FILE", type=expanduser, required=True, help="the JSONL file to write")
    parser.add_argument("--format", choices=FORMATS, help="default: dpo; with no task, sft")
    parser.add_argument("--min_gap", type=float, default=0.0, help="smallest reward gap of a pair (default: any)")
    parser.add_argument("--keep_unfinished", action="store_true", help="let a cut-off completion be a good answer")
    parser.add_argument("--dry_run", action="store_true", help="check a few prompts for a signal, and write nothing")
    add_model_flags(parser, samples=_SAMPLES)
    own = parser.add_argument_group("with no --task, where --samples is 1 by default")
    own.add_argument("--url", help="an OpenAI-compatible endpoint that has MODEL; its key is TEACHER_API_KEY")
    add_reading_flags(own)
    parser.set_defaults(samples=None)
    args = parse_with_data(parser, argv, [model], "the task's training source, or the prompts: files or a Hub id")
    args.samples = (_SAMPLES if args.task else 1) if args.samples is None else args.samples
    args.format = args.format or ("dpo" if args.task else "sft")
    emit(lambda: _run(args), _show, args.json)
    return 0


@across_ranks()
def _run(args: argparse.Namespace) -> JsonDict:
    options = task_options(args.task_options, data=args.data)
    check_output(args.output, [options.get("data"), options.get("test_data")])
    if not (args.task or args.data):
        raise MorphError("Say what to answer: --task NAME, or --data FILE with prompts.")
    if flag := next((name for name in (_WITHOUT_TASK if args.task else ["task_options"]) if getattr(args, name)), None):
        raise MorphError(f"--{flag} has no effect {'with' if args.task else 'without'} --task. Leave it out.")
    settings = {key: vars(args)[key] for key in _FLAGS}
    if not args.task:
        from morph_trl.pipeline.teach import teach

        return teach(args.model, args.url, args.data, reading_options(args), args.output, **settings)

    from morph_trl.pipeline.evaluate import mine_saved
    from morph_trl.tasks import get_task

    return mine_saved(args.model, get_task(args.task, **options), args.output, **settings)


def _show(result: JsonDict) -> None:
    if "written" not in result:
        print("Dry run: nothing was written.")
        return
    print(result["output"])
    for name, meaning in COUNTS.items():
        if result[name] or name == "written":
            print(f"{result[name]:>9,}  {meaning}")
