"""The ASGI application and its HTTP API."""

import json
from functools import partial
from typing import Annotated, Any, Literal

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, FastAPI, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from emtn.core.errors import DifferentPatientsError, EmtnError, InputError
from emtn.outputs.writers import WRITERS
from emtn.server.authentication import AuthenticationMiddleware, create_session_router
from emtn.server.dispatcher import Dispatcher
from emtn.server.entry import Stage
from emtn.server.errors import (
    ConflictError,
    DiskFullError,
    NotFoundError,
    QueueFullError,
    UploadTooLargeError,
    is_disk_full,
)
from emtn.server.page.pages import (
    OUTPUT_HEADERS,
    accepts_html,
    build_error_response,
    create_page_router,
    render_different_patients_page,
)
from emtn.server.schemas import Created, ErrorResponse, ScanDetail, ScanListing
from emtn.server.sessions import SessionStore
from emtn.server.uploads import UploadWriter
from emtn.server.worklist import Worklist
from emtn.version import __version__

ScanId = Annotated[str, Path(description="The `id` from the upload's response or from the list.")]

_STATUS_CODES: dict[type[Exception], int] = {
    NotFoundError: 404,
    ConflictError: 409,
    DifferentPatientsError: 409,
    UploadTooLargeError: 413,
    QueueFullError: 503,
    DiskFullError: 507,
}
_ERROR_DESCRIPTIONS = {
    401: "The token is missing or wrong.",
    403: "The request came from another web site, or used an unknown host name.",
    404: "The scan or file does not exist.",
    409: "The scan's state does not allow the operation.",
    413: "The upload exceeds the limit.",
    422: "The request is malformed.",
    503: "The queue is full. Retry after `Retry-After` seconds.",
    507: "The disk is full.",
}
_UPLOAD_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["file"],
                "properties": {"file": {"type": "string", "format": "binary"}},
            }
        }
    },
}
_MEDIA_TYPES = {
    ".json": "application/json",
    ".html": "text/html",
    ".dcm": "application/dicom",
    ".png": "image/png",
}
_DEFAULT_MEDIA_TYPE = "application/octet-stream"
_WRITE_BUFFER_BYTES = 2**20
_WORKER_REQUEST_THREAD_COUNT = 32
_RETRY_AFTER_SECONDS = 30


