"""Scalars as people type them. Each reader gives the evident value, or raises ValueError with what it expected."""

import re
import unicodedata
from decimal import Decimal

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"[+-]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?"
NUMBER_PATTERN = rf"^({_NUMBER}) ?([%x]?)$"
INTEGER_PATTERN = rf"^({_NUMBER}) ?(?:([kKM])i?)?$"
TRUE_WORDS = ("true", "yes", "on")
FALSE_WORDS = ("false", "no", "off")

_PLAIN_INTEGER = re.compile(r"[1-9][0-9]{0,17}")
_MAX_INTEGER = 2**63 - 1
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")  # controls, surrogates, line and paragraph breaks
_MULTIPLIERS = {None: 1, "k": 1024, "K": 1024, "M": 1024**2}


def integer(text: str, minimum: int) -> int:
    if _PLAIN_INTEGER.fullmatch(text) and int(text) >= minimum:  # keeps the longest lists quick
        return int(text)
    digits, suffix = _split(text, INTEGER_PATTERN, "a whole number, such as 4096 or 4K")
    value = Decimal(digits) * _MULTIPLIERS[suffix]
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise ValueError("expected a whole number, without thousands separators")
    if value != value.to_integral_value():
        raise ValueError("expected a whole number")
    if not minimum <= value <= _MAX_INTEGER:
        raise ValueError(f"expected at least {minimum}" if value < minimum else "expected a number that fits 64 bits")
    return int(value)


def number(text: str, *, percent: float | None = None, times: bool = False) -> float:
    """`percent` is what 100% stands for, where a percentage makes sense; `times` allows `1.5x`."""
    digits, suffix = _split(text, NUMBER_PATTERN, "a number, such as 1.5 or 1e-3")
    if suffix == "%" and percent is not None:
        return float(Decimal(digits) * Decimal(percent) / 100)
    if suffix and not (suffix == "x" and times):
        raise ValueError(f"expected a number without {suffix!r}")
    return float(digits)


def boolean(text: str) -> bool:
    if text.lower() not in (*TRUE_WORDS, *FALSE_WORDS, "1", "0"):
        raise ValueError("expected true or false")
    return text.lower() in (*TRUE_WORDS, "1")


def name(text: str, limit: int = 100) -> str:
    if not 0 < len(text) <= limit or any(unicodedata.category(letter) in _UNPRINTABLE for letter in text):
        raise ValueError(f"expected 1 to {limit} printable characters")
    return text


def path(text: str) -> str:
    return name(text, limit=1000)


def command(text: str) -> str:
    """For a shell, which also takes several lines."""
    if not text.strip() or "\0" in text:
        raise ValueError("expected a shell command, or none")
    return text.strip()


def function(text: str) -> str:
    source, _, attribute = text.rpartition(":")
    is_source = source.endswith(".py") or all(part.isidentifier() for part in source.split("."))
    if not (is_source and text.isprintable() and all(part.isidentifier() for part in attribute.split("."))):
        raise ValueError("expected file.py:function or package.module:function")
    return text


def untyped(text: str) -> bool | int | float | str:
    """An unquoted value whose key has no type of ours, as YAML 1.2 reads it, but with yes, no, on and off."""
    if text.lower() in (*TRUE_WORDS, *FALSE_WORDS):
        return boolean(text)
    if re.fullmatch(rf"[+-]?{_DIGITS}", text):
        return integer(text, -_MAX_INTEGER)
    if re.fullmatch(r"[+-]?\.(inf|nan)", text.lower()):
        raise ValueError("expected a finite number")
    return number(text) if re.fullmatch(_NUMBER, text) else text


def _split(text: str, pattern: str, expected: str) -> tuple[str, str | None]:
    match = re.fullmatch(pattern, text) if len(text) <= 40 else None
    if not match:
        hint = "; a list goes in brackets, and a number has no comma" if "," in text else ""
        raise ValueError(f"expected {expected}{hint}")
    if re.match(r"[+-]?0[0-9_]", text):
        raise ValueError("expected a number with no leading zero and no thousands separator")
    return match[1].replace("_", ""), match[2]
