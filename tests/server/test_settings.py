"""Validation of the options. No test here opens a socket."""

from pathlib import Path

import pytest

from emtn import InputError
from emtn.server.settings import AllowedSender, Destination, Settings

NON_LOOPBACK_HOSTS = ["0.0.0.0", "::", "", "0", "192.0.2.1", "ct.example", "localhost.example"]


def build_settings(**values):
    return Settings(**{"directory": Path("unused"), "token": "t" * 16} | values)


def test_defaults_are_loopback_without_dicom():
    default = build_settings()
    assert (default.host, default.dicom_port, default.idle_timeout_seconds) == (
        "127.0.0.1",
        None,
        10,
    )


def test_repr_omits_token():
    assert build_settings().token not in repr(build_settings())


@pytest.mark.parametrize("host", NON_LOOPBACK_HOSTS)
def test_non_loopback_host_needs_tls_long_token_and_senders(host):
    with pytest.raises(InputError, match="needs TLS"):
        build_settings(host=host)
    with pytest.raises(InputError, match="at least 16"):
        build_settings(host=host, certificate_path=Path("c"), token="short")
    with pytest.raises(InputError, match="allowed senders"):
        build_settings(dicom_host=host, dicom_port=104)
    senders = (AllowedSender.parse("192.0.2.7"),)
    build_settings(
        host=host, certificate_path=Path("c"), dicom_host=host, dicom_port=104, senders=senders
    )


@pytest.mark.parametrize(
    "values",
    [
        {"send_to": Destination("PACS", "127.0.0.1", 104)},
        {"idle_timeout_seconds": float("nan")},
        {"keep_days": -1},
        {"key_path": Path("k")},
        {"token": "two words"},
    ],
)
def test_invalid_options_are_rejected(values):
    with pytest.raises(InputError):
        build_settings(**values)


def test_destination_is_parsed():
    assert Destination.parse("MY PACS@[::1]:104") == Destination("MY PACS", "::1", 104)


def test_allowed_sender_matches_title_and_network():
    sender = AllowedSender.parse("PACS@192.0.2.0/24")
    assert sender.matches("PACS", "192.0.2.9") and sender.matches("PACS", "::ffff:192.0.2.9")
    assert not sender.matches("OTHER", "192.0.2.9") and not sender.matches("PACS", "192.0.3.9")


def test_invalid_destination_is_rejected():
    for text in ("PACS", "PACS@host", "@host:1", "A@h:70000", f"{'A' * 17}@h:1"):
        with pytest.raises(InputError, match="AET@HOST:PORT"):
            Destination.parse(text)


def test_invalid_sender_is_rejected():
    for text in ("PACS", "PACS@ct.example", "@192.0.2.1", "0.0.0.0/0"):
        with pytest.raises(InputError, match="--allow"):
            AllowedSender.parse(text)
