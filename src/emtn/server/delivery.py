"""Scheduling of result delivery to the PACS: concurrency, retries and back-off."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from emtn.server.entry import Entry
from emtn.server.logs import logger
from emtn.server.settings import Destination
from emtn.server.storage_client import FailureType, StoreError, store_file
from emtn.server.worklist import Worklist

_MAX_CONCURRENT_STUDIES = 4
_EXCLUSIVE_SECONDS = 5  # A second association opens only when a study takes longer than this.
_POLL_INTERVAL_SECONDS = 0.25
_MIN_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS = 1, 30
_MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 30, 240
# Other failure types are retried indefinitely. 120 attempts take about an hour.
_MAX_ATTEMPTS = {FailureType.REJECTED: 3, FailureType.PROCESSING_FAILURE: 120}


@dataclass
class _RetryState:
    due_time: float = 0  # time.monotonic(); 0 before the first attempt
    delay_seconds: float = _MIN_RETRY_DELAY_SECONDS
    failure_counts: Counter[tuple[str, FailureType]] = field(default_factory=Counter)  # by file
    logged_errors: set[str] = field(default_factory=set)


class DicomSender:
    """Sends each study in its own thread and with its own back-off, so none blocks another."""

    def __init__(self, worklist: Worklist, destination: Destination) -> None:
        self._worklist, self._destination = worklist, destination
        self._states: dict[tuple[str, str | None], _RetryState] = {}  # by scan ID and seed
        self._threads: dict[str, threading.Thread] = {}  # by scan ID

    def send_next_study(self) -> None:
        """Start the study that has been due longest, or wait one poll interval for one."""
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        entries = {
            (e.id, e.seed): e for e in self._worklist.list_entries()[::-1] if e.files_to_send
        }
        self._states = {key: self._states.get(key) or _RetryState() for key in entries}
        startable = [key for key, state in self._states.items() if self._can_start(key[0], state)]
        if not startable:
            self._worklist.wait_for_change(_POLL_INTERVAL_SECONDS)
            return
        key = min(startable, key=lambda key: self._states[key].due_time)
        arguments = (entries[key], self._states[key])
        thread = threading.Thread(target=self._send_study, args=arguments, daemon=True)
        self._threads[key[0]] = thread
        thread.start()
        thread.join(_EXCLUSIVE_SECONDS)

    def _can_start(self, scan_id: str, state: _RetryState) -> bool:
        # One thread is reserved for first attempts, so that retries cannot block new studies.
        limit = _MAX_CONCURRENT_STUDIES - bool(state.due_time)
        is_due = state.due_time <= time.monotonic()
        return is_due and scan_id not in self._threads and len(self._threads) < limit

    def _send_study(self, entry: Entry, state: _RetryState) -> None:
        try:
            for name in entry.files_to_send:
                # The result is outdated if the scan received more images or was deleted.
                if not self._worklist.is_result_current(entry):
                    return
                if self._send_file(entry, name, state) is FailureType.UNREACHABLE:
                    break
        except Exception:  # for example a full disk; the files remain scheduled
            logger.exception("%s: sending was interrupted", entry.id)
        state.due_time = time.monotonic() + state.delay_seconds
        state.delay_seconds = min(2 * state.delay_seconds, _MAX_RETRY_DELAY_SECONDS)

    def _send_file(self, entry: Entry, name: str, state: _RetryState) -> FailureType | None:
        path = self._worklist.get_result_directory(entry) / name
        # A PACS that did not respond may be slow rather than stalled, so the timeout doubles.
        timeout_count = state.failure_counts[name, FailureType.NO_RESPONSE]
        timeout_seconds = min(_MIN_TIMEOUT_SECONDS * 2**timeout_count, _MAX_TIMEOUT_SECONDS)
        try:
            with self._worklist.reserve_scratch_path() as scratch_path:
                store_file(self._destination, path, scratch_path, timeout_seconds)
        except StoreError as error:
            self._record_failure(entry, name, state, error)
            return error.failure_type
        logger.info("%s: %s stored %s", entry.id, self._destination.title, name)
        self._worklist.record_delivery(entry, name, None)
        return None

    def _record_failure(
        self, entry: Entry, name: str, state: _RetryState, error: StoreError
    ) -> None:
        failure_type = error.failure_type
        state.failure_counts[name, failure_type] += 1
        attempt_count = state.failure_counts[name, failure_type]
        is_final = attempt_count >= _MAX_ATTEMPTS.get(failure_type, float("inf"))
        if is_final:
            del state.failure_counts[name, failure_type]
            logger.warning("%s: %s; gave up after %d attempts", entry.id, error, attempt_count)
        elif str(error) not in state.logged_errors:
            state.logged_errors.add(str(error))
            logger.warning("%s: %s; it will be sent again", entry.id, error)
        self._worklist.record_delivery(entry, name, str(error), is_final=is_final)
