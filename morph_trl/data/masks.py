"""Loss masks: the character spans of a rendered text that are trained, and their tokens.

Spans come from rendering the conversation turn by turn, never from searching for a marker, which a user's text could
quote. The text is then tokenized span by span, so that no token straddles the boundary between prompt and answer.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from os.path import commonprefix

from morph_trl.data.attachments import IMAGES, MARKER_START
from morph_trl.data.chat import MARK, Chat, TurnEnding, render, template_support, turn_ending
from morph_trl.data.coverage import coverage_warnings
from morph_trl.data.defaults import template_reads
from morph_trl.data.hooks import data_feature
from morph_trl.data.reasoning import THINK, keyed_reasoning, without_reasoning
from morph_trl.data.segments import Segmenter
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Message, Tokenizer

IGNORE = -100
# Characters of left context that a piece is tokenized with; more than any special token's length.
CONTEXT = 64


@dataclass
class MarkedText:
    """A text, and the character spans of it that are trained."""

    text: str
    spans: list[tuple[int, int]]
    raw: bool = False  # not templated, so the tokenizer's BOS is prepended
    warnings: dict[str, str] = field(default_factory=dict)
    options: JsonDict = field(default_factory=dict)  # the `chat_template_kwargs` that it was rendered with


def is_answer(turn: Message) -> bool:
    """Whether a turn is trained: a non-empty assistant turn that is not masked by OpenAI's `weight: 0`."""
    said = turn["content"].strip() or turn.get("tool_calls") or keyed_reasoning(turn)
    return turn["role"] == "assistant" and bool(said) and turn.get("weight") != 0


def has_prefill(messages: list[Message], options: JsonDict) -> bool:
    """Whether a prompt ends with a partial assistant turn, which the model is to continue."""
    ends_so = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return ends_so and options.get("continue_final_message") is not False


def render_prompt(tokenizer: Tokenizer, chat: Chat, options: JsonDict) -> str:
    """The text that the model continues: `chat` with the generation prompt, or `chat` up to the end of its prefill."""
    prefilled, options = has_prefill(chat.messages, options), _for_template(options)
    *before, last = chat.messages or [{}]
    if not prefilled:
        return render(tokenizer, chat.messages, prompt=True, **{"tools": chat.tools, **options})
    markup, content = template_support(tokenizer).markup or THINK, last["content"]
    reasoning_open = content.lstrip().startswith(markup.open) and markup.close not in content
    if reasoning_open or not (content or keyed_reasoning(last)):
        prompt = render(tokenizer, before, prompt=True, **{"tools": chat.tools, **options})
        return markup.continuing(prompt, content) if content else prompt
    whole = Chat([*before, last | {"content": content + MARK, "weight": 1}], chat.tools, len(before), chat.as_text)
    text, found, _ = mark_chat(tokenizer, whole, turn_ending(tokenizer), options).text.rpartition(MARK)
    if not found:
        raise MorphError("the prompt ends with an assistant turn, and the chat template cannot continue it")
    return text


def _for_template(options: JsonDict) -> JsonDict:
    return {key: value for key, value in options.items() if key != "continue_final_message"}


