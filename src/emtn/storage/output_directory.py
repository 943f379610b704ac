"""A single-purpose directory in which emtn atomically replaces only the files that it wrote.

A write stages the new files in a hidden directory, and renames that to `.emtn-pending`. The
rename is the commit point: if the process is killed before it, the old files are untouched, and if
after it, the next reader or writer moves the new files into place.
"""

import json
import logging
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from emtn.core.errors import InputError
from emtn.core.files import PARTIAL_PREFIX, encode_json, sync_path, write_json
from emtn.storage.locking import hold_exclusive_lock, hold_shared_lock
from emtn.storage.migrations.directory import infer_format_1_purpose

MANIFEST_FILE_NAME = ".emtn-files.json"
LOCK_FILE_NAME = ".emtn-lock"  # held during one read or write
_COMMAND_LOCK_FILE_NAME = ".emtn-command-lock"  # held for the whole of a long-running command
_PENDING_DIRECTORY_NAME = ".emtn-pending"
_STAGING_DIRECTORY_NAME = f"{PARTIAL_PREFIX}files"

Purpose = Literal[
    "result",
    "batch",
    "comparison",
    "worklist",
    "cohort masks",
    "training run",
    "model",
    "evaluation",
    "study",
    "study tables",
]
# These write files that the manifest does not list, so they need a directory without other files.
_UNLISTED_PURPOSES: tuple[Purpose, ...] = ("training run", "study")

_log = logging.getLogger("emtn")


class Manifest(TypedDict):
    """The content of `.emtn-files.json`."""

    purpose: Purpose | None
    identity: str | None  # a digest of the work that the files describe
    files: dict[str, str]  # the checksum of each file as emtn wrote it
    note: Any  # JSON metadata of the caller


@dataclass(frozen=True)
class OutputDirectory:
    """The output directory of one command.

    Example:
        output_directory = OutputDirectory(Path("out"), "evaluation")
        output_directory.check(["metrics.json"])  # before the computation
        output_directory.write({"metrics.json": content})
    """

    path: Path
    purpose: Purpose

    def check(self, names: Iterable[str] = (), *, inputs: Iterable[Path | None] = ()) -> None:
        """Verify, without writing, that the files called `names` can be written.

        Args:
            names: The file names that will be written.
            inputs: Paths that must not be replaced or removed.

        Raises:
            InputError: If the directory has another purpose, or if writing would destroy an input
                or a file that is not intact in the manifest.
        """
        with lock_directory(self.path):
            manifest = self._read_validated_manifest()
            names = set(names)
            input_paths = [path for path in inputs if path and path.exists()]
            for path in (self.path / name for name in sorted(names | manifest["files"].keys())):
                if path.exists() and any(map(path.samefile, input_paths)):
                    raise InputError(
                        f"{path} is an input and would be overwritten; choose another output "
                        "directory"
                    )
            self._reject_unmanaged_files(names, manifest)

    def claim(self) -> None:
        """Record the purpose, for a command that fills the directory incrementally.

        Raises:
            InputError: If the directory has another purpose.
        """
        self.check()  # before the lock file is created
        with self._lock_for_writing() as manifest:
            if read_manifest(self.path)["purpose"] != self.purpose:
                write_json(self.path / MANIFEST_FILE_NAME, manifest)

    @contextmanager
    def acquire_exclusive_lock(self) -> Iterator[None]:
        """Claim the directory, and exclude other commands that call this for the whole block.

        Raises:
            InputError: If the directory has another purpose, or another command holds the lock.
        """
        self.claim()
        with ExitStack() as stack:
            try:
                lock_path = self.path / _COMMAND_LOCK_FILE_NAME
                stack.enter_context(hold_exclusive_lock(lock_path, blocking=False))
            except BlockingIOError:
                raise InputError(
                    f"another emtn process is using the {self.purpose} in {self.path}"
                ) from None
            yield

    def write(
        self,
        files: Mapping[str, bytes],
        *,
        identity: str | None = None,
        note: Any = None,
        keep: Collection[str] = (),
        quiet: bool = False,
    ) -> list[str]:
        """Write `files` atomically, and remove the stale files of earlier work.

        Args:
            files: Content by file name.
            identity: A digest of the work that the files describe. Earlier files with the same
                identity are kept; all others are stale.
            note: JSON metadata to store in the manifest.
            keep: Names of earlier files to keep whatever their identity, such as an edited mask.
            quiet: Do not log a warning that names the stale files.

        Returns:
            The names of the stale files that were removed.

        Raises:
            InputError: If the directory has another purpose, or if a file to replace or remove is
                not intact in the manifest.
        """
        if not files:
            return []
        with self._lock_for_writing() as previous:
            has_same_identity = identity is not None and identity == previous["identity"]
            existing = {n: c for n, c in previous["files"].items() if (self.path / n).exists()}
            kept = {n: c for n, c in existing.items() if has_same_identity or n in keep}
            obsolete_names = [name for name in existing if name not in kept]
            self._reject_unmanaged_files([*files, *obsolete_names], previous)
            checksums = kept | {name: _compute_checksum(data) for name, data in files.items()}
            if has_same_identity and note is None:
                note = previous["note"]
            manifest = Manifest(purpose=self.purpose, identity=identity, files=checksums, note=note)
            self._commit_files(
                {**files, MANIFEST_FILE_NAME: encode_json(manifest)},
                durable=bool(previous["files"]),
            )
        stale_names = [name for name in obsolete_names if name not in files]
        if stale_names and not quiet:
            names = ", ".join(stale_names)
            _log.warning("Removed the earlier %s's files in %s: %s", self.purpose, self.path, names)
        return stale_names

    def get_file_states(self) -> dict[str, Literal["intact", "edited"]]:
        """Return, for each existing file in the manifest, whether its checksum still matches."""
        with lock_directory(self.path):
            checksums = read_manifest(self.path)["files"]
            return {
                name: "intact" if _is_intact(self.path / name, checksums) else "edited"
                for name in checksums
                if (self.path / name).exists()
            }

    @contextmanager
    def _lock_for_writing(self) -> Iterator[Manifest]:
        self._reject_regular_file()
        self.path.mkdir(parents=True, exist_ok=True)
        with _lock_exclusively_and_recover(self.path):
            yield self._read_validated_manifest()

    def _read_validated_manifest(self) -> Manifest:
        self._reject_regular_file()
        manifest, purpose = read_manifest(self.path), get_directory_purpose(self.path)
        if purpose not in (None, self.purpose):
            raise InputError(
                f"{self.path} holds emtn's {purpose}; choose another output directory for the "
                f"{self.purpose}"
            )
        if purpose is None and self.purpose in _UNLISTED_PURPOSES and _has_visible_files(self.path):
            raise InputError(
                f"{self.path} holds other files; the {self.purpose} needs a new or empty directory"
            )
        if purpose is None:
            return Manifest(purpose=self.purpose, identity=None, files={}, note=None)
        manifest["purpose"] = purpose
        return manifest

    def _reject_regular_file(self) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, but the output must be a directory")

    def _reject_unmanaged_files(self, names: Iterable[str], manifest: Manifest) -> None:
        for path in (self.path / name for name in sorted(set(names))):
            if path.exists() and not _is_intact(path, manifest["files"]):
                raise InputError(
                    f"{path} was not written by emtn, or was edited since; "
                    "move it or choose another output directory"
                )

    def _commit_files(self, files: Mapping[str, bytes], *, durable: bool) -> None:
        staging_directory = self.path / _STAGING_DIRECTORY_NAME
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
        for temporary_path in self.path.glob(f"{PARTIAL_PREFIX}*"):
            temporary_path.unlink()
        try:
            staging_directory.mkdir()
            for name, content in files.items():
                (staging_directory / name).write_bytes(content)
                if durable:  # before it replaces a file, so that a power loss cannot destroy both
                    sync_path(staging_directory / name)
            staging_directory.rename(self.path / _PENDING_DIRECTORY_NAME)
            _move_pending_files(self.path)
        except BaseException as error:
            shutil.rmtree(staging_directory, ignore_errors=True)
            with suppress(OSError):  # finish a committed write, as after KeyboardInterrupt
                _move_pending_files(self.path)
            if isinstance(error, OSError):
                error.filename = str(self.path)
            raise


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold a read lock on `directory`: within the block, its files are consistent and fixed.

    It writes nothing, except to complete an interrupted write. It is not reentrant.
    """
    if not directory.is_dir():
        yield
        return
    with hold_shared_lock(directory / LOCK_FILE_NAME):
        if not (directory / _PENDING_DIRECTORY_NAME).is_dir():
            yield
            return
    with _lock_exclusively_and_recover(directory):
        yield


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of `directory`. A missing or invalid manifest lists no files."""
    try:
        stored = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
        files = {name: value for name, value in stored["files"].items() if Path(name).name == name}
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        stored, files = {}, {}
    return Manifest(
        purpose=stored.get("purpose"),
        identity=stored.get("identity"),
        files=files,
        note=stored.get("note"),
    )


