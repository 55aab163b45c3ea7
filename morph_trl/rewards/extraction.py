"""Finding the answer that a text gives.

A completion yields its candidates: one if it commits to an answer, several if it hedges, none if it gives no answer.
Every pattern here runs on a bounded piece of text or in linear time.
"""

import re
from typing import Any

from morph_trl.rewards.numerals import NUMBER, read_number, tidy

MAX_ANSWER_LENGTH = 1000

_NEXT_TURN = re.compile(r"\n[ \t]*(?:User|Human|Q|Question|Problem):| (?:User|Human):|<\|(?:im_end|endoftext)\|>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_UNBRACED = re.compile(r"(?:\\\$|(?!\\[)\]])[^\s$])+")
_BLANK = re.compile(r"(?:\s|\\[,;! ]|\\q?quad|\\phantom\{[^{}]*\}|[?~_])*")
# "#### 18" is GSM8K's marker; "#### Step 1" and "#### 1. Add" are Markdown headings.
_HASHES = re.compile(r"(?<!#)####[ \t]*(?![ \t#]|\**[^\W\d]|\**\d+[.)] +\**[^\W\d])(.+)")
_STATED = re.compile(r"(?im)(?:^[ \t]*A:|\banswer\**(?: (?:is|would be|will be)\b:?|:))[\s*]*(.+)")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_MATH = re.compile(r"\$\$(.+?)\$\$|(?<![\\\d])\$([^$\s](?:[^$]*[^$\s\\])?)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_COPULA = re.compile(r"(?<![<>!])=|\b(?:is|are|was|equals?|gives|makes|get)\b")
_DOUBT = re.compile(
    r"(?i)\b(?:not|never|cannot|wrong|incorrect|maybe|perhaps|either|between|might)\b|n['’]t\b|≠|!=|\\neq?\b"
)
_OR = re.compile(r"\bor\b")
_OR_AFTER = re.compile(rf"(?:[\s$,.(]|\\[()\]])*(?i:or)(?: maybe| perhaps)?(?:[\s$]|\\\()+({NUMBER.pattern})")
_OR_BEFORE = re.compile(rf"\b(?:answer is|either|be)[\s$]+({NUMBER.pattern})[\s$,]+or(?:[\s$]|\\\()+$")
# Whatever is left beside a number and changes its value: "2^10", "3!", "5 million", "10 + x", "\sqrt{2}".
_NOT_PLAIN = re.compile(
    r"(?i)[\^√π<>≤≥]|\\(?!text|mathrm|mbox|[$%,;!()\[\] ])|\d ?[-+*/×÷](?!\w{2}|\*)|\d ?[+*×÷] ?\w|(?<!\*)[+*/×÷] ?\d"
    r"|\d(?:[a-z]\b|[a-z]+\d)|\d (?:hundred|thousand|[mb]illion|trillion)"
)


def reply_of(text: str) -> str:
    """The model's reply: what follows its reasoning block, up to any further turn that it makes up."""
    return _NEXT_TURN.split(text.rpartition("</think>")[2].lstrip(), maxsplit=1)[0].rstrip()


def gold_answer(gold: Any) -> str | None:
    """The final answer in a reference: its last box, or what follows `####`, or all of it if it is one expression."""
    if gold is None or isinstance(gold, bool | list | dict):
        return None
    if isinstance(gold, float):
        return f"{gold:.12f}".rstrip("0").rstrip(".") if abs(gold) < float("inf") else None
    text = tidy(str(gold)).strip()
    if _BOX.search(text):
        found = boxes(text)
        return found[-1][0] or None if found else None
    if "####" in text:
        text = text.rpartition("####")[2].strip().partition("\n")[0]
    elif "\n" in text and "\\begin" not in text or _is_prose(text):
        stated = _stated(text)
        return stated[-1] if stated else None
    if math := _MATH.fullmatch(text):
        text = math[math.lastindex or 0]
    return text.strip() if 0 < len(text) <= MAX_ANSWER_LENGTH else None


def candidates(completion: str) -> list[str]:
    """The distinct answers that a completion puts forward, from the clearest kind of statement that it has."""
    reply = tidy(reply_of(completion))
    return list(dict.fromkeys(marked(reply) or _concluded(reply)))


def marked(reply: str) -> list[str]:
    """The answers in boxes and after `####`; failing those, after "the answer is", "Answer:" or "A:"."""
    found = []
    for content, start, end in boxes(reply):
        if not _BLANK.fullmatch(content):
            others = _OR_BEFORE.search(reply[max(0, start - 60) : start]), _OR_AFTER.match(reply[end : end + 60])
            found += [content, *(other[1] for other in others if other)]
    for line in _HASHES.findall(reply):
        found += [] if _BOX.search(line) else _in_statement(line)
    return found or _stated(reply)


def boxes(text: str) -> list[tuple[str, int, int]]:
    """The content, start and end of each outermost `\\boxed`, with nested braces, a space or no brace."""
    found, position = [], 0
    while box := _BOX.search(text, position):
        position = box.end()
        if text.startswith("{", position):
            if (end := _closing_brace(text, position)) is None:
                break
            found.append((text[position + 1 : end - 1].strip(), box.start(), end))
            position = end
        elif word := _UNBRACED.match(text, position):
            found.append((word[0].rstrip(".,"), box.start(), word.end()))
            position = word.end()
    return found


def sentences(text: str) -> list[str]:
    """The sentences and lines of `text` that hold a letter or a digit."""
    return [piece.strip() for piece in _SENTENCE_END.split(text) if any(map(str.isalnum, piece))]


def in_sentence(sentence: str) -> list[str]:
    """What one sentence offers as a result. One that doubts, denies or asks offers none."""
    if len(sentence) > MAX_ANSWER_LENGTH or sentence.endswith("?") or _DOUBT.search(sentence):
        return []
    sentence = re.sub(r"<<[^<>]*>>", "", sentence)  # GSM8K's calculator notes
    alternatives = _OR.split(sentence)
    return [answer for alternative in alternatives for answer in _in_clause(alternative)]


def _in_clause(clause: str) -> list[str]:
    spans = [match[match.lastindex or 0].strip() for match in _MATH.finditer(clause)]
    prose = _MATH.sub(" ", clause)
    if spans and not NUMBER.search(_COPULA.split(prose)[-1]):
        # "the value of $x$ is $3$": only the formulas after the last verb.
        masked = _MATH.sub("\0", clause.replace("\0", ""))
        return spans[-(_COPULA.split(masked)[-1].count("\0") or len(spans)) :]
    parts = _COPULA.split(clause)
    result = next((part for part in reversed(parts) if NUMBER.search(part)), "")
    if clause.count("=") > 1 and re.search(r"(?i)\b([a-z]) ?=.*[,;] *\1 ?=", clause):  # "x = 3, x = 4"
        result = " ; ".join(parts)
    if result is not parts[-1] and "=" in clause and not parts[-1].strip():  # cut off after "="
        return []
    if len(bold := re.findall(r"\*\*([^*]*\d[^*]*)\*\*", result)) == 1 and not re.search(r"\d\**, +\**\d", result):
        result = bold[0]
    result = result.strip(" .:*")
    if _NOT_PLAIN.search(result):
        return [result]
    return [number[0] + "%" * result.startswith(("%", "\\%"), number.end()) for number in NUMBER.finditer(result)]


def _stated(reply: str) -> list[str]:
    return [answer for line in _STATED.findall(reply) for answer in _in_statement(line)]


def _in_statement(line: str) -> list[str]:
    """The answers in the rest of a line after a marker: a value, a formula, or working that ends in one."""
    first, *rest = sentences(line) or [""]
    if not _is_prose(first) and not _MATH.search(first) and re.search(r"[\\(\[^]", first) and "=" not in first:
        return [first.rstrip(".*")] if not re.search(r"\d \(|\bor\b", first) else in_sentence(first)
    # "42, because 12 + 30 is 42": the reason is not the answer.
    found = in_sentence(re.split(r"\b(?:because|since)\b", first)[0])
    if not found and re.fullmatch(r"\w+\.?\**", first):
        found = [first.rstrip(".*")]
    for sentence in rest:
        found += marked(sentence[:MAX_ANSWER_LENGTH]) if len(rest) < 20 else []
        if read_number(sentence) is not None or re.match(r"(?i)(?:or|maybe|perhaps)\b", sentence):
            found += NUMBER.findall(sentence)
    return found


def _concluded(reply: str) -> list[str]:
    """The answer of a reply that marks none: all of it if it is one expression, else its last sentence's."""
    *earlier, last = sentences(reply) or [""]
    if not earlier and len(last) <= MAX_ANSWER_LENGTH and not re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{2}|[$=?]", last):
        if not re.search(r"\d\s+\d|\d ?[-+*×÷] ?\d", last):
            return [last.rstrip(".!").strip("*")] if last else []
    if re.match(r"(?i)or\b", last):
        return in_sentence(last) + (in_sentence(earlier[-1]) if earlier else [])
    # "It is 41. It is 42." is a list too: sentences alike but for their one number.
    shape = NUMBER.sub("0", last).rstrip(".")
    alike = [s for s in earlier if len(NUMBER.findall(s)) == 1 and NUMBER.sub("0", s).rstrip(".") == shape]
    return [answer for sentence in [*alike, last] for answer in in_sentence(sentence)]


def _is_prose(text: str) -> bool:
    """Whether `text` has three words in a row outside braces."""
    return re.search(r"(?<![\\\w])[a-zA-Z]{2,} [a-zA-Z]+ [a-zA-Z]{2}", re.sub(r"\{[^{}]*\}", "", text)) is not None


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for token in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return None
