"""What bounds a record's speed, as far as its figures show."""

from fabench.results import Record

_ROOF_PCT = 80  # of the HBM peak or the tensor pipe, from where a kernel is taken to wait for it
# A short loop and sustained rounds run at different clocks, which alone can part their times by a tenth.
_PYTHON_RATIO = 1.2
BANK_CONFLICT_PCT = 10


def waits_for_python(record: Record) -> bool:
    """Whether a call from a Python loop takes clearly longer than the GPU needs for it."""
    return bool(record.eager_us and record.latency_us and record.eager_us > _PYTHON_RATIO * record.latency_us)


def at_hbm_peak(record: Record) -> bool:
    return (record.effective_pct or 0) >= _ROOF_PCT


def at_tensor_peak(record: Record) -> bool:
    return (record.tensor_pct or 0) >= _ROOF_PCT


def is_ahead(record: Record) -> bool:
    """Whether it beats its baseline across the whole interval."""
    return (record.speedup_low or record.speedup or 0) > 1
