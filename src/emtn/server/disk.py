"""Durable writes into the scratch directory, and durable moves out of it."""

from pathlib import Path

from emtn.core.files import sync_path


def write_durably(path: Path, content: bytes) -> None:
    """Write `content` to the scratch file `path` and flush it to disk, for `move_durably`."""
    path.write_bytes(content)
    sync_path(path)


def move_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and flush the new directory entry to disk."""
    source.replace(target)
    sync_path(target.parent)
