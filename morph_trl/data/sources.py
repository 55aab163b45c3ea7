"""A file, a folder or a Hub id as one sequence of recognized rows and problems."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from morph_trl.data.attachments import MEDIA_COLUMNS
from morph_trl.data.formats.files import Record, as_records, data_files, encoding_of, file_records, valid_records
from morph_trl.data.layouts.lineage import Lineage
from morph_trl.data.layouts.shapes import ParsedRow, recognise, split_record
from morph_trl.data.names import RAW_PROMPT, canonical, fold
from morph_trl.data.patterns import pattern_fields, source_names
from morph_trl.data.problems import BrokenRow, Problem, quote
from morph_trl.feature import Rows
from morph_trl.utils.digests import digest, digest_file
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import Sources, source_list, source_name
from morph_trl.utils.types import Json

GUESSED_ENCODING = "%s is not UTF-8, and was read as %s. Set `encoding` if that is wrong."
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|txt|parquet|gz|xlsx?|zip)", re.IGNORECASE)


class DataSource:
    """Where rows come from. `files` are the names used in messages: paths, or the Hub id."""

    def __init__(
        self,
        source: Sources,
        config: str | None,
        split: str,
        columns: Mapping[str, str] | None,
        encoding: str | None,
        streaming: bool = False,
    ) -> None:
        self.name, names = source_name(source), source_list(source)
        if not all(names or [""]):
            raise MorphError("No data was named. Give a file, a folder or a Hub id.")
        if columns and not (isinstance(columns, Mapping) and all(isinstance(v, str) for v in columns.values())):
            raise MorphError("`columns` maps our names to yours, as in {'prompt': 'en', 'completion': 'vi'}.")
        self.columns = {canonical(target): name for target, name in (columns or {}).items()}
        self.media = {fold(self.columns.get(column, column)) for column in MEDIA_COLUMNS}
        self.hub: Rows | None = None
        self.lineage = Lineage()  # of the rows read so far
        self.encodings: dict[str, str] = {}
        self.named_encoding = encoding
        self.expected = source_names(self.columns.values())  # columns, which help to find a table's header
        if isinstance(source, str) and _is_hub_id(source):
            if encoding:
                raise MorphError(f"`encoding` is for text files, and {source!r} is a Hub id. Leave it out.")
            from morph_trl.data.formats.arrow import load_hub

            self.hub, self.files = load_hub(source, config, split, streaming, self.media), [source]
            return
        if re.fullmatch(r"[\w-]+", self.name) and not Path(self.name).exists():
            raise MorphError(f"There is no file or folder {self.name!r}. A Hub id has the form 'owner/name'.")
        found = [(name, data_files(name)) for name in names]
        if config is not None or not re.fullmatch(r"\w+", split):
            raise MorphError(f"A `config` and a slice of a split are for Hub datasets; {self.name} is read whole.")
        paths = [path for name, own in found for path in _files_of_split(name, own, split)]
        if twice := [path for path, count in Counter(map(Path.resolve, paths)).items() if count > 1]:
            raise MorphError(f"{twice[0].name} is named twice, so its rows would count twice. Name it once.")
        self.files = [str(path) for path in paths]
        self.encodings = {str(path): own for path in paths if (own := encoding_of(path, encoding))}

    def digest(self) -> str:
        """A digest of the content and the options. It does not depend on a file's name, folder or date."""
        parts: list[Json] = [list(self.columns.items())]
        if self.hub is not None:
            parts.append(self.hub._fingerprint)
        else:
            for file in self.files:
                try:
                    content = digest_file(file)
                except OSError as error:
                    raise MorphError(f"Cannot read {file}: {error.strerror}.") from None
                parts.append([content, Path(file.lower().removesuffix(".gz")).suffix, self.encodings.get(file)])
        return digest(json.dumps(parts))

    def rows(self) -> Iterator[tuple[int, int | None, ParsedRow | Problem]]:
        """Yield the file's index, the line, and the row or its problem."""
        unmet = {fold(name): name for name in self.expected}
        met: dict[str, None] = {}
        for index, file in enumerate(self.files):
            for record in self._records(file):
                if isinstance(record, Problem):
                    yield index, record.line, record
                    continue
                for data in split_record(record.data):
                    if unmet:
                        for key in data:
                            for name in (key, *pattern_fields(key)):  # a column's own name may have braces
                                unmet.pop(fold(name), None)
                        met |= dict.fromkeys(data if len(met) < 20 else ())
                    try:
                        row = recognise(data, self.columns, self.lineage)
                    except BrokenRow as broken:
                        yield index, record.line, Problem(file, record.line, "broken", str(broken), True)
                        continue
                    # `wraps_prompts` recognizes a prompt with that ending as preformatted by itself.
                    if row.shape == "implicit_preference" and not row.fields["prompt"].endswith("\nAssistant:"):
                        row.extras[RAW_PROMPT] = True
                    yield index, record.line, row
        if unmet and met:
            raise MorphError(
                f"`columns` names {', '.join(map(quote, unmet.values()))}, but {self.name} has only "
                f"{', '.join(map(quote, met))}. Put our name first and yours second, as in {{'prompt': 'en'}}."
            )

    def records(self, skip_broken: bool = False) -> Iterator[Record]:
        """Yield raw records, for a caller that interprets the columns itself. A broken one raises MorphError."""
        for file in self.files:
            if not (self.named_encoding or self.encodings.get(file, "utf").startswith("utf")):
                logger.warning(GUESSED_ENCODING, file, self.encodings[file])
            yield from valid_records(self._records(file), skip_broken)

    def _records(self, file: str) -> Iterator[Record | Problem]:
        if self.hub is not None:
            from morph_trl.data.formats.arrow import arrow_rows

            return as_records(file, arrow_rows(self.hub, self.media))
        return file_records(Path(file), self.encodings.get(file), self.expected, self.media)


def has_split(source: str, split: str) -> bool:
    """Whether `source` is a folder with files named after `split`, and other files to train on."""
    folder = Path(source).expanduser()
    paths = data_files(folder) if folder.is_dir() else []
    own = [path for path in _named(paths, split) if path not in _named(paths, "train")]
    return 0 < len(own) < len(paths)


def _named(paths: list[Path], *words: str) -> list[Path]:
    return [path for path in paths if re.search(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", path.name, re.I)]


def _files_of_split(source: str, paths: list[Path], split: str) -> list[Path]:
    """The files named after the split, if the folder has any. For "train", all but the held-out ones."""
    named = partial(_named, paths)
    if not Path(source).expanduser().is_dir():
        return paths
    # The short names count as splits only next to a training file.
    words = ("test", "validation", "eval", *(("val", "valid", "dev") if named("train") else ()))
    held_out = [path for path in named(*words) if path not in named("train")]
    rest = [path for path in paths if path not in held_out]
    if split == "train":
        if held_out and rest:
            names = ", ".join(path.name for path in held_out)
            logger.warning("Not read from %s, as held out by name: %s. Rename a file to train on it.", source, names)
        return rest or paths
    if own := [path for path in named(split) if path not in named("train")]:
        logger.info("The %r split of %s is %s.", split, source, ", ".join(path.name for path in own))
        return own
    if named("train") or (held_out and rest):
        raise MorphError(
            f"No file in {source} has {split!r} in its name, and some have another split's. Name the file to read."
        )
    logger.info("All of %s is read as the %r split.", source, split)
    return paths


def _is_hub_id(name: str) -> bool:
    """Strict, so that a mistyped path fails at once and does not query the Hub."""
    return bool(_HUB_ID.fullmatch(name)) and not _FILE_NAME.fullmatch(name) and not Path(name).parent.exists()
