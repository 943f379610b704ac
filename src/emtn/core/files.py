"""Atomic file writes and stable digests."""

import errno
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".emtn-partial-"
_DIGEST_LENGTH = 16  # hexadecimal digits


def path_exists(path: Path) -> bool:
    """Return whether `path` exists.

    Raises:
        OSError: If that cannot be determined, as without permission. `Path.exists` would return
            False.
    """
    try:
        path.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return False
    return True


def compute_digest(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `parts`, written as a Python literal.

    Digests are stored in directory names, caches and run records, and they determine the folds.
    Only built-in values are accepted, so that renaming a class or a field cannot change one.

    Args:
        parts: None, bool, int, float, str or bytes, or lists, tuples and dictionaries of these. An
            instance of a subclass, such as a `StrEnum` member, is hashed as its built-in value.

    Raises:
        TypeError: For any other type, such as a path or a dataclass.
    """
    return hashlib.sha256(_format_literal(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


def _format_literal(value: object) -> str:
    if value is None:
        return "None"
    for scalar_type in (bool, int, float, str, bytes):
        if isinstance(value, scalar_type):
            return scalar_type.__repr__(value)  # ignores subclasses
    if isinstance(value, dict):
        items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_format_literal, value))}{',' * (len(value) == 1)})"
    raise TypeError(f"a digest takes built-in values only, not {type(value).__name__}")


@contextmanager
def write_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception.

    Args:
        path: The destination. Its parent directories are created.
        durable: Also flush the file and its directory to disk, so that it survives a power loss.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        if durable:
            sync_path(temporary_path)
        temporary_path.replace(path)
        if durable:
            sync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Flush `path` to disk: a file's content, or a directory's entries."""
    is_windows = sys.platform == "win32"
    if is_windows and path.is_dir():  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Write `content` to `path` atomically and, if `durable`, flush it to disk."""
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_bytes(content)


def encode_json(content: Any) -> bytes:
    """Return `content` as indented ASCII JSON. Raises `ValueError` for NaN or infinity."""
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: Any, *, durable: bool = False) -> None:
    """Write `content` to `path` as JSON atomically and, if `durable`, flush it to disk."""
    write_bytes(path, encode_json(content), durable=durable)
