"""What `eval`, `score`, `mine` and `run` share: flags for the task, and tables of metrics."""

import argparse
from typing import Any

from rich.console import Console
from rich.table import Table

from morph_trl.errors import MorphError
from morph_trl.evaluation.latents import ablation_rows
from morph_trl.evaluation.results import with_interval
from morph_trl.pipeline.recipes import read_mapping


def add_task_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--task", required=required, help="a bundled task's name, or module:name")
    parser.add_argument("--task_options", metavar="MAPPING", help="the task's options in JSON or YAML, as '{k: 4}'")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_model_flags(parser: argparse.ArgumentParser, samples: int) -> None:
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--samples", type=int, default=samples, help=f"completions a prompt (default: {samples})")
    parser.add_argument("--temperature", type=float, help="default: 0 (greedy) for one sample, 1 for several")
    parser.add_argument("--max_new_tokens", type=int, help="default: the task's")
    parser.add_argument("--batch_size", type=int, default=64, help="completions drawn at once (default: 64)")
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
    parser.add_argument("--max_tool_calls", type=int, default=10, metavar="N", help="for one answer (default: 10)")


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: by the device")
    parser.add_argument("--load_in_4bit", action="store_true", default=None, help="load the base weights in NF4")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that the model comes with")


def parse_with_data(
    parser: argparse.ArgumentParser, argv: list[str], models: list[argparse.Action], data_help: str
) -> argparse.Namespace:
    """Add `--data`, and parse. It gives one name as a string, and several as a list."""
    parser.add_argument("--data", nargs="+", action="extend", help=f"{data_help}; translation takes several")
    models[0].required = False
    args = parser.parse_args(argv)
    if getattr(args, models[0].dest) is None and not 1 < len(args.data or ()) <= 1 + len(models):
        parser.error("MODEL is required. Put it before --data.")
    settle_sources(args, models, "data")
    return args


def settle_sources(args: argparse.Namespace, positionals: list[argparse.Action], *flags: str) -> None:
    """In `--data FILE MODEL` the flag has taken the model too: give that back. Then make a single source a string."""
    if getattr(args, positionals[0].dest) is None:
        names: list[str] = next((names for flag in flags if len(names := getattr(args, flag) or []) > 1), [])
        for action in reversed(positionals[: max(len(names) - 1, 0)]):
            setattr(args, action.dest, names.pop())
    for flag in flags:
        if len(names := getattr(args, flag) or []) == 1:
            setattr(args, flag, names[0])


def task_options(text: str | None, **flags: Any) -> dict[str, Any]:
    """The mapping in `--task_options`, with the options that have a flag of their own."""
    options = read_mapping("--task_options", text)
    given = {name: value for name, value in flags.items() if value is not None}
    if twice := given.keys() & options.keys():
        name = twice.pop()
        flag = "--target_language" if name == "target" else "--data"
        raise MorphError(f"{name} is set both by {flag} and in --task_options. Keep one.")
    return options | given


def show_evaluation(result: dict[str, Any]) -> None:
    """Metrics with their intervals; beside a baseline's and the paired difference, if there is one."""
    baseline = result.get("baseline")
    rows = []
    for name, entry in result["metrics"].items():
        cells = [with_interval(entry)]
        if baseline:
            before, difference = baseline["metrics"].get(name), result["difference"].get(name)
            cells = [with_interval(before) if before else "", *cells]
            cells.append(with_interval(difference, "+") if difference else "")
        rows.append([name, *cells])
    if baseline:
        print(f"first:  {baseline['model']} ({_counts(baseline)})\nsecond: {result['model']} ({_counts(result)})")
    else:
        print(_counts(result))
    print_table(["metric", *(["first", "second", "difference"] if baseline else ["value (95% interval)"])], rows)
    for name, signature in result["settings"].get("signatures", {}).items():
        print(f"{name} signature: {signature}")
    if baseline:
        print(f"Ranges are 95% intervals.\n{result['conclusion']}")
    for side in (baseline, result):
        if latents := side and side.get("latents"):
            rows = [[name, with_interval(e), with_interval(e["difference"], "+")] for name, e in ablation_rows(latents)]
            print(f"\nThe latents of {side['model']}" if baseline else "")
            print_table(["latents", latents["metric"], "difference"], rows)
            print(latents["verdict"])


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    # A pipe has no width to fit.
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _counts(result: dict[str, Any]) -> str:
    counts = f"{result['n']:,} rows on {result['prompts']:,} prompts, {result['unjudged']:,} not judged"
    if "sources_cut" in result:
        counts += f", {result['sources_cut']:,} sources cut at {result['settings']['max_source_tokens']} tokens"
    if "labelled" in result:
        counts += (
            f"; the verifier scored {result['labelled']:,} labelled answers to {result['labelled_prompts']:,} prompts"
        )
    return counts
