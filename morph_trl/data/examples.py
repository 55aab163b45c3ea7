"""Turning a row into token ids and labels, or into the reason why it is dropped."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from os.path import commonprefix

from morph_trl.data.attachments import DOCUMENT, MEDIA
from morph_trl.data.chat import Chat, TurnEnding, adapt_chat, as_messages, template_kwargs, turn_ending
from morph_trl.data.coverage import SpecialTokens, coverage_warnings
from morph_trl.data.hooks import attached_digests, data_features, normalize_row
from morph_trl.data.masks import IGNORE, MarkedText, has_prefill, is_answer, mark_chat, render_prompt, tokenize
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.data.reasoning import keyed_reasoning
from morph_trl.data.segments import Segmenter, segmenter_for
from morph_trl.data.settings import Settings
from morph_trl.data.summary import PHRASES
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Message, Row, Tokenizer

_SCORED_RESULT = "an answer holds a tool's result; end the pair at the call, or start after it"
_PREFILL = "the prompt ends with an assistant turn, which the model continues"


@dataclass
class EncodedRow:
    """The result of encoding one row."""

    ids: dict[str, list[int]] = field(default_factory=dict)
    left_out: str = ""  # the key in `notes` that says why; empty for a row that is kept
    notes: dict[str, str] = field(default_factory=dict)  # kind: message
    length: int = 0  # of the longest sequence, before truncation
    tokens: int = 0
    trained: int = 0
    digest: int = 0  # of the untruncated text, to find duplicates
    options: JsonDict = field(default_factory=dict)  # the `chat_template_kwargs` that it was rendered with

    def leave_out(self, kind: str, message: str) -> None:
        self.ids, self.left_out, self.notes = {}, kind, {kind: message}


class DropCounter:
    """Counts the rows that are dropped or changed during training, and logs each count at 1, 10, 100..."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.kept = 0

    def keeps(self, example: EncodedRow, skip_broken: bool) -> bool:
        if example.left_out == "broken" and not skip_broken:
            raise MorphError(
                f"A row cannot be prepared: {example.notes['broken']}. `skip_broken` leaves such rows out."
            )
        for kind, message in example.notes.items():
            self.counts[kind] += 1
            if str(self.counts[kind]).rstrip("0") == "1":
                fate = "left out" if example.left_out else "kept"
                logger.warning(f"{fate} so far: {self.counts[kind]:,} {PHRASES[kind]} (latest: {message})")
        self.kept += not example.left_out
        return not example.left_out


class _LeftOut(Exception):
    """Raised with a kind and a message for a row that is valid but has nothing to train on."""


def row_hash(value: object) -> int:
    """A 63-bit hash of `repr(value)`, stable across processes. Saved holdouts depend on its values."""
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=8).digest()) >> 1


def question_digest(row: Row, text_field: str, attached: bool = True) -> int:
    """A hash of a row's user turns, independent of dataset type, system turn and spacing; 0 if there are none."""
    if files := attached_digests(row) if attached else []:  # the same question about another file is another question
        with suppress(BrokenRow):
            row = normalize_row(row)
    for column in ("prompt", "messages", "conversations", "chosen", text_field, "input_ids"):
        if not row.get(column):
            continue
        if column == "input_ids":
            return row_hash(row[column])
        try:
            turns = as_messages(row[column], "user")
        except MorphError:
            return 0
        prompt_turns = [" ".join(turn["content"].split()) for turn in turns if turn["role"] == "user"]
        return row_hash(prompt_turns + files) if any(prompt_turns + files) else 0
    return 0


def _check_labelled_turn(turns: list[Message], example: EncodedRow) -> None:
    """A label is about the last assistant turn, and must not pass to an earlier one."""
    last = max(place for place, turn in enumerate(turns) if turn["role"] == "assistant")
    if not is_answer(turns[last]):
        raise _LeftOut("empty", "the last answer, which the label is about, is empty or has weight 0")
    if last > 1 and turns[last - 1]["role"] == "tool":
        example.notes["unscored_call"] = "the label trains the last answer, and not the tool calls before it"


