"""`morph-trl predict`: answer for every row of a file."""

import argparse
from dataclasses import fields
from os.path import expanduser

from morph_trl.cli.exits import unwinding_on_sigterm
from morph_trl.cli.flags import (
    add_beams_flag,
    add_job_flag,
    add_loading_flags,
    add_reading_flags,
    add_tool_flags,
    parse_with_data,
    reading_options,
)
from morph_trl.cli.output import emit
from morph_trl.utils.ranks import is_main_process
from morph_trl.utils.types import JsonDict


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl predict",
        description="Write every row of --data, in order, with the model's `prediction`, and a classifier's "
        "`confidence`. The model is asked as in its training. After an interruption, the same command continues.",
    )
    model = parser.add_argument("model", metavar="MODEL", type=expanduser, help="a folder or a Hub id")
    parser.add_argument(
        "--output", metavar="FILE", type=expanduser, required=True, help="a .jsonl, .csv, .tsv, .parquet or .xlsx file"
    )
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0 (greedy)")
    add_beams_flag(parser)
    parser.add_argument("--max_new_tokens", type=int, help="default: the task's, or 512")
    parser.add_argument("--batch_size", type=int, default=64, help="most rows at once (default: 64)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_job_flag(parser)
    add_tool_flags(parser)
    add_loading_flags(parser)
    reading = parser.add_argument_group("reading")
    reading.add_argument("--split", default="test", help="the split of a Hub dataset or a folder (default: test)")
    add_reading_flags(reading)
    args = parse_with_data(parser, argv, [model], "the rows: files, a folder or a Hub id")
    if not args.data:
        parser.error("--data is required.")
    if is_main_process():
        emit(lambda: _run(args), _show, args.json)
    return 0


def _run(args: argparse.Namespace) -> JsonDict:
    from morph_trl.pipeline.predict import Predictor, PredictRequest

    given: JsonDict = vars(args) | {"reading": reading_options(args)}
    with unwinding_on_sigterm():
        return Predictor(PredictRequest(**{option.name: given[option.name] for option in fields(PredictRequest)})).run()


def _show(result: JsonDict) -> None:
    print(f"Wrote {result['rows']:,} rows to {result['output']}.")
