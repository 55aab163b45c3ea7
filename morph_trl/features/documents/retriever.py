"""Retrieves the parts of a document that best match a question, and prepends them to it within a token budget."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from morph_trl.data.attachments import DOCUMENT
from morph_trl.data.chat import escape_special_tokens
from morph_trl.data.problems import BrokenRow
from morph_trl.data.templates import encode_prompt
from morph_trl.features.components.active import active_components
from morph_trl.features.documents.document_module import DocumentConfig, DocumentModule
from morph_trl.features.documents.encoder import Document, open_encoder
from morph_trl.features.documents.questions import Question, questions_of
from morph_trl.features.documents.reading import PAGE_BREAK, read_document
from morph_trl.features.documents.reranking import Candidates
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Message, Row

Prompt = TypeVar("Prompt", str, list[Message])
NAME = DocumentConfig.name
_MAX_MISSES = 8  # the search ends after this many parts that do not fit the remaining budget
_BASELINE_CONFIGS: WeakKeyDictionary[nn.Module, DocumentConfig] = WeakKeyDictionary()


@dataclass(frozen=True)
class Part:
    """A retrieved part of a document.

    Attributes:
        number: Its 1-based index in the document.
        text: Its text.
        score: Its cosine similarity with the question.
        line: The 1-based line on which it starts. None in a PDF.
        page: The 1-based page on which it starts. None outside a PDF.
    """

    number: int
    text: str
    score: float
    line: int | None
    page: int | None


@dataclass
class Shown:
    """A row after retrieval, and what was retrieved for its last question. `parts` is None without a document."""

    row: Row
    parts: list[Part] | None = None
    passages: str = ""


def with_document(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, document: str | Path
) -> tuple[Prompt, list[Part]]:
    """Prepend the best parts of a document to a prompt's last question, as in training.

    Args:
        model: A model. One without a `document_module` gets the default encoder, untrained.
        tokenizer: The model's tokenizer, which counts the budget.
        prompt: A question, or a list of messages.
        document: A text, or the path of a text, Markdown or PDF file.

    Returns:
        The new prompt, and the parts in it.
    """
    if not questions_of({"prompt": prompt}):
        raise MorphError("The prompt must be a question as text, or a list of messages with a user's turn.")
    retriever = Retriever.of(model) or Retriever(DocumentConfig(), model.device)
    (shown,) = retriever.show(tokenizer, [{"prompt": prompt, DOCUMENT: document or " "}])
    return shown.row["prompt"], shown.parts or []


def lend_documents(model: PreTrainedModel, config: DocumentConfig) -> None:
    """Give a baseline without a `document_module` the encoder and budget of `config`, with no projection."""
    _BASELINE_CONFIGS[model] = config


def document_text(document: object, where: str = "") -> str:
    """Read a document. `where` prefixes the error message."""
    try:
        return read_document(document)
    except BrokenRow as broken:
        message = f"{where}{broken}."
        raise MorphError(message[0].upper() + message[1:]) from None


def by_document(rows: Sequence[Row], first: int = 0) -> Iterator[tuple[str, list[int]]]:
    """Yield each distinct document's text and the indices of its rows. `first` offsets row numbers in errors."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        if document := row.get(DOCUMENT):
            groups[document if isinstance(document, str) else repr(document)].append(index)
    for indices in groups.values():
        where = f"row {first + indices[0] + 1}: " if first or len(rows) > 1 else ""
        yield document_text(rows[indices[0]][DOCUMENT], where), indices


