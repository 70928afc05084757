"""Path predicates that raise OSError if the status of a path cannot be read.

Use these instead of Path.exists, Path.is_file and Path.is_dir. Those return False after a permission or I/O error,
so an inaccessible file would be reported as missing, or deleted before its replacement is installed.
"""

import errno
import stat
from pathlib import Path

_NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL)  # EINVAL: an invalid name on Windows


def exists(path: Path) -> bool:
    return _get_file_type(path) is not None


def is_file(path: Path) -> bool:
    return _get_file_type(path) == stat.S_IFREG


def is_directory(path: Path) -> bool:
    return _get_file_type(path) == stat.S_IFDIR


def _get_file_type(path: Path) -> int | None:
    """Return the `stat.S_IF*` type of `path`, following links, or None if it does not exist."""
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except OSError as error:
        if error.errno in _NOT_FOUND_ERRNOS:
            return None
        raise
