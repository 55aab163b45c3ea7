"""Reading a row's `document`: either the text itself, or the path of a text, Markdown or PDF file."""

import io
import logging
import os
import re
import unicodedata
from pathlib import Path
from types import ModuleType

from morph_trl.data.attachments import is_url, names_a_file
from morph_trl.data.file_cache import cache_file, write_cache_file
from morph_trl.data.formats.lines import MAX_ROW, guess_encoding, open_text
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json

MAX_BYTES = 50_000_000
MAX_CHARACTERS = MAX_ROW
MAX_PAGES = 2000
PAGE_BREAK = "\f"
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", "")
# File names in unsupported formats, such as data/table.csv or "annual report.xlsx".
_OTHER_FILE = re.compile(
    r"[!-~]{1,255}\.[a-z][a-z0-9]{1,4}|[^\n]{1,255}\.(?:xlsx?|ods|csv|tsv|jsonl?|xml|pptx?|zip|png|jpe?g|tiff?)", re.I
)
_OTHER_KIND = "is of a kind that is not read; save it as .txt, .md or .pdf"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_BROKEN_WORD = re.compile(r"(?<![^\W\d_])([^\W\d_]{2,})-\n([^\W\d_]{2,})")
_HYPHENATED = re.compile(r"(?<![^\W\d_])(?=([^\W\d_]+-[^\W\d_]+))")
_DOT_LEADER = re.compile(r"\.(?: ?\.){5,}")  # as in a table of contents
_TOO_LONG = f"has more text than the limit of {MAX_CHARACTERS:,} characters; split it"


def read_document(document: Json) -> str:
    """The document's text; raises BrokenRow. A `Path` is always a file. PDF pages end in `PAGE_BREAK`."""
    if not isinstance(document, str | os.PathLike):
        raise BrokenRow(f"`document` must be one text or one path, not {quote(document)}")
    if isinstance(document, str) and (is_url(document) or re.fullmatch(r"\s*www\.\S+\s*", document)):
        raise BrokenRow(f"the document {quote(document, 200)} is a URL, which is not fetched; download it")
    is_text = isinstance(document, str) and not names_a_file(document)
    name = quote(document) if is_text else quote(os.fspath(document), 1000)
    try:
        if is_text and (
            _OTHER_FILE.fullmatch(str(document).strip()) or os.path.isabs(document) and os.path.isfile(document)
        ):
            raise BrokenRow(_OTHER_KIND)
        text = str(document) if is_text else _read_file(Path(document).expanduser())
        if len(text) > MAX_CHARACTERS:
            raise BrokenRow(_TOO_LONG)
        if _NOT_TEXT.search(text):
            raise BrokenRow("has bytes that are not text; save it as UTF-8")
        if not text.strip():
            raise BrokenRow("is empty")
    except BrokenRow as broken:
        raise BrokenRow(f"the document {name} {broken}") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _read_file(path: Path) -> str:
    try:
        if not path.is_file():
            raise BrokenRow("is not a file" if path.exists() else "does not exist")
        if (suffix := path.suffix.lower()) not in (*_TEXT_SUFFIXES, ".pdf"):
            raise BrokenRow(_OTHER_KIND)
        if (size := path.stat().st_size) > MAX_BYTES:
            raise BrokenRow(f"has {size:,} bytes, above the limit of {MAX_BYTES:,}; split it")
        if suffix == ".pdf":
            return _read_pdf(path)
        with open_text(path, guess_encoding(path, unicode_only=False)) as stream:
            return stream.read(MAX_CHARACTERS + 2).removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        raise BrokenRow(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _read_pdf(path: Path) -> str:
    """A PDF's text. Extraction is slow and is needed by the data check, training and evaluation, so it is cached."""
    try:
        import pypdf
    except ImportError:
        raise MorphError("Reading a PDF needs pypdf: pip install 'morph-trl[documents]'") from None
    content = path.read_bytes()
    cached = cache_file(".txt", pypdf.__version__.encode(), Path(__file__).read_bytes(), content)
    if cached.is_file():
        return cached.read_bytes().decode()
    pages = _pages(pypdf, content)
    if not any(pages):
        raise BrokenRow("has no text; if it is a scan, run OCR on it first")
    if blank := pages.count(""):
        logger.warning(f"{quote(str(path), 1000)}: {blank:,} of {len(pages):,} pages have no text that can be read.")
    text = _without_typesetting("".join(page + PAGE_BREAK for page in pages))
    write_cache_file(cached, text.encode())
    return text


def _without_typesetting(text: str) -> str:
    """Join words that were broken at a line's end, and shorten rows of dots. Both hide an answer from retrieval."""
    compounds = {word.casefold() for word in _HYPHENATED.findall(text)}

    def joined(found: re.Match[str]) -> str:
        first, second = found.groups()
        keeps_hyphen = not second.islower() or f"{first}-{second}".casefold() in compounds
        return f"{first}{'-' * keeps_hyphen}{second}"

    return _DOT_LEADER.sub("...", _BROKEN_WORD.sub(joined, text))


def _pages(pypdf: ModuleType, content: bytes) -> list[str]:
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it logs each defect that it repairs, with raw bytes
    pages, size = [], 0
    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        if len(reader.pages) > MAX_PAGES:
            raise BrokenRow(f"has {len(reader.pages):,} pages, above the limit of {MAX_PAGES:,}; split it")
        for page in reader.pages:
            text = _NOT_TEXT.sub("", page.extract_text()).replace(PAGE_BREAK, "\n").strip()
            pages.append(_LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text))
            if (size := size + len(text)) > MAX_CHARACTERS:
                raise BrokenRow(_TOO_LONG)
    except BrokenRow:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise BrokenRow("is locked with a password; save a copy without one") from None
    except Exception as error:  # on a damaged file, pypdf raises Python's own errors too
        raise BrokenRow(f"cannot be read as a PDF: {quote(str(error), 120)}") from None
    return pages