class Retriever:
    """Ranks the parts of documents against questions.

    Args:
        config: The encoder, the size of a part and the token budget.
        device: Where the encoder runs.
        projection: The query projection [width, width]. None or an empty tensor means the identity.
        rerank_share: The weight of late interaction among the best parts, from 0 to 1.
    """

    def __init__(
        self, config: DocumentConfig, device: torch.device, projection: Tensor | None = None, rerank_share: float = 0.0
    ) -> None:
        self.config, self.encoder, self.rerank_share = config, open_encoder(config.encoder, device), rerank_share
        if projection is None or not projection.numel():
            projection = torch.eye(self.encoder.width)
        self.projection = projection.float().cpu()
        if len(self.projection) != self.encoder.width:
            raise MorphError(
                f"{config.encoder} is not the encoder that the adapter was trained with: its width differs."
            )
        if config.part_tokens > (most := self.encoder.length - self.encoder.tokenizer.num_special_tokens_to_add()):
            raise MorphError(f"`part_tokens` of {NAME} must be at most {most}, which is all that its encoder reads.")

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Retriever | None":
        """Return the model's retriever, untrained while switched off, or that of `lend_documents`."""
        active = active_components(model)
        if active is not None and isinstance(own := active.components.get(NAME), DocumentModule):
            trained = (own.projection, float(own.rerank_share)) if NAME in active.parts else (None, 0.0)
            return cls(own.config, model.device, *trained)
        return cls(_BASELINE_CONFIGS[model], model.device) if model in _BASELINE_CONFIGS else None

    def show(self, tokenizer: PreTrainedTokenizerBase, rows: Sequence[Row], first: int = 0) -> list[Shown]:
        """Prepend the retrieved parts to each question of `rows`, and log how many get none."""
        shown, without_question, over_budget = [Shown(row) for row in rows], 0, 0
        for text, indices in by_document(rows, first):
            document = self.encoder.document(text, self.config.part_tokens)
            asked = [(index, question) for index in indices for question in questions_of(rows[index])]
            without_question += len(indices) - len({index for index, _ in asked})
            vectors = normalize(self.encoder([question.text for _, question in asked]) @ self.projection, dim=-1)
            for (index, question), vector in zip(asked, vectors, strict=True):
                scores = document.vectors @ vector
                order = self.order(document, question.text, scores)
                chosen = _select_parts(tokenizer, document, question, order, self.config.budget)
                row, passages = shown[index].row, _join_parts(tokenizer, document, chosen)
                if chosen:
                    row = row | {question.column: question.after(passages, row[question.column])}
                over_budget += not chosen
                shown[index] = Shown(row, _describe_parts(document, chosen, scores), passages)
        if without_question:
            logger.warning(f"Rows with a `document` but no question, which are not shown it: {without_question:,}.")
        if over_budget:
            logger.warning(
                f"Questions that leave no room for a part of their document in {self.config.budget:,} tokens: "
                f"{over_budget:,}. Shorten them or the system message, or train with a larger `budget` of {NAME}."
            )
        return shown

    def order(self, document: Document, question: str, cosines: Tensor) -> Tensor:
        """Return the indices of the parts, the best first."""
        if not self.rerank_share:
            return cosines.argsort(descending=True, stable=True)
        return Candidates.of(self.encoder, document, question, cosines).reranked(self.rerank_share)


def _select_parts(
    tokenizer: PreTrainedTokenizerBase, document: Document, question: Question, order: Tensor, budget: int
) -> list[int]:
    """Pick parts greedily in `order` while the prompt fits in `budget` tokens. Return them in document order."""
    remaining, chosen, misses = budget - prompt_size(tokenizer, question, ""), [], 0
    for index in map(int, order.numpy()):
        size = len(tokenizer.encode(_join_parts(tokenizer, document, [index]) + "\n\n", add_special_tokens=False))
        if size <= remaining:
            chosen.append(index)
            remaining -= size
        elif (misses := misses + 1) == _MAX_MISSES:
            break
    # Tokens can merge across the joins, so the sum above is approximate.
    while chosen and prompt_size(tokenizer, question, _join_parts(tokenizer, document, sorted(chosen))) > budget:
        chosen.pop()
    return sorted(chosen)


def prompt_size(tokenizer: PreTrainedTokenizerBase, question: Question, passages: str) -> int:
    """Count the prompt's tokens without earlier turns, which in a long conversation would use up the budget."""
    text = f"{passages}\n\n{question.text}" if passages else question.text
    turns = [*question.system, {"role": "user", "content": text}]
    return len(encode_prompt(tokenizer, turns if tokenizer.chat_template else text))


def _join_parts(tokenizer: PreTrainedTokenizerBase, document: Document, indices: Sequence[int]) -> str:
    """Join parts with blank lines, but keep the space or line break between adjacent ones."""
    pieces = []
    for place, index in enumerate(indices):
        start, stop = document.spans[index]
        if place:
            gap = document.text[document.spans[index - 1][1] : start] if indices[place - 1] == index - 1 else "\n\n"
            pieces.append(gap if gap in ("", " ", "\n") else " " if not gap.strip(" \t") else "\n\n")
        pieces.append(document.text[start:stop])
    # A document is untrusted text: it must not inject special tokens or media placeholders.
    text = escape_special_tokens(tokenizer, "".join(pieces).replace(PAGE_BREAK, "\n"))
    return text.replace("<image>", "< image>").replace("<video>", "< video>")


def _describe_parts(document: Document, indices: Sequence[int], scores: Tensor) -> list[Part]:
    text, paged, parts = document.text, document.text.endswith(PAGE_BREAK), []
    place, counted = 1, 0
    for index in indices:
        start, stop = document.spans[index]
        place, counted = place + text.count(PAGE_BREAK if paged else "\n", counted, start), start
        line, page = (None, place) if paged else (place, None)
        parts.append(Part(index + 1, text[start:stop], float(scores[index]), line, page))
    return parts
