"""`morph-trl predict`: a saved model's answer for every row of a file, in order, beside the row's own columns.

The input is read twice: once to check it and find its columns, and once in chunks, so memory does not grow with it.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from tqdm.auto import tqdm

from morph_trl.data.formats.arrow import ParquetRows
from morph_trl.data.formats.files import Record, encoding_of, file_records, format_of
from morph_trl.data.formats.writers import TableShape, check_format, open_writer
from morph_trl.data.job import NO_JOB, job_of
from morph_trl.data.masks import encode
from morph_trl.data.problems import BrokenRow
from morph_trl.data.sources import DataSource
from morph_trl.evaluation.completions import Decoding, context_length, prompt_ids, with_template
from morph_trl.evaluation.files import check_output
from morph_trl.evaluation.hooks import FeatureOptions, check_rows, evaluation_features, feature_names
from morph_trl.evaluation.prompting import RecordPrompts, Ungraded, text_escaper
from morph_trl.evaluation.running import generate_samples
from morph_trl.fastpath.sampler import keeping_packed_weights
from morph_trl.models import loading
from morph_trl.models.saved import fingerprint, saved_components, saved_template
from morph_trl.pipeline.predictions import PredictionLog
from morph_trl.rewards.completions import strip_reasoning
from morph_trl.tasks.base import Task
from morph_trl.tasks.classification import Classification
from morph_trl.tasks.columns import TEXT_NAMES
from morph_trl.tasks.registry import task_of_job
from morph_trl.tasks.table import TableTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, without_warnings
from morph_trl.utils.paths import source_list
from morph_trl.utils.types import JsonDict, Kwargs, Model, Row

PREDICTION, CONFIDENCE = "prediction", "confidence"
_BATCHES_IN_CHUNK = 4
_SURVEYED = 1000  # records
_SPARE_POSITIONS = 32  # for those that a template or a component adds
_CUT_OFF = "answers are cut off; raise --max_new_tokens"


@dataclass(frozen=True, kw_only=True)
class PredictRequest:
    """The command's flags. `reading` holds options of `read_source`."""

    model: str
    data: str | list[str]
    output: str
    split: str = "test"
    reading: JsonDict = field(default_factory=dict)
    ignore_job: bool = False
    temperature: float = 0.0
    num_beams: int = 1
    max_new_tokens: int | None = None
    batch_size: int = 64
    seed: int = 0
    tools: list[str] | None = None
    max_tool_calls: int | None = None
    dtype: str | None = None
    load_in_4bit: bool | None = None
    trust_remote_code: bool = False


