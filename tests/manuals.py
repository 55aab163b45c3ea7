"""A tiny sentence encoder, a document that it can search, and PDFs, all made with no network."""

import json

import torch
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject
from transformers import BertConfig, BertModel, BertTokenizer

THINGS = [f"thing{n}" for n in range(12)]
ALIASES = [f"alias{n}" for n in range(12)]  # which the encoder cannot know for the things' other names
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", "is", *THINGS, *ALIASES, *map(str, range(200))]


def save_encoder(folder):
    """A random BERT with no positions, whose mean is close to a bag of words."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=80, **sizes))
    model.embeddings.position_embeddings.weight.data.zero_()
    model.embeddings.token_type_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def fact(thing, first=0):
    return f"{THINGS[thing]} is {first + thing}."


def manual(first=0):
    """A paragraph for each thing. Its number is `first` plus the thing's."""
    return "\n\n".join(fact(thing, first) for thing in range(len(THINGS)))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_pdf(path, pages, password=None):
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    for text in pages:
        page, content = writer.add_blank_page(600, 800), ContentStream(None, writer)
        fonts = DictionaryObject({NameObject("/F"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        lines = " ".join(f"({line}) Tj T*" for line in text.splitlines())
        content.set_data(f"BT /F 12 Tf 14 TL 50 750 Td {lines} ET".encode("latin-1"))
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(path)
    return path
