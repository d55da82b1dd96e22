"""Whole language models, through transformers or vLLM. Importing any of this loads transformers, and torch."""

from fabench.errors import MachineError, install_hint

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise MachineError(f"this needs transformers ({error}). Run {install_hint('models')}") from None
