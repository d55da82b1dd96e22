"""Whole language models, through transformers or vLLM. Importing any of this loads transformers, and torch."""

from fabench.errors import MachineError

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise MachineError(
        f"this needs transformers ({error}). Run `pip install 'fabench[models]'` (`'.[models]'` in a checkout)"
    ) from None
