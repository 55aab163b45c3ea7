"""Numbers as people and LaTeX write them, read exactly."""

import re
from decimal import Decimal
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_CURRENCY = r"(?:\\?\$|[€£¥₹])"
# Not the digits of "H2O", "1.2.3" or "x^2", and not the minus of "5-3".
NUMBER = re.compile(rf"(?:(?<![\w)}}])-{_CURRENCY}?)?(?<![\w.^])(?:{_DIGITS})(?:/\d+)?(?!\.?\d)")
_WHOLE = re.compile(rf"([-+]?){_CURRENCY}?(-?)\s?({_DIGITS})(?:/(\d+))?")
_FRACTION = re.compile(r"(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MAX_LENGTH = 500


def tidy(text: str) -> str:
    """`text` with one way to write a thousands separator and one to write a minus."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ",", text)
    return re.sub(r"\u2212|(?<!\S)\u2013(?=\d)", "-", text)


def read_number(text: str) -> Fraction | None:
    """The value of a text that is one number and no more: `12,500`, `12{,}500`, `-$3.50`, `3/4`, `\\frac{3}{4}`."""
    text = tidy(text).strip().removesuffix(".")
    if len(text) > _MAX_LENGTH:
        return None
    if match := _FRACTION.fullmatch(text):
        sign, digits, denominator = match.groups()
    elif match := _WHOLE.fullmatch(text):
        sign, digits, denominator = match[1] + match[2], match[3], match[4] or "1"
    else:
        return None
    if int(denominator) == 0 or len(sign) > 1:
        return None
    return Fraction(Decimal(sign + digits.replace(",", ""))) / int(denominator)
