"""`morph-trl experts` and `morph-trl prune`: measure the routing of a mixture of experts, and prune it in one shot."""

import argparse
import json
from os.path import expanduser
from pathlib import Path
from pkgutil import resolve_name

from morph_trl.cli import flags
from morph_trl.cli.exits import unwinding_on_sigterm
from morph_trl.cli.export import show_written
from morph_trl.cli.output import emit
from morph_trl.cli.tables import print_table
from morph_trl.feature import STAGE_KINDS
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import with_interval
from morph_trl.utils.ranks import is_main_process
from morph_trl.utils.types import JsonDict, Kwargs

_READING = ("split", "dataset_config", "columns", "encoding", "skip_broken")
_SHOWN_LABELS = 10


def experts(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="morph-trl experts",
        description="Measure each expert's token share, gate weight and saliency, and draw a heatmap of them.",
    )
    parser.add_argument("--by", metavar="COLUMN", help="group tokens by this column (default: by the task's labels)")
    parser.add_argument(
        "--output",
        metavar="DIR",
        default="output/experts",
        help="for experts.json and experts.png (default: %(default)s)",
    )
    args = _parse(parser, argv)

    def run() -> JsonDict:
        options, kind, folder = _calibration_options(args), resolve_name(STAGE_KINDS["experts"]), Path(args.output)
        kind.run(args.model, folder, by=args.by, **options)
        files = {role: str(folder / name) for role, name in kind.files.items()}
        return json.loads(Path(files["statistics"]).read_bytes()) | files

    if is_main_process():
        emit(run, _show_routing, args.json)


def prune(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="morph-trl prune",
        description="Rank each layer's experts on calibration text, and write a model that has only the best.",
    )
    parser.add_argument("--output", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--keep", type=float, default=0.75, help="the share of the experts that stay (default: 0.75)")
    parser.add_argument(
        "--criterion",
        choices=["auto", "reconstruction", "contribution", "saliency", "frequency", "random"],
        help="auto tries them on held-out rows (default: auto with --heal, and saliency without)",
    )
    parser.add_argument("--heal", action="store_true", help="refit the kept experts and routers to the original layers")
    parser.add_argument("--heal_epochs", type=int, metavar="N", help="passes of each layer over the rows (default: 2)")
    parser.add_argument(
        "--held_out_data", type=expanduser, help="text to measure the cost on (default: rows not calibrated on)"
    )
    args = _parse(parser, argv)

    @unwinding_on_sigterm()
    def run() -> JsonDict:
        own = ("keep", "criterion", "heal", "heal_epochs", "held_out_data")
        options = _calibration_options(args) | {name: getattr(args, name) for name in own}
        return {
            "output": args.output,
            **resolve_name(STAGE_KINDS["prune"]).run(args.model, Path(args.output), **options),
        }

    if is_main_process():
        emit(run, _show_pruned, args.json)


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Add the flags for the model and its calibration data, and parse."""
    model = parser.add_argument("model", metavar="MODEL", type=expanduser, help="a folder or a Hub id")
    flags.add_task_flags(parser, required=False)
    parser.add_argument("--limit", type=int, default=512, metavar="N", help="rows, drawn at random (default: 512)")
    parser.add_argument("--max_length", type=int, default=512, metavar="N", help="tokens of a row (default: 512)")
    parser.add_argument("--seed", type=int, default=0, help="for drawing rows (default: 0)")
    flags.add_stored_dtype_flags(parser)
    reading = parser.add_argument_group("reading --data without --task")
    reading.add_argument("--split", help="default: train")
    flags.add_reading_flags(reading)
    return flags.parse_with_data(
        parser, argv, [model], "a file, a folder or a Hub id; with --task, its training source"
    )


def _calibration_options(args: argparse.Namespace) -> Kwargs:
    """The flags that `_parse` adds, as keyword arguments of the stage kind's `run`."""
    options = {name: getattr(args, name) for name in ("limit", "max_length", "seed", "dtype", "trust_remote_code")}
    if args.task:
        if given := [name for name in _READING if getattr(args, name)]:
            raise MorphError(f"--{given[0]} does not apply with --task, which reads its own data. See --task_options.")
        from morph_trl.tasks import get_task

        return options | {"task": get_task(args.task, **flags.task_options(args.task_options, data=args.data))}
    if args.task_options or not args.data:
        raise MorphError("--task_options needs --task." if args.data else "Give text to route: --data or --task.")
    if isinstance(args.data, list):
        raise MorphError("Without --task, --data takes one source. Put several files in a folder.")
    return options | {"data": args.data, "reading": flags.reading_options(args) | {"split": args.split or "train"}}


def _show_pruned(result: JsonDict) -> None:
    tried = {key.removeprefix("trial_kl_"): kl for key, kl in result.items() if key.startswith("trial_kl_")}
    if tried:
        listed = ", ".join(f"{name} {kl:.3g}" for name, kl in sorted(tried.items(), key=lambda entry: entry[1]))
        print(f"Chose by {result['criterion']}. KL on trial rows: {listed}.")
    if "kl" in result:
        kl, ratio = (
            with_interval({"value": result[name], "low": result[f"{name}_low"], "high": result[f"{name}_high"]})
            for name in ("kl", "perplexity_ratio")
        )
        before, after = result["perplexity_before"], result["perplexity_after"]
        print(f"On {result['held_out_tokens']:,} held-out tokens:\n  KL from the original: {kl}")
        print(f"  perplexity: {before:.2f} before, {after:.2f} after, a ratio of {ratio}")
        if "kl_unhealed" in result:
            print(f"  without healing: KL {result['kl_unhealed']:.3f}, perplexity {result['perplexity_unhealed']:.2f}")
        before, after = result["tokens_per_second_before"], result["tokens_per_second_after"]
        print(f"  tokens a second in this pass: {before:,.0f} before, {after:,.0f} after")
        if result.get("cost_is_estimate"):
            print("  No row was spare, so this is the cost of the experts that nine tenths of the rows choose.")
    show_written(result)


def _show_routing(result: JsonDict) -> None:
    print(f"{result['tokens']:,} tokens, each routed to {result['top_k']} of {result['experts']} experts")
    rows = []
    for layer in result["layers"]:
        saliency = {expert: value for expert, value in enumerate(layer["saliency"]) if expert not in layer["masked"]}
        least, most = min(saliency, key=saliency.__getitem__), max(saliency, key=saliency.__getitem__)
        rows.append(
            [str(layer["layer"]), f"{layer['balance']:.3f}", f"{layer['max_load']:.2f}×"]
            + [f"{expert} ({saliency[expert]:.3g})" for expert in (least, most)]
            + [" ".join(map(str, layer[key])) or "-" for key in ("dead", "masked")]
        )
    print_table(["layer", "balance", "max load", "least salient", "most salient", "dead", "masked"], rows)
    for number, (label, tokens) in enumerate(list(result["labels"].items())[:_SHOWN_LABELS], 1):
        print(f"{number}. {label[:60]!r}: {tokens:,} tokens")  # `repr` escapes control characters
    if len(result["labels"]) > _SHOWN_LABELS:
        print(f"and {len(result['labels']) - _SHOWN_LABELS:,} more labels")
    print(f"Wrote {result['picture']} and {result['statistics']}.")
