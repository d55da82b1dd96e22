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


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e6:.2g} MB"


def microseconds(time_us: float) -> str:
    return f"{time_us:,.0f} us" if time_us >= 100 else f"{time_us:.1f} us"
