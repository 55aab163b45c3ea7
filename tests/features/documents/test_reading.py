"""Reading a document, splitting it, and reporting a bad one with its row."""

import json
import re
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from morph_trl.cli.main import main
from morph_trl.data.problems import BrokenRow
from morph_trl.features.documents import reading as documents
from morph_trl.features.documents.chunking import split
from morph_trl.features.documents.questions import as_words, questions_of
from morph_trl.features.documents.reading import read_document
from morph_trl.utils.errors import MorphError
from tests.manuals import write_pdf, write_rows

TEXT = "# Café\n\nThe crème brûlée costs £4, and it’s served until nine.\nAsk for Zoé.\n"


def parts_of(text, size):
    return [text[start:stop] for start, stop in split(text, [word.start() for word in re.finditer(r"\S+", text)], size)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode("cp1252"),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, content):
    (tmp_path / "Menu.MD").write_bytes(content)
    assert read_document(str(tmp_path / "Menu.MD")) == TEXT == read_document(TEXT)


def test_a_pdf_gives_its_pages_once_and_says_which_are_blank(tmp_path, caplog, monkeypatch):
    file = write_pdf(tmp_path / "a.pdf", ["One.\nTwo.", "", "Three."], password="")
    assert read_document(file) == "One.\nTwo.\f\fThree.\f" and "1 of 3 pages have no text" in caplog.text
    monkeypatch.setattr(documents, "_pages", None)
    assert read_document(file).startswith("One.")
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(MorphError, match=re.escape("pip install 'morph-trl[documents]'")):
        read_document(file)


def test_inspect_and_training_report_each_bad_document_with_its_row(tiny_dir, tmp_path, capsys, monkeypatch):
    for name, limit in {"MAX_BYTES": 5000, "MAX_PAGES": 3, "MAX_CHARACTERS": 100}.items():
        monkeypatch.setattr(documents, name, limit)
    whole = write_pdf(tmp_path / "good.pdf", ["Fine."]).read_bytes()
    write_pdf(tmp_path / "scan.pdf", [""])
    write_pdf(tmp_path / "locked.pdf", ["Secret."], password="x")
    write_pdf(tmp_path / "thick.pdf", ["Page."] * 4)
    files = {
        "cut.pdf": whole[:200],
        "big.txt": b"a" * 5001,
        "long.txt": b"a" * 101,
        "empty.md": b" \n",
        "a.docx": b"PK",
    }
    for name, content in (files | {"zip.txt": b"PK\3\4\0\0\xff\xfe\0"}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "folder.md").mkdir()
    causes = {
        "gone.md": "does not exist",
        "cut.pdf": "cannot be read as a PDF",
        "scan.pdf": "run OCR",
        "locked.pdf": "password",
        "thick.pdf": "has 4 pages, above the limit of 3",
        "big.txt": "has 5,001 bytes, above the limit of 5,000",
        "long.txt": "more text than the limit",
        "empty.md": "is empty",
        "a.docx": "save it as .txt, .md or .pdf",
        "data/table.csv": "save it as .txt, .md or .pdf",
        "zip.txt": "not text",
        "folder.md": "is not a file",
        "https://example.invalid/a.pdf": "is a URL, which is not fetched",
    }
    names = ["good.pdf", *causes, "The text itself.", None]
    rows = [{"question": f"Row {line}?", "answer": "Yes", "document": name} for line, name in enumerate(names, 1)]
    data = write_rows(tmp_path / "rows.jsonl", rows)

    assert main(["inspect", tiny_dir, "--data", data, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    found = {problem["line"]: problem["message"] for problem in report["problems"] if problem["error"]}
    assert list(found) == list(range(2, 15)) and (report["rows"], report["kept"]) == (16, 3)
    for message, (name, cause) in zip(found.values(), causes.items(), strict=True):
        assert name in message and cause in message
    assert [example["line"] for example in report["examples"]] == [1, 15, 16]
    assert main(["inspect", tiny_dir, "--data", data, "--json", "--skip_broken"]) == 0

    monkeypatch.setattr("morph_trl.pipeline.stage.load_policy", None)
    assert main(["sft", "--model_name_or_path", tiny_dir, "--dataset_name", data, "--output_dir", f"{tmp_path}/o"]) == 1
    assert re.search(r"13 of 16 rows are broken.*line 2: the document .*gone.md", capsys.readouterr().err, re.S)


def test_a_document_beside_plain_text_is_only_a_label(tiny_dir, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "Once upon a time.", "document": "gone.pdf"}])
    assert main(["inspect", tiny_dir, "--data", data]) == 0


def test_a_list_of_documents_is_refused():
    with pytest.raises(BrokenRow, match="one text or one path"):
        read_document(["a.md", "b.md"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("One two. Three four five. Six seven.", ["One two. Three four five.", "Six seven."]),
        ("It was\nJ. Smith. He\nleft early today.", ["It was\nJ. Smith.", "He\nleft early today."]),
        ("One.\n \nTwo.\fThree.", ["One.", "Two.", "Three."]),
        ("# A\n\nOne.\n## B\nTwo.\n\nC\n==\n\nThree.", ["# A\n\nOne.", "## B\nTwo.", "C\n==\n\nThree."]),
        ("- a b\n- c d e\n- f", ["- a b", "- c d e\n- f"]),
        ("a b c, d e f g h i j", ["a b c,", "d e f g h i", "j"]),
    ],
)
def test_parts_end_at_the_best_place(text, expected):
    assert parts_of(text, 6) == expected


@given(st.text("ab A.!,#=。 \n\f", max_size=120), st.integers(1, 12))
def test_parts_cover_the_text_in_order_within_their_size(text, size):
    starts = [index for index, character in enumerate(text) if not character.isspace()]
    parts = ["".join(text[start:stop].split()) for start, stop in split(text, starts, size)]
    assert "".join(parts) == "".join(text.split()) and all(0 < len(part) <= size for part in parts)


def test_the_questions_are_those_whose_answers_are_trained():
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(["A?", "a", "B?", "b"])]

    def asked(**row):
        return [(question.text, question.answer) for question in questions_of(row)]

    assert asked(messages=turns) == [("A?", "a"), ("B?", "b")]
    assert asked(prompt=turns[:3], completion=turns[3:]) == [("B?", "b")]
    assert asked(prompt="A?", completion="It is a.", answer="a") == [("A?", "a")]
    assert asked(prompt="A?", completion="x", label=False) == [("A?", "")] and asked(text="A?") == []


def test_an_answer_matches_as_whole_words():
    assert as_words("new york") in as_words("In New\nYork, once.") and as_words("東京") in as_words("首都は東京です")
    assert as_words("13") not in as_words("In 2013.")


def test_a_typeset_pdf_gives_whole_words_and_no_rows_of_dots(tmp_path):
    pages = [
        "Usage . . . . . . . . . 7\nthe DER en-\ncoding is well-\nknown in Anglo-\nSaxon",
        "Well-known, 3-\n4... so",
    ]
    text = read_document(write_pdf(tmp_path / "typeset.pdf", pages))
    assert text == "Usage ... 7\nthe DER encoding is well-known in Anglo-Saxon\fWell-known, 3-\n4... so\f"
