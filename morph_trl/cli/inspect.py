"""`morph-trl inspect`: what would be trained, and what is wrong with the data. It loads no weights."""

import argparse
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from morph_trl.cli.flags import add_reading_flags, reading_options
from morph_trl.cli.output import emit
from morph_trl.methods import METHODS, DatasetType
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import printable
from morph_trl.utils.types import JsonDict, Kwargs

# Limits for the terminal only. The JSON has every example in full, and more problems.
PROBLEMS_OF_A_KIND = 5
PART_LENGTH = 700
BAR_WIDTH = 40
_METHOD_NAMES = [name for name, method in METHODS.items() if not method.feature]
# The training flags that apply to some dataset types only.
_FLAG_TYPES = {
    "max_length": (DatasetType.SUPERVISED, DatasetType.PREFERENCE, DatasetType.UNPAIRED),
    "truncation_mode": (DatasetType.SUPERVISED, DatasetType.PREFERENCE),
    "dataset_text_field": (DatasetType.SUPERVISED,),
    "completion_only_loss": (DatasetType.SUPERVISED,),
    "reward_funcs": (DatasetType.PROMPT_ONLY,),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl inspect",
        description="Show what would be trained, and what is wrong with the data, by the code that training uses. "
        "No weights are loaded. The exit status is 1 if training would refuse the data.",
    )
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub id; only its tokenizer is read")
    parser.add_argument("--data", required=True, help="a file, a folder or a Hub id")
    parser.add_argument("--eval_data", metavar="DATA", help="report the prompts that this has too")
    parser.add_argument("--show", type=int, default=3, metavar="N", help="examples to show (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    reading = parser.add_argument_group("reading")
    add_reading_flags(reading)
    reading.add_argument("--split", default="train", help="the split of --data (default: train)")
    reading.add_argument("--eval_split", metavar="SPLIT", help="the split of --eval_data (default: test)")
    training = parser.add_argument_group("as in training")
    training.add_argument("--method", choices=_METHOD_NAMES, help="default: by the type of the data")
    training.add_argument(
        "--template", default="auto", help="auto (default), none, model, chatml, user_assistant or qa"
    )
    training.add_argument("--max_length", type=_length, default=argparse.SUPPRESS, help="or 'none' (default: 1024)")
    training.add_argument("--truncation_mode", choices=["keep_start", "keep_end"], default=argparse.SUPPRESS)
    training.add_argument("--dataset_text_field", metavar="NAME", default=argparse.SUPPRESS, help="default: text")
    training.add_argument(
        "--completion_only_loss", type=_boolean, metavar="BOOL", default=argparse.SUPPRESS, help="false trains prompts"
    )
    training.add_argument(
        "--reward_funcs", nargs="+", metavar="REWARD", default=argparse.SUPPRESS, help="default: the built-in rewards"
    )
    training.add_argument("--trust_remote_code", action="store_true", help="run the code that the tokenizer comes with")
    args = parser.parse_args(argv)
    return 0 if emit(lambda: _run(args), _show, args.json)["ok"] else 1


def _length(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("must be true or false")
    return text.lower() == "true"


def _run(args: argparse.Namespace) -> JsonDict:
    from morph_trl import rewards
    from morph_trl.data.attachment_checks import with_files_checked
    from morph_trl.data.hooks import data_features
    from morph_trl.data.inspection import inspect_reading
    from morph_trl.data.read import read_dataset, read_source
    from morph_trl.data.settings import Settings, default_method
    from morph_trl.models.loading import load_tokenizer
    from morph_trl.models.saved import saved_components
    from morph_trl.rewards.registry import get_reward

    if args.show < 0:
        raise MorphError("--show must be 0 or more.")
    if args.eval_split and not args.eval_data:
        raise MorphError("--eval_split has no effect without --eval_data. Add that, or leave this out.")
    flags = {name: getattr(args, name) for name in _FLAG_TYPES if name in args}
    options = reading_options(args, flags.get("dataset_text_field", "text"))  # which renames that column to `text`
    rest = {name: value for name, value in flags.items() if name not in ("dataset_text_field", "reward_funcs")}
    settings = Settings(template=args.template, skip_broken=args.skip_broken, **rest)
    reading = with_files_checked(read_source(args.data, split=args.split, **options), args.skip_broken)
    method = METHODS[args.method] if args.method else default_method(reading.kind)
    for name in flags:
        if method.dataset_type not in _FLAG_TYPES[name] or name == "reward_funcs" and not method.uses_rewards:
            raise MorphError(f"--{name} has no effect on {method.name.upper()} data. Leave it out.")
    held_out = None
    if args.eval_data:
        local: Kwargs = {"config": None} if Path(args.eval_data).expanduser().exists() else {}
        held_out = read_dataset(args.eval_data, split=args.eval_split or "test", **options | local)
    tokenizer = load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    for feature in data_features(reading.dataset.column_names) if method.supervised else ():
        settings = feature.inspection_settings(settings, reading.dataset, lambda: saved_components(args.model))
    reward_funcs = [get_reward(name) for name in flags.get("reward_funcs", rewards.__all__ * method.uses_rewards)]
    return inspect_reading(reading, tokenizer, method, settings, args.show, held_out, reward_funcs)


def _text(value: str, style: str = "") -> Text:
    """`value` with its control characters escaped, so that data cannot control the terminal."""
    return Text(printable(value), style)


def _show(report: JsonDict) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for example in report["examples"]:
        _show_example(console, example)
    if report["histogram"]:
        _show_histogram(console, report)
    if report["problems"]:
        _show_problems(console, report)
    _show_totals(console, report)


def _show_example(console: Console, example: JsonDict) -> None:
    sequences = example["sequences"]
    for name, parts in sequences.items():
        side = f", {name}" if len(sequences) > 1 else ""
        console.print(_text(f"── {example['file']}:{example['line']}{side}", "bold cyan"))
        line = Text()
        for index, part in enumerate(parts):
            text, half = part["text"], PART_LENGTH // 2
            if name == "rejected" and index == 0 and not part["trained"] and part == sequences["chosen"][0]:
                text = "[the same prompt] "
            elif len(text) > PART_LENGTH + 100:
                text = f"{text[:half]} [... {len(text) - 2 * half:,} characters not shown ...] {text[-half:]}"
            # The brackets show the spans where there is no colour.
            line += _text(f"⟦{text}⟧", "green") if part["trained"] else _text(text, "dim")
        line.rstrip()
        console.print(line, end="\n\n")


def _show_histogram(console: Console, report: JsonDict) -> None:
    console.print(_text("Tokens in a row, before any cut", "bold"))
    bins, limit = report["histogram"], report["max_length"]
    most, digits = max(entry["rows"] for entry in bins), len(str(bins[-1]["high"]))
    for entry in bins:
        over = limit is not None and entry["high"] > limit
        bar = "█" * -(-entry["rows"] * BAR_WIDTH // most)
        mark = f"  ← max_length {limit}" if over and (entry["low"] <= limit + 1 or entry is bins[0]) else ""
        label = _text(f"  {entry['low']:>{digits}}-{entry['high']:<{digits}} ")
        console.print(label + _text(bar, "yellow" if over else "blue") + _text(f" {entry['rows']:,}{mark}"))
    console.print()


def _show_problems(console: Console, report: JsonDict) -> None:
    console.print(_text("Problems", "bold"))
    seen: Counter[str] = Counter()
    for problem in report["problems"]:
        seen[problem["kind"]] += 1
        if seen[problem["kind"]] <= PROBLEMS_OF_A_KIND:
            place = ":".join(str(part) for part in (problem["file"], problem["line"]) if part)
            level = _text("  error   ", "red") if problem["error"] else _text("  warning ", "yellow")
            console.print(level + _text(f"{place}: {problem['message']}" if place else problem["message"]))
    if any(count > PROBLEMS_OF_A_KIND for count in seen.values()):
        console.print(_text(f"  These are the first {PROBLEMS_OF_A_KIND} of each kind. --json lists more.", "dim"))
    console.print()


def _show_totals(console: Console, report: JsonDict) -> None:
    from morph_trl.data.summary import PHRASES

    share = "" if METHODS[report["method"]].generates else f", of which ⟦trained⟧ {report['trained_share']:.1%}"
    listed = {problem["message"] for problem in report["problems"]}
    lines = [
        ("shape", f"{', '.join(report['shapes']) or 'none found'} (type: {report['type'] or 'none'})"),
        ("encoding", ", ".join(sorted(set(report["encodings"].values())))),
        ("method", report["method"]),
        ("template", f"{report['template']}; generation stops at {' or '.join(report['stop_tokens'])}"),
        ("rows", f"{report['kept']:,} of {report['rows']:,} kept"),
        *(("left out", f"{count:,} {PHRASES.get(kind, kind)}") for kind, count in report["left_out"].items()),
        *(("kept", f"{count:,} {PHRASES[kind]}") for kind, count in report["warnings"].items()),
        ("tokens", f"{report['tokens']:,}{share}"),
        ("unused", ", ".join(name[:60] for name in report["unused"])),
        *(("note", note) for note in report["notes"] if note not in listed),
    ]
    for name, value in lines:
        if value:
            console.print(Text.assemble((f"{name:<9}", "bold"), _text(value)))
    verdict = ("Ready to train.", "green") if report["ok"] else ("Training would refuse this data.", "red")
    if report["ok"] and not report["ready"]:
        verdict = ("Training would run, but may not teach what you mean it to. Read the warnings above.", "yellow")
    console.print(_text(*verdict))
