"""Startup and shutdown of the server's components."""

import gc
import os
import signal
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import uvicorn

from emtn.core.errors import InputError, summarize_error
from emtn.server.delivery import DicomSender
from emtn.server.dispatcher import Dispatcher
from emtn.server.errors import is_disk_full
from emtn.server.logs import configure_logging, logger
from emtn.server.node import DicomNode
from emtn.server.routes import create_application
from emtn.server.settings import Settings
from emtn.server.worklist import Worklist

_ERROR_DELAY_SECONDS = 5
_SHUTDOWN_TIMEOUT_SECONDS = 3


def run_server(settings: Settings, on_ready: Callable[[str, int | None], None]) -> None:
    """Serve until SIGINT or SIGTERM, which raise `KeyboardInterrupt`.

    Args:
        settings: The validated options.
        on_ready: Called with the page's URL and the bound DICOM port, if any.

    Raises:
        InputError: If the directory, model, certificate or a port is unusable.
    """
    os.umask(0o077)
    configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        worklist = stack.enter_context(closing(Worklist(settings)))
        dispatcher = stack.enter_context(closing(Dispatcher(worklist)))
        config = _create_uvicorn_config(settings, create_application(worklist, dispatcher))
        dispatcher.warm_up()

        with _wrap_bind_errors("--port", settings.host, settings.port):
            family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
            listener = socket.create_server((settings.host, settings.port), family=family)
        stack.enter_context(listener)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        dicom_port = None
        if settings.dicom_port is not None:
            with _wrap_bind_errors("--dicom-port", settings.dicom_host, settings.dicom_port):
                dicom_port = stack.enter_context(closing(DicomNode(worklist))).port
            worklist.settings = replace(settings, dicom_port=dicom_port)  # The page shows it.

        stack.callback((stop_event := threading.Event()).set)
        _start_loop(dispatcher.process_next_scan, stop_event)
        if settings.send_to:
            _start_loop(DicomSender(worklist, settings.send_to).send_next_study, stop_event)
        gc.freeze()  # pynetdicom forces full collections, which would delay HTTP responses.
        on_ready(_format_url(settings, listener.getsockname()[1]), dicom_port)
        uvicorn.Server(config).run([listener])


def _create_uvicorn_config(settings: Settings, app: Callable) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.certificate_path,
        ssl_keyfile=settings.key_path,
        log_config=None,
        access_log=False,  # A URL can contain the token.
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        workers=1,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InputError(
            f"--tls-cert and --tls-key must be a matching pair in PEM: {summarize_error(error)}"
        ) from None
    return config


@contextmanager
def _wrap_bind_errors(option: str, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"cannot listen on {host}, {option} {port}: {cause}") from None


def _format_url(settings: Settings, port: int) -> str:
    host = settings.host
    if host in ("0.0.0.0", "::", ""):
        host = next(iter(settings.host_names), socket.gethostname())
    scheme = "https" if settings.certificate_path else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/"


def _start_loop(run_step: Callable[[], None], stop_event: threading.Event) -> None:
    """Call `run_step` repeatedly in a thread. After an exception, the stored work is retried."""

    def run_loop() -> None:
        while not stop_event.is_set():
            try:
                run_step()
            except Exception as error:
                if is_disk_full(error):
                    logger.error("The disk is full; the queue is paused until there is free space")
                elif not stop_event.is_set():
                    logger.exception("An error has paused the queue")
                stop_event.wait(_ERROR_DELAY_SECONDS)

    threading.Thread(target=run_loop, daemon=True).start()
