import time

from emtn.server.sessions import SESSION_IDLE_TIMEOUT_SECONDS, TICKET_LIFETIME_SECONDS, SessionStore


def test_session_survives_restart_only_with_same_token(tmp_path):
    key = SessionStore(tmp_path, "token").create_session()
    assert SessionStore(tmp_path, "token").renew_session(key)
    assert not SessionStore(tmp_path, "other").renew_session(key)


def test_idle_session_expires(tmp_path, monkeypatch):
    key, now = (sessions := SessionStore(tmp_path, "token")).create_session(), time.time()
    monkeypatch.setattr(time, "time", lambda: now + SESSION_IDLE_TIMEOUT_SECONDS + 1)
    assert not sessions.renew_session(key)


def test_ticket_expires(tmp_path, monkeypatch):
    ticket, now = (sessions := SessionStore(tmp_path, "token")).create_ticket("/"), time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now + TICKET_LIFETIME_SECONDS + 1)
    assert not sessions.redeem_ticket(ticket, "/")
