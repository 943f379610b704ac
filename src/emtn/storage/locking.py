"""Advisory file locks between threads and processes, on local and network file systems.

The operating system releases a lock when its process dies. Lock files are never deleted, because
a process may be waiting on one.
"""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# Some cluster file systems are mounted without support for locks.
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_log = logging.getLogger("emtn")


@contextmanager
def hold_exclusive_lock(lock_path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, which is created if it is missing.

    Raises:
        BlockingIOError: If `blocking` is False and the lock is held elsewhere.
    """
    try:
        # NFS grants an exclusive lock only on a descriptor that is open for writing.
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:
        if not lock_path.exists():
            raise
        descriptor = os.open(lock_path, os.O_RDONLY)  # another user's file in a shared directory
    with _lock_descriptor(descriptor, lock_path, exclusive=True, blocking=blocking):
        yield


@contextmanager
def hold_shared_lock(lock_path: Path) -> Iterator[None]:
    """Hold a shared lock on `lock_path` if it exists. This writes nothing."""
    try:
        descriptor = os.open(lock_path, os.O_RDONLY)
    except FileNotFoundError, PermissionError:
        descriptor = None
    if descriptor is None:
        yield
        return
    with _lock_descriptor(descriptor, lock_path, exclusive=False, blocking=True):
        yield


@contextmanager
def _lock_descriptor(
    descriptor: int, lock_path: Path, *, exclusive: bool, blocking: bool
) -> Iterator[None]:
    """Lock `descriptor` for the block, and then close it."""
    try:
        if sys.platform == "win32":
            import filelock  # its locks are always exclusive

            if not filelock.lock_descriptor(descriptor, blocking=blocking):
                raise BlockingIOError(errno.EAGAIN, "the lock is held", str(lock_path))
            try:
                yield
            finally:
                filelock.unlock_descriptor(descriptor)
            return
        import fcntl  # filelock has no shared locks, and is slow to import

        operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            fcntl.flock(descriptor, operation | (0 if blocking else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                error.filename = str(lock_path)
                raise
            if exclusive:
                _warn_locks_unsupported()
        yield
    finally:
        os.close(descriptor)


@cache
def _warn_locks_unsupported() -> None:
    _log.warning(
        "The output file system does not support locks; run one command at a time per directory."
    )
