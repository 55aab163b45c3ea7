"""Flags that several commands share, and the parsing of their values."""

import argparse
from os.path import expanduser

from morph_trl.stage.recipes import read_columns, read_mapping
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict


def add_task_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--task", required=required, help="a bundled task's name, or module:name")
    parser.add_argument("--task_options", metavar="MAPPING", help="the task's options in JSON or YAML, as '{k: 4}'")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_model_flags(parser: argparse.ArgumentParser, samples: int) -> None:
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--sample", type=int, metavar="N", help="use only N prompts, drawn with --seed")
    parser.add_argument("--samples", type=int, default=samples, help=f"completions a prompt (default: {samples})")
    parser.add_argument("--temperature", type=float, help="default: 0 (greedy) for one sample, 1 for several")
    parser.add_argument("--max_new_tokens", type=int, help="default: the task's")
    parser.add_argument(
        "--batch_size", type=int, default=64, help="most completions at once; fewer if memory is short (default: 64)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling; the data's seed is a task option")
    add_loading_flags(parser)


def add_tool_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tools",
        nargs="+",
        action="extend",
        metavar="TOOL",
        help="the functions that the model may call: calculator, module:name, or none (default: the calculator, "
        "if the model or the rows have it)",
    )
    parser.add_argument("--max_tool_calls", type=int, metavar="N", help="for one answer (default: 10)")


def add_beams_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num_beams", type=int, default=1, metavar="N", help="above 1, beam search in place of greedy")


def add_job_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--ignore_job",
        action="store_true",
        help="do not use the task, labels, schema and prompt that the model remembers",
    )


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the weights and the computation (default: by the device and the model)",
    )
    parser.add_argument("--load_in_4bit", action="store_true", default=None, help="load the base weights in NF4")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that the model comes with")


def add_stored_dtype_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: as stored; for an adapter, by the device"
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that the model comes with")


def add_reading_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--dataset_config", metavar="NAME", help="the configuration of a Hub dataset")
    group.add_argument("--columns", metavar="MAPPING", help="our names to the data's: '{prompt: en, completion: vi}'")
    group.add_argument("--prompt_pattern", metavar="TEXT", help="build the prompt from columns: 'Classify: {text}'")
    group.add_argument("--encoding", help="of text files, in place of the one detected")
    group.add_argument("--skip_broken", action="store_true", help="count broken rows as left out, not as errors")


def reading_options(args: argparse.Namespace, text_field: str = "text") -> JsonDict:
    """The reading flags, as `read_dataset` takes them."""
    return {
        "config": args.dataset_config,
        "columns": read_columns(args.columns, text_field, args.prompt_pattern),
        "encoding": args.encoding,
        "skip_broken": args.skip_broken,
    }


def other_flag_given(parser: argparse.ArgumentParser, args: argparse.Namespace, allowed: tuple[str, ...]) -> str | None:
    """The first argument that is not among `allowed` and differs from its default."""
    given = (name for name, value in vars(args).items() if value != parser.get_default(name))
    return next((name for name in given if name not in allowed), None)


def parse_with_data(
    parser: argparse.ArgumentParser, argv: list[str], models: list[argparse.Action], data_help: str
) -> argparse.Namespace:
    """Add `--data` and parse. Its value is a string for one source, and a list for several."""
    parser.add_argument("--data", nargs="+", action="extend", type=expanduser, help=data_help)
    models[0].required = False
    args = parser.parse_args(argv)
    if getattr(args, models[0].dest) is None and not 1 < len(args.data or ()) <= 1 + len(models):
        parser.error("MODEL is required. Put it before --data.")
    settle_sources(args, models, "data")
    return args


def settle_sources(args: argparse.Namespace, positionals: list[argparse.Action], *flags: str) -> None:
    """Recover the positionals that a greedy `--data FILE MODEL` has consumed, and unwrap a single source."""
    if getattr(args, positionals[0].dest) is None:
        names: list[str] = next((given for flag in flags if len(given := getattr(args, flag) or []) > 1), [])
        for action in reversed(positionals[: max(len(names) - 1, 0)]):
            setattr(args, action.dest, names.pop())
    for flag in flags:
        if len(names := getattr(args, flag) or []) == 1:
            setattr(args, flag, names[0])


def task_options(text: str | None, **flags: Json) -> JsonDict:
    """The mapping in `--task_options`, merged with the task options that have their own flags."""
    options = read_mapping("--task_options", text)
    given = {name: value for name, value in flags.items() if value is not None}
    if twice := given.keys() & options.keys():
        name = twice.pop()
        flag = "--target_language" if name == "target" else "--data"
        raise MorphError(f"{name} is set both by {flag} and in --task_options. Keep one.")
    return options | given