class RowEncoder:
    """Encodes batches of rows. Training, the collator and `inspect` all use it.

    `form` comes from `form_of`. With `wrap`, plain-string prompts become a user turn. With `labelled`, a row has a
    `label`, and becomes its last answer and all that comes before it.
    """

    def __init__(self, tokenizer: Tokenizer, form: str, settings: Settings, wrap: bool, labelled: bool = False) -> None:
        self.tokenizer, self.form, self.settings, self.wrap = tokenizer, form, settings, wrap
        self.labelled = labelled
        self.features = data_features([placement.column for placement in settings.media])
        self._ending: TurnEnding | None = None
        self._special = SpecialTokens(tokenizer)

    @cached_property
    def _segmenter(self) -> Segmenter | None:
        return segmenter_for(self.tokenizer)

    def __call__(self, rows: list[Row]) -> list[EncodedRow]:
        examples = [EncodedRow() for _ in rows]
        texts: list[list[MarkedText]] = []
        for row, example in zip(rows, examples, strict=True):
            texts.append([])
            try:
                texts[-1] = self._mark(row, example)
                for text in texts[-1] if self.labelled else ():
                    del text.spans[:-1]
            except _LeftOut as reason:
                example.leave_out(*reason.args)
            except MorphError as error:
                example.leave_out("broken", str(error))
        segmenter = self._segmenter if len(rows) > 1 else None  # one row has nothing to share
        encoded = iter(tokenize(self.tokenizer, [text for group in texts for text in group], segmenter))
        for row, example, group in zip(rows, examples, texts, strict=True):
            sequences = [next(encoded) for _ in group]
            for text in group:
                example.notes |= text.warnings
                example.options = text.options
            if example.left_out:
                continue
            example.digest = row_hash([(text.text, text.spans) for text in group] or row["input_ids"])
            if self.form == "prompt":
                example.ids = {"prompt_ids": sequences[0][0]}
                example.length = example.tokens = len(sequences[0][0])
            elif self.form == "preference":
                self._finish_pair(example, sequences)
            else:
                self._finish(example, *(sequences[0] if sequences else self._given_tokens(row)))
            if self.labelled and not example.left_out:
                ids, labels = sequences[0]  # whole, as for a pair: TRL's collator truncates
                start = next(index for index, label in enumerate(labels) if label != IGNORE)
                example.ids = {"prompt_ids": ids[:start], "completion_ids": [x for x in labels if x != IGNORE]}
        return examples

    # Rows to text with trained spans

    def _mark(self, row: Row, example: EncodedRow) -> list[MarkedText]:
        if self.form == "preference":
            return self._mark_pair(row, example)
        if self.form == "prompt":
            return [self._mark_prompt(row, example)]
        if self.labelled and row["label"] not in (True, False):
            raise MorphError(f"`label` must be true or false, not {quote(row['label'])}")
        if not self.labelled and (row.get("label") is False or row.get("correct") is False):
            if not self.settings.keep_wrong:
                raise _LeftOut("bad_label", "the answer is labelled as bad")
            example.notes["wrong"] = "the answer is labelled as bad, and trains the verifier only"
        for feature in self.features:
            row = feature.insert_markers(row, self.settings, example.notes)
        if self.form == "tokens":
            ids, labels = self._given_tokens(row)
            if len(ids) != len(labels):
                raise MorphError(f"the row has {len(ids)} `input_ids` but {len(labels)} labels")
            if row.get("seq_lengths") and len(ids) > (self.settings.max_length or len(ids)):
                raise MorphError(f"the row is packed to {len(ids)} tokens, which is more than max_length")
            return []
        if self.form == "text":
            text = row[self.settings.dataset_text_field]
            if not isinstance(text, str | None):
                raise MorphError(f"`{self.settings.dataset_text_field}` is not text")
            return [self._mark_plain("", text or "", "text")]
        if self.form == "messages":
            turns = row["messages"] if "messages" in row else row["conversations"]
            if isinstance(turns, str):
                raise MorphError("the conversation is a string, not a list of messages; `read_dataset` parses those")
            return [self._mark_answer(row, _sharegpt_system(row), turns or [], "answer", example)]
        return [self._mark_answer(row, row["prompt"], row["completion"], "answer", example)]

    def _mark_prompt(self, row: Row, example: EncodedRow) -> MarkedText:
        turns = as_messages(row["prompt"] or "", "user")
        if not any(turn["content"].strip() for turn in turns):
            raise _LeftOut("empty", "the prompt is empty")
        if isinstance(row["prompt"], str) and not self.wrap:
            return MarkedText(row["prompt"], [], raw=True)
        if "tool_calls" in turns[-1]:
            raise MorphError("the prompt ends with a tool call; add its result, or end the prompt before the call")
        options = template_kwargs(row.get("chat_template_kwargs"))
        chat = self._adapt(row, turns, [], example)
        text = render_prompt(self.tokenizer, chat, options)
        if prefilled := has_prefill(turns, options):
            example.notes["prefill"] = _PREFILL
        warnings = coverage_warnings(self.tokenizer, chat, text, options, len(chat.messages) - 1 if prefilled else None)
        return MarkedText(text, [], warnings=warnings, options=options)

    def _adapt(self, row: Row, prompt: list[Message], answer: list[Message], example: EncodedRow) -> Chat:
        chat = adapt_chat(self.tokenizer, prompt, answer, row.get("tools"))
        if chat.as_text:
            example.notes["as_text"] = "tools or a system turn are written as text"
        questions = [turn["content"] for turn in prompt + answer if turn["role"] == "user"]
        if not all(map(str.strip, questions)) and not row.get(DOCUMENT):  # an image is a marker in the text by now
            example.notes["empty_prompt"] = "a user turn is empty"
        example.notes |= self._special.in_chat(chat)
        return chat

    def _mark_pair(self, row: Row, example: EncodedRow) -> list[MarkedText]:
        prompt, chosen, rejected = split_pair(row)
        if isinstance(chosen, str) and chosen == rejected and "prompt" not in row:
            raise _LeftOut("equal", "the chosen and rejected answers are the same")
        sides = [
            self._mark_answer(row, prompt, answer, f"{name} answer", example)
            for name, answer in (("chosen", chosen), ("rejected", rejected))
        ]
        if sides[0].text == sides[1].text:
            raise _LeftOut("equal", "the chosen and rejected answers are the same")
        if any(turn["role"] == "tool" for side in (chosen, rejected) for turn in as_messages(side, "assistant")):
            example.notes["scored_result"] = _SCORED_RESULT
        return sides

    def _mark_answer(self, row: Row, prompt: Json, answer: Json, name: str, example: EncodedRow) -> MarkedText:
        if not answer:
            raise _LeftOut("empty", f"the {name} is empty")
        if prompt is None:
            raise MorphError("the row has no prompt")
        if isinstance(prompt, str) and isinstance(answer, str):
            if not prompt.strip():
                example.notes["empty_prompt"] = "the prompt is empty"
            if not self.wrap:
                return self._mark_plain(prompt, answer, name)
            answer = answer.removesuffix(self.tokenizer.eos_token or "")  # the template closes the turn
        turns = as_messages(answer, "assistant")
        if not any(map(is_answer, turns)):
            raise _LeftOut("empty", f"the {name} is empty" if len(turns) == 1 else "no assistant turn has any text")
        if self.labelled:
            _check_labelled_turn(turns, example)
        prompt_turns, options = as_messages(prompt, "user"), template_kwargs(row.get("chat_template_kwargs"))
        self._ending = self._ending or turn_ending(self.tokenizer)
        first = turns[0]
        continues = first["role"] == "assistant" and "tool_calls" not in first and not keyed_reasoning(first)
        if not (continues and is_answer(first) and has_prefill(prompt_turns, options)):
            return mark_chat(self.tokenizer, self._adapt(row, prompt_turns, turns, example), self._ending, options)
        example.notes["prefill"] = _PREFILL
        joined = prompt_turns[-1] | first | {"content": prompt_turns[-1]["content"] + first["content"], "weight": 1}
        chat = self._adapt(row, prompt_turns[:-1], [joined, *turns[1:]], example)
        marked = mark_chat(self.tokenizer, chat, self._ending, options)
        prefill = render_prompt(self.tokenizer, adapt_chat(self.tokenizer, prompt_turns, [], row.get("tools")), options)
        start, end = marked.spans[0]
        marked.spans[0] = (max(start, min(len(commonprefix([prefill, marked.text])), end - 1)), end)
        return marked

    def _mark_plain(self, prompt: str, answer: str, name: str) -> MarkedText:
        eos = self.tokenizer.eos_token
        if eos is None:
            raise MorphError("the tokenizer has no EOS to end the text with; set `tokenizer.eos_token`")
        answer = answer.removesuffix(eos)
        if not answer.strip():
            raise _LeftOut("empty", f"the {name} is empty")
        text = prompt + answer + eos
        return MarkedText(
            text, [(len(prompt), len(text))], raw=True, warnings=self._special.in_plain(prompt, answer, name)
        )

    def _given_tokens(self, row: Row) -> tuple[list[int], list[int]]:
        ids = row["input_ids"] or []
        if row.get("labels") is not None:
            return ids, row["labels"]
        labels = ids
        whole = self.settings.completion_only_loss is False
        for column in ("assistant_masks",) if whole else ("completion_mask", "assistant_masks"):
            if row.get(column) is not None:
                labels = [label if bit else IGNORE for label, bit in zip(labels, row[column], strict=False)]
        return ids, labels

    # Truncation and statistics

    def _finish(self, example: EncodedRow, ids: list[int], labels: list[int]) -> None:
        if self.settings.completion_only_loss is False and self.form != "tokens":
            labels = ids
        if has_media := max(ids, default=0) >= MEDIA:
            labels = [IGNORE if label >= MEDIA else label for label in labels]
        lost = ids[: self.settings.window.start or 0] if has_media else []
        trainable = _predicted(labels)
        if not trainable:
            return example.leave_out("empty", "no token is trained")
        example.length = len(ids)
        example.tokens, example.trained = len(ids), trainable
        if len(ids) > (self.settings.max_length or len(ids)):
            # Truncating untrained tokens after the last answer is harmless.
            needed = len(ids) - next(offset for offset, label in enumerate(reversed(labels)) if label != IGNORE)
            ids, labels = ids[self.settings.window], labels[self.settings.window]
            example.tokens, example.trained = len(ids), _predicted(labels)
            size = f"{example.length} tokens against a max_length of {self.settings.max_length}"
            if not example.trained:
                return example.leave_out("cut_off", f"the whole answer is cut off: {size}")
            if max(lost, default=0) >= MEDIA:
                return example.leave_out("cut_media", f"an image or a video is cut off: {size}")
            if self.settings.truncation_mode == "keep_end":
                example.notes["cut"] = f"the start is cut off: {size}"
            elif len(ids) < needed:
                example.notes["cut"] = f"the end is cut off: {size}"
        example.ids = {"input_ids": ids[:], "labels": labels[:]}  # they may be one list, or the row's own
        example.trained *= "wrong" not in example.notes

    def _finish_pair(self, example: EncodedRow, sequences: list[tuple[list[int], list[int]]]) -> None:
        (chosen, _), (rejected, _) = sequences
        starts = [next((i for i, label in enumerate(labels) if label != IGNORE), 0) for _, labels in sequences]
        shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), len(chosen))
        start = min(*starts, shared)
        example.length = max(len(chosen), len(rejected))
        size = f"{example.length} tokens against a max_length of {self.settings.max_length}"
        if chosen == rejected:
            return example.leave_out("equal", "the chosen and rejected answers have the same tokens")
        # TRL's collator truncates pairs. This only predicts the result.
        seen = [ids[self.settings.window] for ids in (chosen, rejected)]
        if seen[0] == seen[1] or len(seen[0]) < 2:
            return example.leave_out("cut_off", f"all that tells the answers apart is cut off: {size}")
        if example.length > max(map(len, seen)):
            side = "start" if self.settings.truncation_mode == "keep_end" else "end"
            example.notes["cut"] = f"the {side} is cut off: {size}"
        example.tokens = sum(map(len, seen))
        for ids in (chosen, rejected):
            example.trained += sum(([False] * start + [True] * (len(ids) - start))[self.settings.window][1:])
        example.ids = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}


