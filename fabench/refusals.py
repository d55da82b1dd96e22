"""The ways to decline a case without being at fault, and one way to break the harness's rules."""

from collections.abc import Sequence


class Unsupported(Exception):
    """The kernel or the input file is there, but cannot serve this case."""


class Lacking(Unsupported):
    """The case lacks `keywords` that the kernel requires."""

    def __init__(self, message: str, keywords: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keywords = tuple(keywords)


class Unavailable(Exception):
    """The kernel or the input file is not on this machine. The message says how to get it."""


class Misnamed(Unavailable):
    """A suite names a file or a function that is not there, which no other machine would mend."""


class Misuse(Exception):
    """A `plan` or a `prepare` returns what the harness cannot use or check. The message says what to change."""
