"""Browser sessions without cookies, which a browser would send to every port of the host.

A page keeps its session key in `localStorage`, which is private to the scheme, host and port, and
sends it in the Authorization header. A navigation cannot carry a header, so it carries a ticket: a
query parameter that is valid for one GET request of one path.
"""

import hmac
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

SESSION_IDLE_TIMEOUT_SECONDS = 12 * 3600
TICKET_LIFETIME_SECONDS = 60
_KEY_BYTES = 32


class SessionStore:
    """Sessions and tickets. Sessions survive a restart if the token is unchanged.

    Args:
        directory: Has an empty file for each session, whose modification time is its last use.
        token: Keys the file names, so that they reveal no session key and a new token ends them.
    """

    def __init__(self, directory: Path, token: str) -> None:
        self._directory, self._token = directory, token
        self._tickets: dict[str, tuple[str, float]] = {}  # the path and expiry time of each
        self._lock = threading.Lock()
        directory.mkdir(exist_ok=True)

    def create_session(self) -> str:
        """Return the key of a new session, and delete the expired sessions."""
        for path in self._directory.iterdir():
            if not _is_active(path):
                path.unlink(missing_ok=True)
        key = secrets.token_urlsafe(_KEY_BYTES)
        self._get_path(key).touch()
        return key

    def renew_session(self, key: str) -> bool:
        """Restart the session's idle timeout. Return False if `key` is not an active session's."""
        path = self._get_path(key)
        if not _is_active(path):
            return False
        with suppress(OSError):
            os.utime(path)
        return True

    def delete_session(self, key: str) -> None:
        """End the session with this key, if there is one."""
        self._get_path(key).unlink(missing_ok=True)

    def create_ticket(self, url_path: str) -> str:
        """Return a ticket for the percent-decoded `url_path`."""
        ticket, now = secrets.token_urlsafe(_KEY_BYTES), time.monotonic()
        with self._lock:
            self._tickets = {key: value for key, value in self._tickets.items() if value[1] > now}
            self._tickets[ticket] = url_path, now + TICKET_LIFETIME_SECONDS
        return ticket

    def redeem_ticket(self, ticket: str, url_path: str) -> bool:
        """Invalidate `ticket`, and return True if it was valid for `url_path`."""
        with self._lock:
            ticket_path, expiry_time = self._tickets.pop(ticket, (None, 0))
        return ticket_path == url_path and time.monotonic() < expiry_time

    def _get_path(self, key: str) -> Path:
        name = hmac.new(self._token.encode(), key.encode(errors="replace"), "sha256").hexdigest()
        return self._directory / name


def _is_active(session_path: Path) -> bool:
    try:
        return time.time() - session_path.stat().st_mtime < SESSION_IDLE_TIMEOUT_SECONDS
    except FileNotFoundError:
        return False