def _predicted(labels: list[int]) -> int:
    """The number of labels that carry loss. The first token is never predicted."""
    following = labels[1:]
    return len(following) - following.count(IGNORE)


def _sharegpt_system(row: Row) -> list[Message]:
    """The system turn that a raw ShareGPT row keeps in a separate column."""
    return [{"role": "system", "content": row["system"]}] if row.get("conversations") and row.get("system") else []


def split_pair(row: Row) -> tuple[Json, Json, Json]:
    """A pair's prompt, chosen and rejected. An implicit prompt is the common prefix of the two sides, as in TRL."""
    prompt = row["prompt"] if "prompt" in row else row.get("conversations")
    if isinstance(prompt, list):
        prompt = _sharegpt_system(row) + prompt
    chosen, rejected = row["chosen"], row["rejected"]
    if not chosen or not rejected:
        return prompt or "", chosen or None, rejected or None
    if isinstance(chosen, str) and isinstance(rejected, str):
        if "prompt" in row or prompt is not None:
            return prompt, chosen, rejected
        shared = commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" ")
        return shared, chosen[len(shared) :], rejected[len(shared) :]
    good: list[Message] = as_messages(chosen, "assistant")
    bad: list[Message] = as_messages(rejected, "assistant")
    if prompt and (not isinstance(prompt, str) or good[0]["role"] == "assistant"):
        return prompt, good, bad
    last = min(len(good), len(bad)) - 1
    split = next((index for index in range(last) if good[index] != bad[index]), last)
    if not split or good[split]["role"] != "assistant":
        raise MorphError("the row has no prompt, and its two conversations do not share one")
    return good[:split], good[split:], bad[split:]
