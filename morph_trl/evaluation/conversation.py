"""Talking to a saved model in the form that it was trained on, with its answer passed on as it is written."""

import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from morph_trl.data.chat import Message
from morph_trl.data.shapes import SKILL_PROMPT
from morph_trl.data.tags import LANGUAGE, split_prompt
from morph_trl.data.templates import encode_prompt, stop_token_ids, template_name
from morph_trl.errors import MorphError
from morph_trl.evaluation.completions import Decoding, with_template
from morph_trl.evaluation.documents import ask_about, chat_document
from morph_trl.log import logger, printable
from morph_trl.modeling.components import mark
from morph_trl.modeling.components.media import check_attached, encode_files, shown_prompt
from morph_trl.modeling.hardware import explained_memory
from morph_trl.modeling.loading import Source, saved_loop, saved_record
from morph_trl.modeling.saved import saved_components
from morph_trl.tools.calls import CallFormat
from morph_trl.tools.exchange import Exchange, tools_for_chat
from morph_trl.tools.toolbox import Toolbox


class Conversation:
    """Making one checks the skill and the system message, with no weights; `answer` takes the model."""

    def __init__(
        self,
        path: Source,
        tokenizer: Any,
        decoding: Decoding,
        skill: str | None = None,
        system: str | None = None,
        toolbox: Toolbox | None = None,
        document: str | None = None,
        attached: dict[str, Any] | None = None,
    ) -> None:
        self.document = None if document is None else chat_document(document)
        record, components = saved_record(path), saved_components(path)
        self.components, self.attached = components, attached or {}  # `images` and `videos`, in every prompt
        check_attached(components, self.attached)
        own = components["skill_module"].skills if "skill_module" in components else ()
        announced = record.get("announced_skills", ())  # in a system message, which LoRA alone can learn from too
        if skill is not None and skill not in (known := sorted({*own, *announced})):
            raise MorphError(f"Unknown skill {skill!r}. Known: {', '.join(known) or 'none; the model has no skills'}.")
        self.skill, self.decoding = skill if skill in own else None, decoding
        self.added = components["scratchpad"].positions if "scratchpad" in components else 0
        self.loop = saved_loop(path)
        self.added += self.loop.num_latents if self.loop else 0
        self.raw = record.get("template") == "none"
        self.tokenizer = tokenizer if self.raw else with_template(tokenizer, None)
        self.translates = not self.raw and template_name(self.tokenizer) == "translation"
        self.toolbox = toolbox or Toolbox()
        self.tools = tools_for_chat(self.tokenizer, self.toolbox, has_turns=not (self.raw or self.translates))
        self.form = CallFormat(self.tokenizer) if self.tools else None
        if self.raw or self.translates:
            what = "raw text, so it continues" if self.raw else "single sentences, so it translates"
            if system:
                raise MorphError(f"The model was trained on {what} each line alone, with no system message.")
            logger.info(f"The model was trained on {what} each line alone.")
        elif self.loop:
            logger.info(f"The model takes {self.loop.num_latents} latent steps, and answers each line alone.")
        elif system is None and skill in announced:
            system = SKILL_PROMPT.format(skill=skill)
        self.opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []

    def answer(self, model: Any, text: str, write: Callable[[str], None]) -> bool:
        """Give the answer to `write` in pieces, and keep the exchange. Returns whether the model ended it by itself."""
        if self.translates and not split_prompt(text):
            tags = " ".join(token for token in self.tokenizer.get_added_vocab() if _is_language(self.tokenizer, token))
            logger.warning(f"A sentence needs its language and the wanted one, as in <vi>Xin chào<en>. Tags: {tags}")
        question: Message = {"role": "user", "content": text}
        if self.document:  # the parts serve this answer alone, and the conversation keeps the bare question
            text, parts = ask_about(model, self.tokenizer, self.opening, text, self.document)
            logger.info(printable(parts))
        asked: list[Message] = [{"role": "user", "content": text}]
        stream = self._generate(model, asked, write)
        said, finished = [{"role": "assistant", "content": stream.text}], stream.finished
        if self.form:
            exchange = Exchange(self.form, self.toolbox, self.tools, len(self.turns))
            while exchange.take(stream.written):
                write("\n" if stream.text else "")
                logger.info(printable("\n".join(exchange.latest)))
                stream = self._generate(model, asked + exchange.turns, write)
            said, finished = exchange.turns, exchange.finished
        if not (self.raw or self.translates or self.loop):
            self.turns += [question, *said]
        return finished

    def _generate(self, model: Any, latest: list[Message], write: Callable[[str], None]) -> "TextStream":
        """One turn of the model's. `latest` are the user's message, and any calls and results since."""
        encode_files(model, [self.attached])
        ids, room = self._prompt(latest, getattr(model.config, "max_position_embeddings", None))
        stops = self.form.stops if self.form else stop_token_ids(self.tokenizer)
        temperature = self.decoding.temperature
        drawing = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        config = GenerationConfig(
            max_new_tokens=room,
            eos_token_id=stops,
            pad_token_id=stops[0] if stops else 0,
            repetition_penalty=1.0,
            do_sample=temperature > 0,
            use_cache=True,
            **drawing,
        )
        stream = TextStream(self.tokenizer, stops, write, self.form)
        prompt = torch.tensor([mark(model, ids, skill=self.skill)], device=model.device)
        with explained_memory(["start a new conversation with /clear", "load the weights with --load_in_4bit"]):
            model.generate(
                input_ids=prompt, attention_mask=torch.ones_like(prompt), generation_config=config, streamer=stream
            )
        return stream

    def _prompt(self, latest: list[Message], context: int | None) -> tuple[list[int], int]:
        """The prompt's ids and the room for the answer. The oldest exchanges go when the model's context is full."""
        wanted, forgotten = self.decoding.max_new_tokens, 0
        starts = [*(place for place, turn in enumerate(self.turns) if turn["role"] == "user"), len(self.turns)]
        while True:
            turns = [*self.opening, *self.turns[starts[forgotten] :], *latest]
            prompt = shown_prompt(self.components, latest[0]["content"] if self.raw else turns, self.attached)
            ids = encode_prompt(self.tokenizer, prompt, list(self.tools.values()))
            room = context - len(ids) - self.added if context else wanted
            if not context or room >= min(wanted, context // 4) or starts[forgotten] == len(self.turns):
                break
            forgotten += 1
        if room < 1:
            raise MorphError(f"The message takes {len(ids):,} tokens, and the model has {context:,}. Shorten it.")
        if forgotten:
            logger.warning(f"The model's {context:,} positions are full. Earliest exchanges forgotten: {forgotten}.")
            del self.turns[: starts[forgotten]]
        return ids, min(wanted, room)


def _is_language(tokenizer: Any, token: str) -> bool:
    named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    return token not in named and bool(re.fullmatch(f"<{LANGUAGE}>", token))


class TextStream:
    """A `streamer` for `generate`. Its pieces join to the completion that `eval` gives: stripped, with no stop token.

    Transformers' `TextStreamer` waits for whole words, and prints a stop token that is not a special one.
    With a `form`, the text ends where a call begins.
    """

    def __init__(
        self, tokenizer: Any, stops: list[int], write: Callable[[str], None], form: CallFormat | None = None
    ) -> None:
        self.tokenizer, self.stops, self.write, self.form = tokenizer, stops, write, form
        self.written: list[int] = []  # with the stop token
        self.ids: list[int] | None = None
        self.text, self.finished = "", False

    def put(self, tokens: torch.Tensor) -> None:
        if self.ids is None:  # the prompt comes first
            self.ids = []
            return
        for token in tokens.flatten().tolist():
            self.written.append(token)
            self.finished = token in self.stops
            self.ids += [] if self.finished else [token]
        # A character may have bytes still to come, and a space may turn out to be the last.
        self._pass_on(self._decoded(whole=False).rstrip("\ufffd").strip())

    def end(self) -> None:
        self._pass_on(self._decoded(whole=True).strip())

    def _decoded(self, whole: bool) -> str:
        if self.form:
            return self.form.before_calls(self.ids or [], whole)
        return self.tokenizer.decode(self.ids or [], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _pass_on(self, text: str) -> None:
        if len(text) > len(self.text):
            self.write(text[len(self.text) :])
            self.text = text
