"""The text of a file that a user brings, and remarks on it. Never imports torch."""

import json
import logging
from functools import cache
from pathlib import Path

from fabench.errors import SuiteError


def read_text(path: Path, what: str, most_mib: int) -> str:
    """UTF-8 or UTF-16. Other bytes can stand only where nothing is read, so they are replaced."""
    try:
        with path.open("rb") as file:
            data = file.read(most_mib * 2**20 + 1)
    except OSError as error:
        raise SuiteError(f"cannot read the {what}: {error.strerror}", str(path)) from None
    if len(data) > most_mib * 2**20:
        raise SuiteError(f"a {what} may be at most {most_mib} MiB", str(path))
    return data.decode(json.detect_encoding(data), errors="replace")


@cache
def remark(message: str) -> None:
    """Goes to standard error unless the program has set up logging, and only once, however often the file is read."""
    logging.getLogger("fabench").warning(message)