def get_directory_purpose(directory: Path) -> Purpose | None:
    """Return what emtn stores in `directory`. It is None again once the user empties it."""
    if not _has_visible_files(directory):
        return None
    return read_manifest(directory)["purpose"] or cast(
        "Purpose | None", infer_format_1_purpose(directory, read_manifest)
    )


@contextmanager
def _lock_exclusively_and_recover(directory: Path) -> Iterator[None]:
    with hold_exclusive_lock(directory / LOCK_FILE_NAME):
        _move_pending_files(directory)
        yield


def _has_visible_files(directory: Path) -> bool:
    return any(directory.glob("[!.]*"))


def _compute_checksum(content: bytes) -> str:
    return f"{len(content)}-{zlib.crc32(content):08x}"


def _is_intact(path: Path, checksums: Mapping[str, str]) -> bool:
    return (
        path.name in checksums
        and path.is_file()
        and checksums[path.name] == _compute_checksum(path.read_bytes())
    )


def _move_pending_files(directory: Path) -> None:
    """Complete a committed write. This is idempotent, so it may be interrupted at any step."""
    pending_directory = directory / _PENDING_DIRECTORY_NAME
    if not pending_directory.is_dir():
        return
    if (pending_directory / MANIFEST_FILE_NAME).exists():
        previous, pending = read_manifest(directory), read_manifest(pending_directory)
        incoming_names = [
            name
            for name in _sort_json_last(pending["files"])
            if (pending_directory / name).exists()
        ]
        obsolete_names = [
            name
            for name in _sort_json_last(previous["files"])
            if (name in incoming_names or name not in pending["files"])
            and _is_intact(directory / name, previous["files"])
        ]
        # Other programs must never see files of two results, or the JSON without the other files.
        if pending["identity"] is None or pending["identity"] != previous["identity"]:
            for name in reversed(obsolete_names):
                (directory / name).unlink()
        for name in incoming_names:
            # Any other existing file was edited after the interruption, and is kept.
            if name in obsolete_names or not (directory / name).exists():
                (pending_directory / name).replace(directory / name)
        (pending_directory / MANIFEST_FILE_NAME).replace(directory / MANIFEST_FILE_NAME)
    shutil.rmtree(pending_directory)


def _sort_json_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name.endswith(".json"))