def mark_chat(tokenizer: Tokenizer, chat: Chat, ending: TurnEnding, options: JsonDict) -> MarkedText:
    """Render `chat` and find the span of each assistant turn from `chat.answer` on, including its stop token.

    Where the template allows, the last answer follows exactly the prompt used at inference. So reasoning is inserted if
    the template strips it (DeepSeek-R1), an empty reasoning block that only the prompt has is kept (Gemma 4), and
    `enable_thinking` is set to match the answer if the row does not set it (Qwen3.5).
    """
    support, options = template_support(tokenizer), _for_template(options)
    *before, last = chat.messages
    markup, answered = support.markup or THINK, bool(before) and len(before) >= chat.answer and is_answer(last)
    reasoning, answer = markup.split(last)
    stripped = answered and support.markup is not None and not (support.reasoning_key or support.reasoning_inline)
    # An empty turn has no span, so `MARK` stands in for the answer of a turn that is all reasoning.
    content = answer if answer or "tool_calls" in last else MARK
    bare = replace(chat, messages=[*before, without_reasoning(last, content)]) if stripped else chat
    marked = _mark_turns(tokenizer, bare, ending, options)
    written, differs = None, "prompt_differs" in marked.warnings
    if answered and (differs or (stripped and reasoning)):
        prompt = render(tokenizer, before, prompt=True, **{"tools": chat.tools, **options})
        closed, opened = (prompt.rstrip().endswith(tag) for tag in (markup.close, markup.open))
        if closed and not reasoning:
            _replace_prompt(marked, prompt, prompt)
        elif stripped and not closed and (reasoning or opened):
            if _replace_prompt(marked, prompt, markup.continuing(prompt, markup.block(reasoning))):
                written = len(before)
        elif "enable_thinking" not in options and template_reads(str(tokenizer.chat_template), "enable_thinking"):
            other = mark_chat(tokenizer, chat, ending, options | {"enable_thinking": bool(reasoning)})
            if "prompt_differs" not in other.warnings:
                other.warnings["thinking_set"] = f"enable_thinking is set to {bool(reasoning)}"
                return other
    if stripped and content == MARK:
        start, end = marked.spans.pop()
        marked.text = marked.text[:start] + marked.text[start:].replace(MARK, "", 1)
        marked.spans.append((start, end - len(MARK)))
    marked.warnings |= coverage_warnings(tokenizer, chat, marked.text, options, written)
    marked.options = options
    return marked


def _replace_prompt(marked: MarkedText, prompt: str, opening: str) -> bool:
    """Replace everything before the last answer by `opening`, which is `prompt` plus any trained text after it.

    Returns False, and changes nothing, if `prompt` renders the earlier answers differently.
    """
    *earlier, (start, end) = marked.spans
    if earlier and not prompt.startswith(marked.text[: earlier[-1][1]]):
        return False
    marked.text = opening + marked.text[start:]
    marked.spans[-1] = (len(prompt), len(opening) + end - start)
    marked.warnings.pop("prompt_differs", None)
    return True


def _mark_turns(tokenizer: Tokenizer, chat: Chat, ending: TurnEnding, options: JsonDict) -> MarkedText:
    """The spans of the assistant turns in the template's unmodified rendering."""
    messages = chat.messages
    options = {"tools": chat.tools, **options}

    def closed(turns: list[Message]) -> str:
        text = render(tokenizer, turns, **options)
        left_open = ending.trailer is None and turns[-1]["role"] == "assistant" and not text.endswith(ending.stop)
        return text + ending.stop if left_open else text

    def text_start(index: int) -> int:
        """The offset of a turn's content, found by rendering with `MARK` in its place."""
        swapped = {key: value for key, value in messages[index].items() if key in ("role", "name", "tool_call_id")}
        before = [*messages[:index], swapped | {"content": MARK}]
        try:
            other = render(tokenizer, before + messages[index + 1 :], **options)
        except MorphError:  # a tool's result may need the call that was swapped out
            other = render(tokenizer, before, **options)
        return _outside_tokens(text, len(commonprefix([other.partition(MARK)[0], text])), ending)

    text = closed(messages)
    marked = MarkedText(text, [])
    for index in range(chat.answer, len(messages)):
        if not is_answer(messages[index]):
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
                marked.warnings["empty_turn"] = f"turn {index + 1} is empty, and is not trained"
            continue
        last = index == len(messages) - 1
        prompt = render(tokenizer, messages[:index], prompt=True, **options) if index else None
        if prompt is not None and text.startswith(prompt):
            start = len(prompt)
        else:
            start = text_start(index)
            if prompt is not None and last:
                extra = prompt[len(commonprefix([prompt, text])) :]
                marked.warnings["prompt_differs"] = (
                    f"at inference the template ends the prompt with {extra[-40:]!r}, which it omits before an answer"
                )
        turn = _without_trailer(text if last else closed(messages[: index + 1]), ending)
        if text.startswith(turn):
            end = len(turn)
        elif ending.trailer is None and text.startswith(bare := turn.removesuffix(ending.stop)):
            # Such a template ends a turn by opening the next, with a token that depends on who speaks.
            following = (token for token in ending.tokens if text.startswith(token, len(bare)))
            end = len(bare) + max(map(len, following), default=0)
        else:  # the template renders a turn differently once others follow it, as Qwen3's does
            end = _last_stop(text, start, text_start(index + 1), turn, ending)
        start = max(start, marked.spans[-1][1] if marked.spans else 0)
        if end <= start:
            raise MorphError(f"turn {index + 1} cannot be found in what the chat template renders")
        marked.spans.append((start, end))
    return marked


