"""`morph-trl compare`: any number of runs, by their saved evaluations or by a new one on the same rows."""

from dataclasses import replace
from pathlib import Path

from morph_trl.evaluation.files import check_output
from morph_trl.evaluation.results import Evaluation
from morph_trl.models.record import RECORD
from morph_trl.models.saved import saved_record
from morph_trl.pipeline.evaluate import EvalRequest, evaluate_each
from morph_trl.pipeline.ledger import MARKER
from morph_trl.pipeline.ranking import Entry, rank, verdict, write_ranking
from morph_trl.pipeline.run_directory import EVALUATION
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict

_SAVED_ROWS = "These are the rows that training was evaluated on. Once you choose by them, they are no test set."


def compare_runs(request: EvalRequest, report: str) -> JsonDict:
    """`request.models` are the runs. With no task and no data in it, their saved evaluations are used."""
    names = request.models
    if len({str(Path(name).resolve()) for name in names}) < max(len(names), 2):
        raise MorphError("Name at least two runs, each once.")
    if Path(report).suffix != ".html":
        raise MorphError(f"The report is a web page, so its name must end in .html, not {report!r}.")
    check_output(report)
    if pipeline := next((name for name in names if Path(name, MARKER).is_file()), None):
        stages = " ".join(str(file.parent) for file in sorted(Path(pipeline).glob(f"*/{RECORD}")))
        raise MorphError(
            f"{pipeline} is a pipeline. Name the folder of one of its models: {stages or 'it has none yet'}."
        )
    if request.task or request.data:
        evaluations = evaluate_each(replace(request, skip_base=True))
    else:
        evaluations = list(map(_saved_evaluation, names))
    prompts = [{row["prompt_id"]: row["prompt"] for row in evaluation.rows} for evaluation in evaluations]
    if other := next((name for name, own in zip(names, prompts, strict=True) if own != prompts[0]), None):
        raise MorphError(f"{names[0]} and {other} were evaluated on different prompts. Give --data or --task.")
    records = map(saved_record, names)
    entries = [
        Entry(name, evaluation, _settings(record), record.get("results", {}))
        for name, evaluation, record in zip(names, evaluations, records, strict=True)
    ]
    result = rank(entries, request.metric)
    notes = [] if request.task or request.data else [_SAVED_ROWS]
    write_ranking(Path(report), "morph-trl compare", result, notes)
    return result | {"notes": notes, "conclusion": verdict(result), "report": report}


def _saved_evaluation(run: str) -> Evaluation:
    if not (file := Path(run, EVALUATION)).is_file():
        raise MorphError(f"{run} has no saved evaluation. Give --data or --task, to evaluate every run now.")
    return Evaluation.load(file)


def _settings(record: JsonDict) -> JsonDict:
    """The method and every setting. A digest shows data that changed under one name."""
    settings = {"method": record["method"], **record.get("resolved_settings", {})} if "method" in record else {}
    return settings | ({"data": record["data_fingerprint"][:8]} if "data_fingerprint" in record else {})
