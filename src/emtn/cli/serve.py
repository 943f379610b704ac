"""The `serve` command."""

import os
import secrets
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from click import IntRange, command, option

from emtn.cli import options
from emtn.cli.options import PATH
from emtn.pipeline.settings import AnalysisSettings
from emtn.server.settings import AE_TITLE, AllowedSender, Destination, Settings

_PORT = IntRange(0, 65535)
_TOKEN_BYTES = 24


@command
@options.output("Directory for the worklist.")
@option("--host", default=Settings.host, help="Any address other than loopback needs TLS.")
@option("--port", type=_PORT, default=Settings.port, help="0 selects a free port.")
@option("--name", "host_names", multiple=True, help="Another host name of the page; repeatable.")
@option("--tls-cert", "certificate_path", type=PATH, help="Certificate in PEM format.")
@option("--tls-key", "key_path", type=PATH, help="Its private key.")
@option("--dicom-port", type=_PORT, help=f"Receive DICOM on this port, as {AE_TITLE}.")
@option("--dicom-host", help="The DICOM address, if it differs from --host.")
@option("--allow", metavar="AET@ADDRESS", multiple=True, help="A DICOM sender; repeatable.")
@option("--send-to", metavar="AET@HOST:PORT", help="Destination of DICOM studies' results.")
@option(
    "--quiet-time",
    "idle_timeout_seconds",
    type=float,
    default=Settings.idle_timeout_seconds,
    help="Seconds without an image before a study is analysed.",
)
@option(
    "--keep-days",
    type=float,
    default=Settings.keep_days,
    help="Days until received images are deleted.",
)
@option(
    "--max-upload",
    "max_upload_mb",
    type=IntRange(1),
    default=Settings.max_upload_mb,
    help="Maximum MB of an upload or a DICOM object.",
)
@option("--max-queue", type=IntRange(1), default=Settings.max_queue, help="Maximum pending scans.")
@option(
    "--min-free",
    "min_free_mb",
    type=IntRange(0),
    default=Settings.min_free_mb,
    help="MB of disk space to keep free.",
)
@options.model
@options.device
@options.diagnosis
@options.trust_header
@options.emphysema_threshold
@options.laa_thresholds
def serve(
    output: Path,
    dicom_host: str | None,
    allow: tuple[str, ...],
    send_to: str | None,
    **values: Any,
) -> None:
    """Receive scans from a web page, an HTTP API or a PACS. EMTN_TOKEN sets the token."""
    configured_token = os.environ.pop("EMTN_TOKEN", "").strip()
    analysis = AnalysisSettings(**{f.name: values.pop(f.name) for f in fields(AnalysisSettings)})
    settings = Settings(
        directory=output.absolute(),
        token=configured_token or secrets.token_urlsafe(_TOKEN_BYTES),
        dicom_host=values["host"] if dicom_host is None else dicom_host,
        senders=tuple(map(AllowedSender.parse, allow)),
        send_to=None if send_to is None else Destination.parse(send_to),
        analysis=analysis,
        **values,
    )

    def print_addresses(url: str, dicom_port: int | None) -> None:
        # A configured token outlives this process, so it is never printed.
        suffix = " and sign in with EMTN_TOKEN" if configured_token else f"?token={settings.token}"
        lines = [f"Open {url}{suffix}"]
        if dicom_port is not None:
            destination = f"; results go to {send_to}" if send_to else ""
            lines.append(f"DICOM: {AE_TITLE}@{settings.dicom_host}:{dicom_port}{destination}")
        lines.append(
            f"Received images are deleted after {settings.keep_days:g} days. Ctrl-C stops."
        )
        print("\n".join(lines), flush=True)

    from emtn.server.service import run_server

    with suppress(KeyboardInterrupt):
        run_server(settings, print_addresses)