def _without_trailer(text: str, ending: TurnEnding) -> str:
    if ending.trailer and text.endswith(ending.stop + ending.trailer):
        return text.removesuffix(ending.trailer)
    return text.rstrip()  # a tool call may end with a token of its own


def _last_stop(text: str, start: int, limit: int, turn: str, ending: TurnEnding) -> int:
    stops = {ending.stop, ending.history_stop, *(token for token in ending.tokens if turn.endswith(token))}
    return max((at + len(stop) for stop in stops if (at := text.rfind(stop, start, limit)) >= 0), default=0)


def _outside_tokens(text: str, position: int, ending: TurnEnding) -> int:
    """`position`, moved back to the start of the special token that it falls in."""
    for token in ending.tokens:
        at = text.find(token, max(0, position - len(token) + 1), position + len(token) - 1)
        if 0 <= at < position:
            return at
    return position


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Token ids with no special tokens added. A media marker expands to its ids."""

    def plain(pieces: list[str]) -> list[list[int]]:
        return tokenizer(pieces, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    if any(MARKER_START in text for text in texts):
        return data_feature(IMAGES).encode(plain, texts)
    return plain(texts) if texts else []


def bos_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids that the tokenizer prepends to any text: its BOS, or none."""
    ids = tokenizer("a")["input_ids"]
    return ids[: ids.index(encode(tokenizer, ["a"])[0][0])]


def with_bos(ids: list[int], opening: list[int]) -> list[int]:
    """`ids` with exactly one BOS, whether or not the text spelled it out."""
    return ids if ids[: len(opening)] == opening else opening + ids


def tokenize(
    tokenizer: Tokenizer, rows: list[MarkedText], segmenter: Segmenter | None = None
) -> list[tuple[list[int], list[int]]]:
    """The `input_ids` and `labels` of each row, from one call to the tokenizer. A `segmenter` only saves time."""
    if any(MARKER_START in row.text for row in rows):
        segmenter = None
    pieces = [_pieces(row, segmenter) for row in rows]
    texts = [text for row in pieces for context, piece, _ in row for text in (context, context + piece)]
    encoded = iter(segmenter.encode(partial(encode, tokenizer), texts) if segmenter else encode(tokenizer, texts))
    opening = bos_ids(tokenizer) if any(row.raw for row in rows) else []
    results = []
    for row, parts in zip(rows, pieces, strict=True):
        ids: list[int] = []
        labels: list[int] = []
        for _, piece, trained in parts:
            before, joined = next(encoded), next(encoded)
            new = joined[len(before) :] if joined[: len(before)] == before else _continuation(tokenizer, piece)
            ids += new
            labels += new if trained else [IGNORE] * len(new)
        if row.raw:
            ids = with_bos(ids, opening)
            labels = [IGNORE] * (len(ids) - len(labels)) + labels
        results.append((ids, labels))
    return results


def _pieces(row: MarkedText, segmenter: Segmenter | None) -> list[tuple[str, str, bool]]:
    """The text cut at its span edges, as (left context, piece, whether it is trained)."""
    pieces, start, trained = [], 0, False
    for end in (*chain.from_iterable(row.spans), len(row.text)):
        if start < end:
            context = row.text[max(0, start - CONTEXT) : start]
            pieces.append((segmenter.last(context) if segmenter else context, row.text[start:end], trained))
        start, trained = end, not trained
    return pieces


def _continuation(tokenizer: Tokenizer, piece: str) -> list[int]:
    """The tokens of a piece that would merge with its left context.

    Encoded alone, it would gain SentencePiece's leading space. So it is encoded after a character that it does not
    merge with.
    """
    for anchor in ("\n", "0", "~", "\x00"):
        before, joined = encode(tokenizer, [anchor, anchor + piece])
        if before and joined[: len(before)] == before:
            return joined[len(before) :]
    return encode(tokenizer, [piece])[0]
