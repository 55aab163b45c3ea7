"""The rows of latent training: a prompt, its answer at each stage of the curriculum, and the texts of its targets."""

import re
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.masks import IGNORE, encode
from morph_trl.data.prepare import prepare
from morph_trl.data.settings import form_of
from morph_trl.feature import Rows
from morph_trl.features.components.marks import last_answer
from morph_trl.features.latent.config import LatentConfig, refuse
from morph_trl.features.latent.results import result_of
from morph_trl.features.latent.steps import MAX_STEP_TOKENS
from morph_trl.rewards.extraction import gold_answer
from morph_trl.trainers.config import data_settings
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict

PAD = "<pad>"
SHORTENED = "the model writes no steps, so only the closing line of each answer is kept"
_CLOSING = re.compile(r"####|(?i:the (final )?answer is)")
_NOTE = re.compile(r"<<([^<>\n]+)>>")
_FORMATTED = re.compile(r"Q: (.*)\nA:", re.DOTALL)


@dataclass(frozen=True)
class Worked:
    """A step-by-step solution, split into its reasoning steps and the closing line that states the answer."""

    text: str
    steps: list[str]
    closing: str
    final: str | None  # the final value, if one can be read

    @classmethod
    def of(cls, text: str, gold: object = None) -> "Worked":
        """A step is a line; in an answer of one line, a sentence."""
        final = gold_answer(gold) or gold_answer(text)
        parts = re.split(r"(?<=\n)(?=\S)" if "\n" in text else r"(?<=\w[.!?] )(?=\S)|(?<=\$\. )(?=\S)", text)
        if final is None or _CLOSING.match(parts[-1]) or text == final:
            return cls(text, parts[:-1], parts[-1], final)
        return cls(text, parts, f"\\boxed{{{final}}}" if "\\boxed" in text else f"#### {final}", final)

    def without(self, share: int, of: int) -> str:
        """The text without the first `share / of` of its steps, rounded up."""
        removed = -(-len(self.steps) * share // of)
        return self.closing if removed == len(self.steps) else self.text[sum(map(len, self.steps[:removed])) :]

    def latent_steps(self, count: int) -> list[str]:
        """What each of `count` latents stands for: the steps' notes such as <<48/2=24>> if they have any, or the steps.

        With more steps than latents, neighbours share one. With fewer, the last latents stand for nothing.
        """
        steps = _NOTE.findall("".join(self.steps)) or [step.strip() for step in self.steps]
        edges = [-(-max(len(steps), count) * part // count) for part in range(count + 1)]
        return ["\n".join(steps[start:end]) for start, end in pairwise(edges)]

    def before_value(self) -> str:
        """The closing line up to the final value, or up to its last word if that is written otherwise."""
        found = self.closing.rfind(self.final) if self.final else -1
        return self.closing[: found if found >= 0 else self.closing.rfind(" ") + 1].rstrip()

    def targets(self, kind: str, count: int) -> list[str]:
        """The InfoNCE target texts for `count` latents. `kind` is the config's `latent_target`."""
        if kind == "chunks":
            return chunks(self.text, count)
        if kind == "steps":
            return [step or PAD for step in self.latent_steps(count)]
        return [self.text if kind == "full" else f"#### {self.final or self.closing}"]


def chunks(text: str, count: int) -> list[str]:
    """`count` parts of equal length in characters. The first `len(text) % count` are one longer."""
    size, longer = divmod(len(text), count)
    edges = [part * size + min(part, longer) for part in range(count + 1)]
    return [text[start:end] or PAD for start, end in zip(edges, edges[1:], strict=False)]


class LatentRows:
    """A dataset, tokenized for every curriculum stage. `summary` counts the rows, and `notes` the truncations."""

    def __init__(
        self, dataset: Rows, tokenizer: PreTrainedTokenizerBase, args: LatentConfig, skip_broken: bool = False
    ) -> None:
        dataset = as_prompts(dataset)
        prepared, self.summary = prepare(dataset, tokenizer, "sft", data_settings(args, skip_broken))
        self.prompts, whole = [], []
        for row in prepared.to_list():
            answer = last_answer(row["labels"])
            self.prompts.append(row["input_ids"][: answer.start])
            whole.append(row["input_ids"][answer.start : answer.stop])
        texts = tokenizer.decode([ids[:-1] for ids in whole], clean_up_tokenization_spaces=False)
        golds = list(dataset["answer"]) if "answer" in dataset.column_names else [None] * len(dataset)
        self.worked = [Worked.of(text.strip(), golds[i]) for text, i in zip(texts, self.summary.indices, strict=True)]

        # By the number of latents. The last entry serves all further stages.
        self.answers = [] if args.answer_only else [whole]
        stages = args.num_latents if args.curriculum_steps else int(args.answer_only)
        for stage in range(1, stages + 1):
            shorter = _after_prompt(tokenizer, [worked.without(stage, stages) for worked in self.worked])
            self.answers.append([[*ids, tokenizer.eos_token_id] for ids in shorter])
        unread = sum(worked.final is None for worked in self.worked) if stages or args.latent_target == "final" else 0
        self.notes = self._truncate(tokenizer, args.max_prompt_length, args.max_answer_length)
        if unread:
            self.notes += f"; {unread:,} answers state no final value, so their last line stands for it"
        self.steps = self._encode_steps(tokenizer, args.num_latents) if args.step_weight else []
        self.results = self._encode_results(tokenizer, args.num_latents) if args.result_weight else []
        self.written: list[list[int]] = []
        # Like `answers`: the tokens from the final value on. 0 where the two forms do not end alike.
        self.tails: list[list[int]] = []
        if args.written_weight:
            self._encode_written(tokenizer, args.max_answer_length, drops_last=bool(args.self_distillation_weight))
        if (args.step_weight or args.written_weight) and (stepless := sum(not x.steps for x in self.worked)):
            self.notes += f"; {stepless:,} answers have no steps before their last line"

    def _encode_steps(self, tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[list[int]]]:
        texts = [worked.latent_steps(count) for worked in self.worked]
        distinct = list({text for own in texts for text in own})
        tokens = dict(zip(distinct, encode(tokenizer, distinct), strict=True))
        if cut := sum(len(tokens[text]) >= MAX_STEP_TOKENS for own in texts for text in own):
            self.notes += f"; {cut:,} steps are cut at {MAX_STEP_TOKENS} tokens for their decoder"
        ended = {text: [*ids, tokenizer.eos_token_id][:MAX_STEP_TOKENS] for text, ids in tokens.items()}
        return [[ended[text] for text in own] for own in texts]

    def _encode_results(self, tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[list[int]]]:
        texts = [[result_of(step) for step in worked.latent_steps(count)] for worked in self.worked]
        if (lacking := sum(not any(own) for own in texts)) == len(texts):
            raise MorphError("`result_weight` needs steps with numbers in them, and no row has one. Use `step_weight`.")
        if lacking:
            self.notes += f"; {lacking:,} answers have no step with a number for `result_weight`"
        distinct = list({text for own in texts for text in own})
        tokens = dict(zip(distinct, encode(tokenizer, distinct), strict=True))
        return [[tokens[text][:MAX_STEP_TOKENS] for text in own] for own in texts]

    def _encode_written(self, tokenizer: PreTrainedTokenizerBase, limit: int, drops_last: bool) -> None:
        eos, worked = tokenizer.eos_token_id, self.worked
        texts = ["".join(x.steps[:-1]) + x.closing if drops_last else x.text for x in worked]
        self.written = [[*ids, eos][:limit] for ids in _after_prompt(tokenizer, texts)]
        closings = _after_prompt(tokenizer, [x.closing for x in worked])
        openings = _after_prompt(tokenizer, [x.before_value() for x in worked])
        tails = [
            [*closing[len(commonprefix([closing, opening])) :], eos]
            for closing, opening in zip(closings, openings, strict=True)
        ]
        for stage in self.answers:
            forms = zip(tails, self.written, stage, strict=True)
            self.tails.append([len(x) * (a[-len(x) :] == x == b[-len(x) :]) for x, a, b in forms])
        if drops_last and (cut := self.tails[-1].count(0)):
            self.notes += f"; {cut:,} rows are cut in their written or latent form, and so are not self-distilled"

    def tail(self, row: int, stage: int) -> int:
        return self.tails[min(stage, len(self.tails) - 1)][row]

    def _truncate(self, tokenizer: PreTrainedTokenizerBase, prompt_limit: int, answer_limit: int) -> str:
        tail = encode(tokenizer, ["\nA:"])[0]
        if tokenizer.decode(tail) != "\nA:":  # SentencePiece opens a text with a space
            tail = tail[1:]
        long_prompts = sum(len(ids) > prompt_limit for ids in self.prompts)
        long_answers = sum(max(map(len, stages)) > answer_limit for stages in zip(*self.answers, strict=True))
        self.prompts = [
            ids[: prompt_limit - len(tail)] + tail if len(ids) > prompt_limit else ids for ids in self.prompts
        ]
        self.answers = [[ids[:answer_limit] for ids in stage] for stage in self.answers]
        return (
            f"of {len(self.prompts):,} rows, {long_prompts:,} prompts are cut at {prompt_limit} tokens "
            f"(`max_prompt_length`) and {long_answers:,} answers at {answer_limit} (`max_answer_length`)"
        )

    def longest(self) -> int:
        """The length in tokens of the longest prompt with its answer."""
        forms = filter(None, [*self.answers, self.written])
        return max(len(p) + len(a) for stage in forms for p, a in zip(self.prompts, stage, strict=True))

    def example(self, row: int, stage: int = -1) -> JsonDict:
        prompt, answer = self.prompts[row], self.answers[min(stage, len(self.answers) - 1)][row]
        return {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer, "row": row}

    def dataset(self) -> Dataset:
        """The rows as they are at the last stage."""
        return Dataset.from_list([self.example(row) for row in range(len(self.prompts))])


def latent_labels(tokens: list[list[list[int]]], rows: list[int], count: int) -> torch.Tensor:
    """Some rows' `steps` or `results` for the first `count` latents [rows, count, tokens], padded with IGNORE."""
    steps = [ids for row in rows for ids in tokens[row][:count]]
    width = max(map(len, steps))
    return torch.tensor([ids + [IGNORE] * (width - len(ids)) for ids in steps]).view(len(rows), count, width)


def check_rows(dataset: Rows) -> None:
    refuse({"a stream, as it draws negatives from all rows": not hasattr(dataset, "__len__")})
    if isinstance(dataset, Dataset):
        refuse({f"rows with `{name}`": name in dataset.column_names for name in ATTACHMENTS})
        if not _qa_columns(dataset) and form_of(dataset.column_names, "sft") in ("text", "tokens"):
            raise MorphError("Latent training needs questions with answers: `prompt` and `completion`, or `messages`.")


def _qa_columns(dataset: Dataset) -> tuple[str, str] | None:
    names = dataset.column_names
    question = next((name for name in ("prompt", "question", "problem") if name in names), None)
    answer = next((name for name in ("completion", "solution", "answer") if name in names), None)
    return (question, answer) if question and answer and "messages" not in names else None


def as_prompts(dataset: Rows) -> Dataset:
    """Rename GSM8K's or MATH's columns to `prompt` and `completion`, and strip a `Q:` and `A:` already there."""
    check_rows(dataset)
    if not isinstance(dataset, Dataset) or not len(dataset) or not (pair := _qa_columns(dataset)):
        return dataset

    def convert(row: JsonDict) -> JsonDict:
        prompt, answer = (row[name] for name in pair)
        found = _FORMATTED.fullmatch(prompt) if isinstance(prompt, str) else None
        answer = str(answer).strip() if isinstance(answer, str | int | float) else answer
        return {"prompt": found[1] if found else prompt, "completion": answer}

    return dataset if isinstance(dataset[0][pair[0]], list) and pair[1] == "completion" else dataset.map(convert)


def writes_no_steps(settings: JsonDict) -> bool:
    """Whether a model that was trained with `settings` gives only its closing line."""
    return bool(settings.get("answer_only") or settings.get("curriculum_steps"))


def as_answered(dataset: Rows, settings: JsonDict) -> Rows:
    """Strip the reasoning steps from answers and from both sides of pairs, if such a model writes none."""

    def closing(answer: Json, gold: object) -> Json:
        if isinstance(answer, str):
            return Worked.of(answer.strip(), gold).closing
        if answer and answer[-1]["role"] == "assistant" and isinstance(text := answer[-1]["content"], str):
            return [*answer[:-1], answer[-1] | {"content": closing(text, gold)}]
        return answer

    def shorten(row: JsonDict) -> JsonDict:
        sides = ("chosen", "rejected") if "prompt" in row or not isinstance(row.get("chosen"), str) else ()
        columns = ("messages" if "messages" in row else "completion", *sides)
        gold = dict.fromkeys(columns[:1], row.get("answer"))
        return {name: closing(row[name], gold.get(name)) for name in columns if name in row}

    return dataset.map(shorten) if writes_no_steps(settings) else dataset


def _after_prompt(tokenizer: PreTrainedTokenizerBase, answers: list[str]) -> list[list[int]]:
    """The tokens of each answer where it follows `A:` and a space."""
    skipped = len(encode(tokenizer, ["A:"])[0])
    return [ids[skipped:] for ids in encode(tokenizer, [f"A: {answer}" for answer in answers])]


@dataclass
class LatentCollator:
    """Prompts padded on the left and answers on the right, so that all prompts end in one column."""

    pad_id: int

    def __call__(self, examples: list[JsonDict]) -> dict[str, torch.Tensor]:
        starts = [example["labels"].count(IGNORE) for example in examples]
        prompt_width = max(starts)
        answer_width = max(len(example["labels"]) - start for example, start in zip(examples, starts, strict=True))
        batch: dict[str, list] = {"input_ids": [], "attention_mask": [], "labels": [], "row": []}
        for example, start in zip(examples, starts, strict=True):
            length = len(example["input_ids"])
            left, right = prompt_width - start, answer_width - length + start
            batch["input_ids"].append([self.pad_id] * left + example["input_ids"] + [self.pad_id] * right)
            batch["attention_mask"].append([0] * left + [1] * length + [0] * right)
            batch["labels"].append([IGNORE] * left + example["labels"] + [IGNORE] * right)
            batch["row"].append(example["row"])
        return {name: torch.tensor(values) for name, values in batch.items()}
