"""The worklist directory, which is also the persistent job queue.

Each scan has `scans/ID/`, containing `entry`, `images/` and `results/`. Every file is created in
`scratch/` and then renamed. The entry is written before an image is added and after a result is, so
that termination at any step can only cause work to be repeated.
"""

import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from emtn.core.errors import InputError
from emtn.core.files import sync_path
from emtn.io.dicom.headers import read_headers
from emtn.server.disk import move_durably, write_durably
from emtn.server.entry import Entry, Patient, Stage
from emtn.server.errors import ConflictError, DiskFullError, NotFoundError, QueueFullError
from emtn.server.images import ReceivedImage, Transfer, find_study_entry, update_patient
from emtn.server.jobs import ServerJobResult, UploadPart
from emtn.server.logs import logger
from emtn.server.settings import Settings
from emtn.storage.output_directory import OutputDirectory, get_directory_purpose

EXTENDED_TIMEOUT_FACTOR = 4  # multiplies the idle timeout of a study that may be incomplete
_MIN_INCOMPLETE_RETENTION_SECONDS = 3600  # so that the remaining images can still arrive
_SECONDS_PER_DAY = 86400
_ENTRY, _IMAGES, _RESULTS = "entry", "images", "results"


class Worklist:
    """The scans of one server. Thread-safe; reads take no lock, so they never wait for the disk.

    Raises:
        InputError: If `settings.directory` has other content, or another server is using it.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._scan_directory = settings.directory / "scans"
        self._scratch_directory = settings.directory / "scratch"
        self._directory_lock = _acquire_directory(settings.directory)
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        for directory in (self._scan_directory, self._scratch_directory):
            directory.mkdir(exist_ok=True)
        sync_path(settings.directory)
        sync_path(settings.directory.parent)
        self._condition = threading.Condition()
        self._transfers: set[Transfer] = set()
        self._entries: dict[str, Entry] = {}
        self.revision = time.time_ns() // 1000  # increases across restarts
        for entry in sorted(self._read_entries(), key=lambda entry: entry.first_received):
            self._update_cached_entry(entry, last_activity_time=time.monotonic())

    def close(self) -> None:
        """Release the directory."""
        self._directory_lock.release()

    def list_entries(self) -> list[Entry]:
        """Return all entries, newest first."""
        return list(self._entries.values())[::-1]

    def get_entry(self, scan_id: str) -> Entry:
        """Return a scan's entry. Raises `NotFoundError` for an unknown `scan_id`."""
        if entry := self._entries.get(scan_id):
            return entry
        raise NotFoundError("the scan has been deleted, or does not exist")

    def get_image_directory(self, entry: Entry) -> Path:
        """Return the directory of the files received for `entry`."""
        return self._scan_directory / entry.id / _IMAGES

    def get_result_directory(self, entry: Entry) -> Path:
        """Return the directory of the outputs of `entry`. It may not exist yet."""
        return self._scan_directory / entry.id / _RESULTS

    def list_outputs(self, entry: Entry) -> list[str]:
        """Return the names of the output files of `entry` that exist or can still be rendered."""
        if entry.stage is not Stage.DONE or not entry.summary:
            return []
        directory = self.get_result_directory(entry)
        return [n for n in entry.summary.outputs if entry.has_images or (directory / n).exists()]

    @contextmanager
    def reserve_scratch_path(self) -> Iterator[Path]:
        """Yield an unused path on the worklist's file system, and delete it on exit."""
        path = self._scratch_directory / secrets.token_hex(8)
        try:
            yield path
        finally:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def check_disk_space(self, byte_count: int = 0) -> None:
        """Raise `DiskFullError` if `byte_count` more bytes would use the space for results."""
        free_bytes = shutil.disk_usage(self._scan_directory).free - byte_count
        if free_bytes < self.settings.min_free_mb * 10**6:
            raise DiskFullError

    def check_queue_length(self) -> None:
        """Raise `QueueFullError` if no further scan may be queued."""
        if sum(entry.stage.is_pending for entry in self.list_entries()) >= self.settings.max_queue:
            raise QueueFullError

    def add_upload(self, path: Path, file_name: str) -> Entry:
        """Queue an upload, moving the already flushed file `path`. `file_name` is for display."""
        with self._condition:
            self.check_queue_length()
            entry = self._create(path, source="upload", stage=Stage.QUEUED, file_name=file_name)
            self._condition.notify_all()
        return entry

    def add_image(self, transfer: Transfer, image: ReceivedImage) -> None:
        """Store `image` durably, record it in `transfer`, and schedule its study's analysis."""
        self.check_disk_space(len(image.content))
        with self.reserve_scratch_path() as path:
            write_durably(path, image.content)
            with self._condition:
                entry = self._open_study(image, transfer)
                # A connection can close before its last image is stored.
                if not transfer.has_ended:
                    self._transfers.add(transfer)
                transfer.current_scan_id = entry.id
                transfer.series_by_scan_id.setdefault(entry.id, set()).add(image.series_key)
                target = self.get_image_directory(entry) / f"{image.instance_key}.dcm"
                image_count = entry.image_count + (not target.exists())
                path.replace(target)
                self._update_cached_entry(
                    entry,
                    image_count=image_count,
                    last_received=time.time(),
                    last_activity_time=time.monotonic(),
                )
        sync_path(target.parent)

    def end_transfer(self, transfer: Transfer, *, released: bool) -> None:
        """End a transfer. Its series are confirmed if it was `released` and had no rejection."""
        with self._condition:
            transfer.has_ended = True
            if transfer not in self._transfers:
                return
            self._transfers.remove(transfer)
            for scan_id, series_keys in transfer.series_by_scan_id.items():
                if not (entry := self._entries.get(scan_id)):
                    continue
                if scan_id == transfer.current_scan_id:
                    entry = self._update_cached_entry(entry, last_activity_time=time.monotonic())
                if released and not transfer.has_rejected_image:
                    self._confirm_series(entry, series_keys)

    def start_next_analysis(self, timeout: float) -> Entry | None:
        """Move the entry that has waited longest to ANALYSING, or return None after `timeout` s."""
        with self._condition:
            if queued := self._condition.wait_for(self._update_queue, timeout):
                entry = min(queued, key=lambda entry: entry.last_activity_time)
                return self._update_cached_entry(entry, stage=Stage.ANALYSING)
        return None

    def has_extended_timeout_elapsed(self, entry: Entry) -> bool:
        """Return True if `entry` has received no image for the extended idle timeout."""
        idle_seconds = time.monotonic() - entry.last_activity_time
        return idle_seconds >= EXTENDED_TIMEOUT_FACTOR * self.settings.idle_timeout_seconds

    def finish_analysis(self, scan_id: str, outcome: ServerJobResult, directory: Path) -> bool:
        """Store the `outcome` of the scan `scan_id`, moving `directory` if it contains a result.

        Returns:
            False if the outcome was discarded, because the scan was deleted or received images.
        """
        with self.reserve_scratch_path() as trash_path, self._condition:
            entry = self._entries.get(scan_id)
            if entry is None or entry.stage is not Stage.ANALYSING:
                return False
            if outcome.stage is Stage.RECEIVING:
                self._update_cached_entry(entry, stage=outcome.stage, uses_extended_timeout=True)
            elif outcome.parts:
                self._split_upload(entry, outcome.parts)
            elif outcome.summary:
                if self.get_result_directory(entry).exists():
                    self.get_result_directory(entry).rename(trash_path)
                move_durably(directory, self.get_result_directory(entry))
                self._store(_apply_result(entry, outcome))
            elif _has_unaffected_result(entry):
                self._store(entry, stage=Stage.DONE, late_error=outcome.error)
            else:
                self._store(entry, stage=outcome.stage, error=outcome.error)
            self._condition.notify_all()
            return True

    def requeue_scan(self, scan_id: str) -> None:
        """Queue the scan `scan_id` again if its analysis ended without an outcome."""
        with self._condition:
            if (entry := self._entries.get(scan_id)) and entry.stage is Stage.ANALYSING:
                self._update_cached_entry(entry, stage=Stage.QUEUED)

    def accept_scan(self, scan_id: str) -> None:
        """Queue the incomplete study `scan_id` as it is. Any other raises `ConflictError`."""
        with self._condition:
            entry = self.get_entry(scan_id)
            if entry.stage is not Stage.INCOMPLETE or not entry.has_images:
                raise ConflictError("only an incomplete study that has its images can be accepted")
            self._store(entry, stage=Stage.QUEUED, accepted=True, error=None)
            self._condition.notify_all()

    def is_result_current(self, snapshot: Entry) -> bool:
        """Return True if the result in `snapshot` is still the scan's valid result."""
        entry = self._entries.get(snapshot.id)
        return bool(entry and entry.stage is Stage.DONE and entry.seed == snapshot.seed)

    def add_output(self, snapshot: Entry, path: Path) -> None:
        """Move the file `path` into the result of `snapshot`, or raise `ConflictError` if stale."""
        with self._condition:
            if not self.is_result_current(snapshot):
                raise ConflictError("the scan changed during the request; repeat it")
            move_durably(path, self.get_result_directory(snapshot) / path.name)

    def record_delivery(
        self, snapshot: Entry, name: str, error: str | None, *, is_final: bool = False
    ) -> None:
        """Record an attempt to send one file of the result in `snapshot`.

        Args:
            snapshot: The entry at the start of the attempt. An outdated one is ignored.
            name: The file's name.
            error: Why the PACS did not store it, or None if it did.
            is_final: Whether a file that was not stored is no longer retried.
        """
        with self._condition:
            entry = self._entries.get(snapshot.id)
            if not entry or entry.seed != snapshot.seed or name not in entry.unsent:
                return
            if error is None:
                unsent = tuple(other for other in entry.unsent if other != name)
                send_error = entry.send_error if unsent else None
                self._store(entry, sent=(*entry.sent, name), unsent=unsent, send_error=send_error)
            elif is_final:
                self._store(entry, rejected=(*entry.rejected, name), send_error=error)
            elif error != entry.send_error:
                self._store(entry, send_error=error)

    def retry_delivery(self, scan_id: str) -> None:
        """Requeue the rejected files of `scan_id`. Raises `ConflictError` if there are none."""
        with self._condition:
            entry = self.get_entry(scan_id)
            if entry.stage is not Stage.DONE or not entry.rejected:
                raise ConflictError("the scan has no file that the PACS rejected")
            self._store(entry, rejected=(), send_error=None)
            self._condition.notify_all()

    def wait_for_change(self, timeout: float) -> None:
        """Block until there may be new work, or for `timeout` seconds."""
        with self._condition:
            self._condition.wait(timeout)

    def delete_scan(self, scan_id: str) -> None:
        """Delete a scan with all its files. Raises `NotFoundError` for an unknown `scan_id`."""
        with self.reserve_scratch_path() as trash_path, self._condition:
            (self._scan_directory / self.get_entry(scan_id).id).rename(trash_path)
            del self._entries[scan_id]
            self.revision += 1
            sync_path(self._scan_directory)
        logger.info("%s: deleted", scan_id)

    def delete_expired_images(self) -> None:
        """Delete the images that are past their retention period, unless their scan is pending."""
        for snapshot in filter(self._is_expired, self.list_entries()):
            with self.reserve_scratch_path() as trash_path, self._condition:
                entry = self._entries.get(snapshot.id)
                if entry and self._is_expired(entry):
                    # The entry file is not rewritten, which would fail on a full disk.
                    self._update_cached_entry(entry, has_images=False)
                    move_durably(self.get_image_directory(entry), trash_path)
                    logger.info("%s: images deleted", entry.id)

    def _is_expired(self, entry: Entry) -> bool:
        retention_seconds = self.settings.keep_days * _SECONDS_PER_DAY
        if entry.stage is Stage.INCOMPLETE:
            retention_seconds = max(retention_seconds, _MIN_INCOMPLETE_RETENTION_SECONDS)
        is_due = time.time() - entry.last_received >= retention_seconds
        return is_due and entry.has_images and not entry.stage.is_pending

    def _update_queue(self) -> list[Entry]:
        """Queue the studies whose idle timeout has elapsed, and return all queued entries."""
        active_ids = {transfer.current_scan_id for transfer in self._transfers}
        for entry in self.list_entries():
            if (
                entry.stage is Stage.RECEIVING
                and entry.id not in active_ids
                and self._is_idle(entry)
            ):
                self._update_cached_entry(entry, stage=Stage.QUEUED)
        return [entry for entry in self.list_entries() if entry.stage is Stage.QUEUED]

    def _is_idle(self, entry: Entry) -> bool:
        if entry.uses_extended_timeout or entry.unconfirmed_series:
            return self.has_extended_timeout_elapsed(entry)
        return time.monotonic() - entry.last_activity_time >= self.settings.idle_timeout_seconds

    def _confirm_series(self, entry: Entry, series_keys: set[str]) -> None:
        open_keys = (other.series_by_scan_id.get(entry.id, ()) for other in self._transfers)
        confirmed = series_keys.difference(*open_keys)
        remaining = tuple(key for key in entry.unconfirmed_series if key not in confirmed)
        # The study may have been assessed while its association was storing other studies.
        was_assessed = entry.stage in (Stage.INCOMPLETE, Stage.ANALYSING) or entry.late_error
        if was_assessed and entry.has_images and remaining != entry.unconfirmed_series:
            entry = replace(entry, stage=Stage.RECEIVING, error=None)
        self._store(entry, unconfirmed_series=remaining)

    def _open_study(self, image: ReceivedImage, transfer: Transfer) -> Entry:
        """Return the image's entry, after storing the changes that the image causes."""
        current = find_study_entry(self.list_entries(), image, transfer)
        if current is None:
            self.check_queue_length()
            current = self._create(
                None,
                source="dicom",
                stage=Stage.RECEIVING,
                patient=image.patient,
                identity=image.identity,
            )
        entry = update_patient(current, image)
        if image.is_ct:  # Other objects, such as a dose report, cannot change the result.
            entry = replace(
                entry,
                stage=Stage.RECEIVING,
                error=None,
                accepted=False,
                uses_extended_timeout=False,
                frame_keys=_add_key(entry.frame_keys, image.frame_key),
                unconfirmed_series=_add_key(entry.unconfirmed_series, image.series_key),
                modified_series=_add_key(entry.modified_series, image.series_key),
            )
        return entry if entry == current else self._store(entry)

    def _split_upload(self, entry: Entry, parts: tuple[UploadPart, ...]) -> None:
        """Give the first part to `entry`, and create an entry for each other part."""
        first, *others = parts
        values: dict[str, Any] = {"stage": Stage.QUEUED, "split_from": entry.split_from or entry.id}
        for part in others:
            self._create(
                part.path,
                source="upload",
                file_name=entry.file_name,
                patient=part.patient,
                identity=part.identity,
                **values,
            )
        move_durably(first.path, next(self.get_image_directory(entry).iterdir()))
        self._store(entry, patient=first.patient, identity=first.identity, **values)

    def _create(self, path: Path | None, **values: Any) -> Entry:
        now = time.time()
        entry = Entry(id=secrets.token_hex(6), first_received=now, last_received=now, **values)
        with self.reserve_scratch_path() as directory:
            (directory / _IMAGES).mkdir(parents=True)
            if path:
                move_durably(path, directory / _IMAGES / path.name)
            write_durably(directory / _ENTRY, entry.to_bytes())
            sync_path(directory)
            move_durably(directory, self._scan_directory / entry.id)
        logger.info("%s: new %s", entry.id, "upload" if path else "DICOM study")
        return self._update_cached_entry(entry, last_activity_time=time.monotonic())

    def _store(self, entry: Entry, **changes: Any) -> Entry:
        entry = replace(entry, **changes)
        with self.reserve_scratch_path() as path:
            write_durably(path, entry.to_bytes())
            move_durably(path, self._scan_directory / entry.id / _ENTRY)
        return self._update_cached_entry(entry)

    def _update_cached_entry(self, entry: Entry, **changes: Any) -> Entry:
        """Apply `changes` in memory only. A restart recomputes them or does not need them."""
        entry = self._entries[entry.id] = replace(entry, revision=self.revision + 1, **changes)
        self.revision += 1
        return entry

    def _read_entries(self) -> Iterator[Entry]:
        for path in self._scan_directory.glob(f"*/{_ENTRY}"):
            try:
                entry = replace(Entry.read(path), id=path.parent.name)
            except InputError:
                logger.warning("%s: ignored, as it is damaged or from a newer emtn", path.parent)
                continue
            image_directory = self.get_image_directory(entry)
            entry = replace(entry, has_images=image_directory.is_dir())
            if entry.source == "dicom" and entry.stage.is_pending:
                stage = Stage.QUEUED if entry.accepted else Stage.RECEIVING
                entry = replace(
                    entry, stage=stage, image_count=len(list(image_directory.glob("*")))
                )
            if entry.source == "dicom" and entry.identity is None:
                entry = _recover_identity(entry, image_directory)
            yield entry