class Predictor:
    """Construction checks the flags and every row, and loads no weights."""

    def __init__(self, request: PredictRequest) -> None:
        self.request, self.output, reading = request, Path(request.output), request.reading
        check_format(self.output)
        check_output(self.output, [request.model, source_list(request.data)])
        tokenizer = loading.load_tokenizer(request.model, trust_remote_code=request.trust_remote_code)
        job, raw = NO_JOB if request.ignore_job else job_of(tokenizer), saved_template(request.model) == "none"
        self.tokenizer = tokenizer if raw else with_template(tokenizer, None)
        self.task: Task = task_of_job(job) if job.task else Ungraded()
        self.classifies = job.task == "classification"
        if self.classifies and request.max_new_tokens is not None:
            raise MorphError("--max_new_tokens has no effect on a classifier, which answers with a label.")
        if job.task and (request.tools or request.max_tool_calls):
            raise MorphError(f"A model that answers for {job.task} calls no tools. Leave the flag out.")
        self.decoding = Decoding.of(
            self.task,
            1,
            request.temperature,
            request.max_new_tokens,
            request.batch_size,
            request.seed,
            request.num_beams,
        )
        self.options = FeatureOptions(tools=request.tools, max_tool_calls=request.max_tool_calls)
        evaluation_features(feature_names(self.options), self.options)  # their constructors validate the options
        columns = reading.get("columns") or {}
        expected = job.columns | columns
        self.source = DataSource(request.data, reading.get("config"), request.split, expected, reading.get("encoding"))
        self.source.expected += TEXT_NAMES
        with without_warnings():  # `_scan` logs them
            first = list(islice(self._records(), _SURVEYED))
        if not first:
            raise MorphError(f"{self.source.name} has no rows.")
        self.prompts = RecordPrompts(text_escaper(self.tokenizer), job, columns, first, self.source.name, raw)
        self.added = [PREDICTION, CONFIDENCE] if self.classifies else [PREDICTION]
        self.shape, formats = self._scan(), {format_of(Path(file)) for file in self.source.files}
        self.shape.all_text = formats <= {".csv", ".tsv", ".xlsx"}
        keeps_types = formats == {".parquet"} == {self.output.suffix.lower()}
        self.originals = ParquetRows.of(self.source.files) if keeps_types else None
        self.renamed = self._add_own_columns()
        check_format(self.output, self.shape)

    def _records(self) -> Iterator[Record]:
        return self.source.records(bool(self.request.reading.get("skip_broken")))

    def _scan(self) -> TableShape:
        """The data's columns. Raises MorphError if no row has a prompt."""
        shape, components, problems = TableShape(), saved_components(self.request.model), list[str]()
        for record in self._records():
            shape.add(record.data)
            try:
                row = self.prompts.row(record)
                if components:
                    check_rows(components, [row])
            except BrokenRow as cause:
                problems.append(f"{record.file}, line {record.line}: {cause}" if len(problems) < 3 else "")
            except MorphError as error:
                raise MorphError(f"{record.file}, line {record.line}: {error}") from None
        if len(problems) == shape.rows:
            raise MorphError(f"No row has a prompt. {problems[0]}.")
        if problems:
            logger.warning(f"{len(problems):,} rows have no prompt, and get no prediction. {'; '.join(problems[:3])}.")
        return shape

    def _add_own_columns(self) -> dict[str, str]:
        """Complete `shape`. Returns the new name of each of the data's columns that has the name of one of ours."""
        shape, renamed = self.shape, dict[str, str]()
        if self.originals:
            shape.types = {name: set() for name in self.originals.types}
        for name in (name for name in self.added if name in shape.types):
            new = f"source_{name}"
            while new in shape.types:
                new = f"source_{new}"
            renamed[name] = new
            logger.info(f"The data's own `{name}` column is kept as `{new}`.")
        shape.types = {renamed.get(name, name): kinds for name, kinds in shape.types.items()}
        if self.originals:
            shape.arrow_types = {renamed.get(name) or name: kind for name, kind in self.originals.types.items()}
        one_label = isinstance(self.task, Classification) and not self.task.multi_label and self.task.labels
        shape.types[PREDICTION] = {*map(type, one_label or [""])}
        shape.types |= {CONFIDENCE: {float}} if self.classifies else {}
        return renamed

    def settings(self) -> JsonDict:
        """What decides the predictions."""
        names = ("ignore_job", "tools", "max_tool_calls", "dtype", "load_in_4bit")
        settings = {"model": fingerprint(self.request.model), "data": self.source.digest(), **vars(self.decoding)}
        if not self.decoding.temperature:  # so that a run that ran out of memory can go on with smaller batches
            del settings["batch_size"], settings["seed"]
        return settings | {name: getattr(self.request, name) for name in names}

    def run(self) -> JsonDict:
        counts, model = Counter[str](), None
        with ExitStack() as stack, PredictionLog(self.output, self.settings()) as log:
            if not log.resumes:
                _check_replaceable(self.output)
            if log.rows < self.shape.rows:
                request = self.request
                precision: Kwargs = {"dtype": request.dtype, "load_in_4bit": request.load_in_4bit}
                model, _ = loading.load_model(request.model, **precision, trust_remote_code=request.trust_remote_code)
                stack.enter_context(keeping_packed_weights(model, request.batch_size))
            if log.rows:
                logger.info(f"Continuing after {log.rows:,} of {self.shape.rows:,} rows.")
            log.begin()
            bar = tqdm(total=self.shape.rows, initial=log.rows, desc="Predicting", unit="row")
            with bar, open_writer(self.output, self.shape) as write:
                records, chunks = self._records(), log.chunks()
                for number in range(self.shape.rows):
                    known = next(chunks, None)
                    with without_warnings():  # `_scan` has logged the file's
                        chunk = list(islice(records, len(known or ()) or _BATCHES_IN_CHUNK * self.decoding.batch_size))
                    if not chunk:
                        break
                    if not (answers := known):
                        log.add(answers := self._answer(model, chunk, self.decoding.with_derived_seed(number)))
                        bar.update(len(chunk))
                    counts.update(answer["problem"] for answer in answers if "problem" in answer)
                    write([self._output_row(*pair) for pair in zip(chunk, answers, strict=True)])
        for problem, count in counts.items():
            logger.warning(f"{count:,} of {self.shape.rows:,} {problem}.")
        return {"output": self.request.output, "rows": self.shape.rows, "task": self.prompts.job.task, "notes": counts}

    def _output_row(self, record: Record, answer: Row) -> Row:
        cells = self.originals.row(record.file, record.line) if self.originals else record.data
        own = {self.renamed.get(name, name): cell for name, cell in cells.items()}
        return own | {name: answer.get(name) for name in self.added}

    def _answer(self, model: Model, chunk: list[Record], decoding: Decoding) -> list[Row]:
        """For each record its added columns, and any `problem`, which reads as a sentence after a count."""
        answers, rows = [dict[str, object]() for _ in chunk], {}
        for index, record in enumerate(chunk):
            with suppress(BrokenRow):  # `_scan` has reported it
                rows[index] = self.prompts.row(record)
        rooms = self._rooms(model, rows, answers)
        # A row that leaves less room than the others gets a call of its own, so that it does not shorten theirs.
        for room in sorted({*rooms.values()}):
            indices = [index for index in rooms if rooms[index] == room]
            part = [rows[index] for index in indices]
            names = feature_names(self.options, tokenizer=self.tokenizer, task=self.task, rows=part)
            for feature in (features := evaluation_features(names, self.options)):
                part = feature.prepare_rows(self.tokenizer, self.task, part)
            own = replace(decoding, max_new_tokens=room)
            with without_warnings() if isinstance(self.task, TableTask) else nullcontext():  # `_rooms` counts cut texts
                samples = generate_samples(model, self.tokenizer, self.task, part, own, None, features)
            for index, sample in zip(indices, samples, strict=True):
                table = self.task if isinstance(self.task, TableTask) else None
                answers[index][PREDICTION] = table.prediction(sample.text) if table else strip_reasoning(sample.text)
                if self.classifies:
                    answers[index][CONFIDENCE] = round(sample.columns[CONFIDENCE], 6)
                if not sample.finished:
                    answers[index]["problem"] = _CUT_OFF
        return answers

    def _rooms(self, model: Model, rows: dict[int, Row], answers: list[Row]) -> dict[int, int]:
        """The tokens that each row may get. A row that the model has no positions for is left out."""
        wanted, context = self.decoding.max_new_tokens, context_length(model)
        limit = getattr(self.task, "max_input_tokens", None)
        rooms = {}
        for index, row in rows.items():
            length = len(prompt_ids(self.tokenizer, row))
            if limit and len(encode(self.tokenizer, [row["prompt"][-1]["content"]])[0]) > limit:
                answers[index]["problem"] = f"texts have over {limit} tokens, and lose their middle"
                length = limit
            if (room := min(wanted, context - length - _SPARE_POSITIONS) if context else wanted) < 1:
                answers[index]["problem"] = f"rows get no prediction: the model has only {context:,} positions"
            else:
                rooms[index] = room
        return rooms


def _check_replaceable(output: Path) -> None:
    """An earlier output of `predict` may be replaced, and no other file."""
    if not output.is_file() or not output.stat().st_size:
        return
    with suppress(MorphError):
        records = file_records(output, encoding_of(output, None), [PREDICTION])
        if any(isinstance(record, Record) and PREDICTION in record.data for record in islice(records, 5)):
            return
    raise MorphError(f"{output} exists, and holds no predictions, so it is left as it is. Choose another --output.")
