"""Keeping a second writer out of a folder. The system frees the lock when the process dies."""

import errno
import fcntl
from pathlib import Path

from fabench.errors import RunFolderError


def lock(file: int, folder: Path) -> None:
    """`file` is open for writing. Some cluster file systems have no locks, and there it does nothing."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RunFolderError(f"another fabench is writing {folder}; wait for it, or choose another --out") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