def _apply_result(entry: Entry, outcome: ServerJobResult) -> Entry:
    """Return `entry` with a new result. Files already sent for an equal result are not resent."""
    assert outcome.summary is not None
    sent = entry.sent if entry.seed == outcome.summary.seed else ()
    return replace(
        entry,
        stage=Stage.DONE,
        summary=outcome.summary,
        patient=outcome.patient or entry.patient,
        identity=outcome.identity or entry.identity,
        modified_series=(),
        error=None,
        late_error=None,
        sent=sent,
        unsent=tuple(name for name in outcome.files_to_send if name not in sent),
        rejected=(),
        send_error=outcome.send_error,
    )


def _has_unaffected_result(entry: Entry) -> bool:
    """Return True if the entry has a result whose series have received no image since."""
    source_series = set(entry.summary.source_series if entry.summary else ())
    return bool(source_series) and source_series.isdisjoint(entry.modified_series)


def _recover_identity(entry: Entry, image_directory: Path) -> Entry:
    """Read the identity of a format-1 entry from its first readable image."""
    for path in image_directory.glob("*.dcm"):
        for frame in read_headers([path]).frames:
            patient = Patient.from_header(frame.file.header)
            return replace(entry, identity=frame.file.identity, patient=patient)
    return entry


def _add_key(keys: tuple[str, ...], key: str) -> tuple[str, ...]:
    return keys if key in keys else (*keys, key)


def _acquire_directory(directory: Path) -> FileLock:
    """Make `directory` accessible only to its owner, and lock it for this process."""
    output = OutputDirectory(directory, "worklist")
    output.check()
    names = {path.name for path in directory.glob("[!.]*")} - {"lost+found"}
    if get_directory_purpose(directory) is None and names:
        raise InputError(f"{directory} contains other files; use a new or empty directory")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.chmod(0o700)
    lock = FileLock(directory / ".emtn-serving", timeout=0, mode=0o600, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another `emtn serve` is using {directory}") from None
    output.claim()
    return lock
