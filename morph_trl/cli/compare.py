"""`morph-trl compare` and `morph-trl sweep`: choose between runs."""

import argparse
from os.path import expanduser

from morph_trl.cli.evaluate import eval_request
from morph_trl.cli.flags import add_model_flags, add_reading_flags, add_task_flags, other_flag_given
from morph_trl.cli.output import emit
from morph_trl.cli.tables import print_columns
from morph_trl.evaluation.ranks import across_ranks
from morph_trl.methods import METHODS
from morph_trl.stage.recipes import read_mapping
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import printable
from morph_trl.utils.types import JsonDict

_METRIC = "the metric to choose by (default: the headline)"


def compare(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl compare",
        description="Rank runs, with the settings that differ, their cost, and which are within noise of the best. "
        "With --data or --task each is evaluated as by `eval`. Without, their saved evaluations are used.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=expanduser, help="a model's folder or Hub id")
    parser.add_argument("--data", nargs="+", action="extend", type=expanduser, help="held-out rows")
    parser.add_argument("--metric", metavar="NAME", help=_METRIC)
    parser.add_argument("--report", default="output/comparison.html", type=expanduser, help="default: %(default)s")
    add_task_flags(parser, required=False)
    add_model_flags(parser, samples=1)
    add_reading_flags(parser.add_argument_group("reading --data"))
    args = parser.parse_args(argv)
    if not (args.data or args.task) and (name := other_flag_given(parser, args, ("runs", "metric", "report", "json"))):
        raise MorphError(f"--{name} has no effect on saved evaluations. Give --data or --task too.")
    args.data = args.data[0] if len(args.data or ()) == 1 else args.data

    @across_ranks()
    def run() -> JsonDict:
        from morph_trl.pipeline.compare import compare_runs

        return compare_runs(eval_request(args, args.runs), args.report)

    emit(run, _show, args.json)
    return 0


def sweep(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl sweep",
        description="Train under every combination of --values, drop the runs that fall behind, and choose on "
        "validation rows. After an interruption, the same command continues.",
        epilog="All other flags, such as --config RECIPE and --output_dir, are those of the method's own command.",
        allow_abbrev=False,
    )
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--values", required=True, metavar="MAPPING", help="as in '{learning_rate: [1e-4, 1e-3]}'")
    parser.add_argument("--metric", metavar="NAME", help=_METRIC)
    parser.add_argument("--keep_all", action="store_true", help="train every trial to its end")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args, flags = parser.parse_known_args(argv)

    def run() -> JsonDict:
        from morph_trl.pipeline.sweep import Sweep

        return Sweep(args.method, flags, read_mapping("--values", args.values), args.metric, args.keep_all).run()

    emit(run, _show, args.json)
    return 0


def _show(result: JsonDict) -> None:
    from morph_trl.pipeline.ranking import ranking_table

    first, *others = (
        (heading, list(map(printable, cells))) for heading, *cells in zip(*ranking_table(result), strict=True)
    )
    print_columns([first], others)
    print(printable("\n".join([result["conclusion"], *result.get("notes", ()), f"Report: {result['report']}"])))