def create_application(worklist: Worklist, dispatcher: Dispatcher) -> ASGIApp:
    """Return the API and the pages, behind authentication.

    Args:
        worklist: The scans, and the server's settings.
        dispatcher: Renders outputs and comparisons on request.
    """
    settings = worklist.settings
    sessions = SessionStore(settings.directory / "sessions", settings.token)
    app = FastAPI(
        title="emtn",
        summary="Diagnosis, masks and measurements from a chest CT. Not a medical device.",
        version=__version__,
        docs_url=None,  # FastAPI's built-in viewers load their assets from the internet.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(api := _create_api_router(worklist, dispatcher))
    app.include_router(create_session_router(sessions), include_in_schema=False)
    app.include_router(create_page_router(worklist, sessions), include_in_schema=False)
    for key in (EmtnError, OSError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(key, _handle_error)
    app.add_exception_handler(404, _handle_unknown_path)
    app.add_exception_handler(405, partial(_handle_unknown_method, api))
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    return AuthenticationMiddleware(app, settings, sessions)


def _create_api_router(worklist: Worklist, dispatcher: Dispatcher) -> APIRouter:
    api = APIRouter(prefix="/api", tags=["scans"], responses=_describe_errors(401, 403, 422))
    # Requests that wait for the worker use a separate thread limit, so they cannot block others.
    limiter = CapacityLimiter(_WORKER_REQUEST_THREAD_COUNT)
    run_worker_request = partial(to_thread.run_sync, limiter=limiter)

    @api.post(
        "/scans",
        responses=_describe_errors(413, 503, 507),
        openapi_extra={"requestBody": _UPLOAD_BODY},
    )
    async def upload_scan(request: Request) -> Created:
        """Queue a zip, a volume, or a directory's files, each in a part named `file`.

        The response is sent once the upload is flushed to disk. If it contains several DICOM
        studies, each becomes a scan whose `split_from` is the returned ID.
        """
        content_type = request.headers.get("content-type", "")
        with worklist.reserve_scratch_path() as directory:
            upload = UploadWriter(directory, content_type, worklist.settings.max_upload_bytes)
            content_length = int(request.headers.get("content-length", 0))
            upload.check_size(content_length)
            worklist.check_queue_length()
            worklist.check_disk_space(content_length)

            def write_chunk(chunk: bytes) -> None:
                worklist.check_disk_space(len(chunk))
                upload.write(chunk)

            try:
                buffer = bytearray()
                async for chunk in request.stream():
                    buffer += chunk
                    if len(buffer) >= _WRITE_BUFFER_BYTES or not chunk:  # The last chunk is empty.
                        await run_in_threadpool(write_chunk, bytes(buffer))
                        buffer.clear()
                entry = await run_in_threadpool(lambda: worklist.add_upload(*upload.finish()))
            finally:
                upload.close()
        return Created(id=entry.id)

    @api.get("/scans")
    def list_scans(
        limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
        offset: Annotated[int, Query(ge=0)] = 0,
    ) -> list[ScanListing]:
        """List the worklist, newest first."""
        return list(map(ScanListing.from_entry, worklist.list_entries()[offset : offset + limit]))

    @api.get("/scans/{id}", responses=_describe_errors(404))
    def get_scan(id: ScanId) -> ScanDetail:
        """Return a scan's status, with its result or its error."""
        entry, result = worklist.get_entry(id), None
        if entry.stage is Stage.DONE:
            path = worklist.get_result_directory(entry) / WRITERS["json"].file
            result = json.loads(path.read_bytes())
        return ScanDetail.from_entry(entry, files=worklist.list_outputs(entry), result=result)

    @api.delete("/scans/{id}", status_code=204, responses=_describe_errors(404))
    def delete_scan(id: ScanId) -> None:
        """Delete the scan with all its files. Objects that the PACS has stored remain there."""
        worklist.delete_scan(id)

    @api.post("/scans/{id}/accept", status_code=204, responses=_describe_errors(404, 409, 507))
    def accept_scan(id: ScanId) -> None:
        """Analyse an `incomplete` study as it is, and send its result."""
        worklist.accept_scan(id)

    @api.post("/scans/{id}/resend", status_code=204, responses=_describe_errors(404, 409, 507))
    def resend_scan(id: ScanId) -> None:
        """Send the files in `delivery.rejected` to the PACS again."""
        worklist.retry_delivery(id)

    @api.get(
        "/scans/{id}/files/{name}",
        response_class=Response,
        responses=_describe_file(*_MEDIA_TYPES.values(), _DEFAULT_MEDIA_TYPE)
        | _describe_errors(404, 409, 507),
    )
    async def download_output(
        id: ScanId, name: Annotated[str, Path(description="One of the scan's `files`.")]
    ) -> Response:
        """Return an output. A non-default one is rendered on first request, which takes seconds."""
        entry = worklist.get_entry(id)
        path = await run_worker_request(dispatcher.get_output_path, entry, name)
        return FileResponse(
            path,
            media_type=_MEDIA_TYPES.get(path.suffix, _DEFAULT_MEDIA_TYPE),
            headers=OUTPUT_HEADERS,
            filename=f"{entry.id}-{path.name}",
            content_disposition_type="inline" if path.suffix == ".html" else "attachment",
        )

    @api.get(
        "/comparisons/{earlier}/{later}/comparison.{format}",
        response_class=Response,
        responses=_describe_file("application/json", "text/html") | _describe_errors(404, 409),
    )
    async def compare_scans(
        request: Request,
        earlier: ScanId,
        later: ScanId,
        format: Literal["json", "html"],
        any_patient: Annotated[bool, Query(description="Allow different patients.")] = False,
    ) -> Response:
        """Return the output of `emtn compare`. It takes seconds, and is not stored."""
        entries = worklist.get_entry(earlier), worklist.get_entry(later)
        try:
            content = await run_worker_request(
                dispatcher.compare_scans, *entries, format == "html", any_patient
            )
        except DifferentPatientsError:
            if accepts_html(request):
                return render_different_patients_page(*entries)
            raise DifferentPatientsError(
                "the scans' patient IDs or anatomy differ; any_patient=true compares them anyway"
            ) from None
        return Response(content, media_type=_MEDIA_TYPES[f".{format}"], headers=OUTPUT_HEADERS)

    return api


def _describe_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    return {
        code: {"model": ErrorResponse, "description": _ERROR_DESCRIPTIONS[code]}
        for code in status_codes
    }


def _describe_file(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"description": "The file.", "content": {name: {} for name in media_types}}}


async def _handle_unknown_path(request: Request, error: Exception) -> Response:
    return build_error_response(request, 404, "there is no page at this address")


async def _handle_unknown_method(api: Any, request: Request, error: Exception) -> Response:
    """List the methods of all routes at the path. FastAPI lists only the first route's."""
    routes = [route for route in api.routes if route.path_regex.match(request.scope["path"])]
    methods = sorted({method for route in routes for method in route.methods}) or ["GET"]
    response = build_error_response(request, 405, "this address does not support the method")
    response.headers["Allow"] = ", ".join(methods)
    return response


async def _handle_error(request: Request, error: Exception) -> Response:
    if is_disk_full(error):
        error = DiskFullError()
    elif isinstance(error, FileNotFoundError):
        error = NotFoundError("that file has been deleted")
    elif isinstance(error, RequestValidationError):
        error = InputError("; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors()))
    elif isinstance(error, OSError):
        raise error
    response = build_error_response(request, _STATUS_CODES.get(type(error), 422), str(error))
    if isinstance(error, QueueFullError):
        response.headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
    return response
