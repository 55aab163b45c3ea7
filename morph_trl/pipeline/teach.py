"""`morph-trl mine` with no task. The prompts are checked before any weights load or any request is sent."""

from typing import Any

from morph_trl.data.job import NO_JOB, job_of
from morph_trl.data.problems import BrokenRow
from morph_trl.data.sources import DataSource
from morph_trl.evaluation.prompting import RecordPrompts, text_escaper
from morph_trl.evaluation.teacher import EndpointMiner, Trusted
from morph_trl.models.loading import load_tokenizer
from morph_trl.models.saved import saved_template
from morph_trl.pipeline.evaluate import mine_saved
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Row

_LOADING = ("dtype", "load_in_4bit", "trust_remote_code")


def teach(
    model: str, url: str | None, data: str | list[str], reading: JsonDict, output: str, **settings: Any
) -> JsonDict:
    """Write the teacher's finished answers as SFT rows. `reading` holds options of `read_source`."""
    if settings["format"] != "sft":
        raise MorphError(
            f"The {settings['format']} format needs a grader to tell good answers from bad. Give a --task."
        )
    if url and (flag := next(filter(settings.get, _LOADING), None)):
        raise MorphError(f"--{flag} has no effect with --url. Leave it out.")
    rows = _prompts(None if url else model, data, reading, settings["trust_remote_code"])
    if not url:
        return mine_saved(model, Trusted(), output, rows=rows, checks=False, **settings)
    dry_run = settings.pop("dry_run")
    own = {name: value for name, value in settings.items() if name not in _LOADING}
    miner = EndpointMiner(Trusted(), output, rows, url, model, **own)
    return {"output": output, **({} if dry_run else miner.run(None, None))}


def _prompts(model: str | None, data: str | list[str], reading: JsonDict, trust_remote_code: bool) -> list[Row]:
    """Each distinct prompt, as a local `model` was trained to get it. The rows' own answers are left out."""
    tokenizer = load_tokenizer(model, trust_remote_code=trust_remote_code) if model else None
    job, columns = job_of(tokenizer) if tokenizer else NO_JOB, reading["columns"] or {}
    if job.task:
        raise MorphError(
            f"{model} does {job.task}. `morph-trl predict` writes its answers, and `sft` can train on those."
        )
    source = DataSource(data, reading["config"], "train", job.columns | columns, reading["encoding"])
    if not (records := list(source.records(reading["skip_broken"]))):
        raise MorphError(f"{source.name} has no rows.")
    escape, raw = (
        text_escaper(tokenizer) if tokenizer else lambda value: value,
        model and saved_template(model) == "none",
    )
    prompts, rows, broken = RecordPrompts(escape, job, columns, records, source.name, bool(raw)), {}, []
    for record in records:
        try:
            row = prompts.row(record)
            rows[repr(row)] = row
        except BrokenRow as cause:
            broken.append(f"{record.file}, line {record.line}: {cause}")
    if broken and not (reading["skip_broken"] and rows):
        raise MorphError(f"{len(broken):,} rows have no prompt. {broken[0]}. Fix them, or give --skip_broken.")
    if len(rows) < len(records):
        logger.info(
            f"Left out: {len(broken):,} rows with no prompt, and {len(records) - len(rows) - len(broken):,} repeats."
        )
    return list(rows.values())
