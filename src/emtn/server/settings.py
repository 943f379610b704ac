"""The options of `emtn serve`, and their validation."""

import math
import re
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path

from emtn.core.errors import InputError
from emtn.pipeline.settings import AnalysisSettings

AE_TITLE = "EMTN"
_TITLE_PATTERN = r"(?P<title>[ -\[\]-~]{1,16})"
_MIN_NETWORK_TOKEN_LENGTH = 16


@dataclass(frozen=True)
class Destination:
    """The DICOM node to which results are sent."""

    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Destination:
        """Parse `AET@HOST:PORT`. Raises `InputError` for any other `text`."""
        match = re.fullmatch(
            rf"{_TITLE_PATTERN}@\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{{1,5}})", text
        )
        if not match or not match["title"].strip() or not 0 < int(match["port"]) < 65536:
            raise InputError(f"--send-to expects AET@HOST:PORT, like PACS@pacs1:104, got {text!r}")
        return cls(match["title"].strip(), match["host"], int(match["port"]))


@dataclass(frozen=True)
class AllowedSender:
    """A peer that may use the DICOM port. An AE title is unauthenticated, so it needs a network."""

    title: str | None
    network: IPv4Network | IPv6Network

    @classmethod
    def parse(cls, text: str) -> AllowedSender:
        """Parse `[AET@]ADDRESS[/PREFIX]`. Raises `InputError` for any other `text`."""
        title, separator, address = text.rpartition("@")
        try:
            network = ip_network(address)
        except ValueError:
            network = None
        if network is None or (separator and not re.fullmatch(_TITLE_PATTERN, title.strip())):
            raise InputError(
                "--allow expects an IP address or network, with or without an AE title, like "
                f"PACS@192.0.2.7 or 192.0.2.0/24, got {text!r}"
            )
        if network.prefixlen == 0:
            raise InputError(f"--allow {text} would allow every address; list the senders")
        return cls(title.strip() or None, network)

    def matches(self, title: str, address: str) -> bool:
        """Return True for a peer with this calling AE `title` and IP `address`."""
        peer = ip_address(address)
        peer = getattr(peer, "ipv4_mapped", None) or peer
        return self.title in (None, title) and peer in self.network


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `emtn serve`, which docs/serve.md describes.

    Raises:
        InputError: For an invalid or unsafe combination, before anything is opened or bound.
    """

    directory: Path
    token: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = 8642
    host_names: tuple[str, ...] = ()
    certificate_path: Path | None = None
    key_path: Path | None = None
    dicom_host: str = "127.0.0.1"
    dicom_port: int | None = None
    senders: tuple[AllowedSender, ...] = ()
    send_to: Destination | None = None
    idle_timeout_seconds: float = 10
    keep_days: float = 7
    max_upload_mb: int = 2000
    max_queue: int = 200
    min_free_mb: int = 500
    analysis: AnalysisSettings = field(default_factory=AnalysisSettings)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]+", self.token):
            raise InputError("EMTN_TOKEN must be printable ASCII characters, without spaces")
        durations = {"--quiet-time": self.idle_timeout_seconds, "--keep-days": self.keep_days}
        for option, value in durations.items():
            if not 0 <= value < math.inf:
                raise InputError(f"{option} must be finite and at least 0, got {value}")
        if self.key_path and not self.certificate_path:
            raise InputError("--tls-key needs --tls-cert")
        if not is_loopback(self.host):
            if not self.certificate_path:
                raise InputError(
                    f"--host {self.host!r} is not a loopback address, so it needs TLS: "
                    "set --tls-cert and --tls-key"
                )
            if len(self.token) < _MIN_NETWORK_TOKEN_LENGTH:
                raise InputError(
                    f"with --host {self.host!r}, EMTN_TOKEN needs at least "
                    f"{_MIN_NETWORK_TOKEN_LENGTH} characters"
                )
        if self.dicom_port is None:
            if self.send_to or self.senders:
                raise InputError(f"{'--send-to' if self.send_to else '--allow'} needs --dicom-port")
        elif not is_loopback(self.dicom_host) and not self.senders:
            raise InputError(
                f"the DICOM host {self.dicom_host!r} is not a loopback address, so it needs a "
                "list of allowed senders: set --allow AET@ADDRESS for each"
            )

    @property
    def max_upload_bytes(self) -> int:
        return self.max_upload_mb * 10**6


def is_loopback(host: str) -> bool:
    """Return True for a loopback address or "localhost". Other names are not resolved."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
