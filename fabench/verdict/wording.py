"""Phrases that verdicts and reports share."""

from fabench.results import Record

CROSSES_MARK = "†"


def crosses_precisions(record: Record | None, other: Record | None) -> bool:
    return record is not None and other is not None and record.precision != other.precision


def is_8_bit(record: Record) -> bool:
    """Or of fewer."""
    return "8" in (record.precision or "") or record.precision == "int4"


def status_of(record: Record) -> str:
    """Such as `unsupported: no softcap`."""
    return f"{record.status}: {record.reason}" if record.reason else record.status


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def four_digits(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".")
