"""`morph-trl ablate`: which of a model's components pay, on your own data."""

import argparse
from os.path import expanduser

from morph_trl.cli.evaluate import DATA_HELP, add_evaluation_flags, add_reference_flags, eval_request
from morph_trl.cli.flags import add_task_flags, parse_with_data
from morph_trl.cli.output import emit
from morph_trl.cli.tables import print_table
from morph_trl.evaluation.ranks import across_ranks
from morph_trl.utils.logging import with_interval
from morph_trl.utils.types import JsonDict


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl ablate",
        description="Evaluate as `morph-trl eval` does, and again with each component switched off in turn.",
    )
    model = parser.add_argument("model", metavar="MODEL", type=expanduser, help="an adapter with components")
    parser.add_argument("--only", nargs="+", action="extend", metavar="NAME", help="switch off only these components")
    add_task_flags(parser, required=False)
    add_evaluation_flags(parser)
    add_reference_flags(parser)
    args = parse_with_data(parser, argv, [model], DATA_HELP)
    emit(lambda: _run(args), _show, args.json)
    return 0


@across_ranks()
def _run(args: argparse.Namespace) -> JsonDict:
    request = eval_request(args, [args.model])

    from morph_trl.pipeline.ablate import ablate_saved

    return ablate_saved(request, args.only)


def _show(result: JsonDict) -> None:
    metric = next(iter(result["metrics"]), "")

    def cell(entries: JsonDict, sign: str = "") -> str:
        return with_interval(entries[metric], sign) if metric in entries else ""

    rows = [["none", cell(result["metrics"]), "", f"{result['ms_per_token']['value']:.1f}", "", ""]]
    for name, own in result["without"].items():
        times = [f"{own['ms_per_token']['value']:.1f}", with_interval(own["ms_difference"], "+")]
        rows.append([name, cell(own["metrics"]), cell(own["difference"], "+"), *times, own["verdict"]])
    print_table(["switched off", metric, "difference", "ms a token", "difference", "the component"], rows)
    print(
        f"Ranges are 95% intervals, paired on {result['prompts']:,} prompts.\nLoRA was trained beside the components, "
        "so one that helps here may still be no better than LoRA trained alone."
    )
