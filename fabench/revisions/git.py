"""Running git."""

import os
import subprocess
from pathlib import Path

from fabench.errors import FabenchError

# A hook sets these, and they would turn a command in a checkout on the user's own repository.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class GitError(FabenchError):
    pass


def neutral_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}


def git(folder: Path, *arguments: str, problem: str = "git failed", **variables: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=neutral_environment() | variables
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None
    if result.returncode:
        raise GitError(f"{problem} ({result.stderr.decode(errors='replace').strip()})".removesuffix(" ()"))
    return os.fsdecode(result.stdout).removesuffix("\n")


def listed(folder: Path, command: str, *arguments: str) -> list[str]:
    """The entries of a command that takes `-z`, under which no file's name is quoted."""
    return git(folder, command, "-z", *arguments).split("\0")[:-1]


def succeeds(folder: Path, *arguments: str) -> bool:
    try:
        git(folder, *arguments)
    except GitError:
        return False
    return True
