"""Checks of every request: its Host header, its origin and its credentials."""

import hmac
import socket
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

from fastapi import APIRouter
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from emtn.server.page.pages import accepts_html, build_error_response, render_sign_in_page
from emtn.server.sessions import SessionStore
from emtn.server.settings import Settings, is_loopback

_DEFAULT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class AuthenticationMiddleware:
    """Wraps the entire application, so that no route or error handler can bypass it."""

    def __init__(self, app: ASGIApp, settings: Settings, sessions: SessionStore) -> None:
        self._app, self._settings, self._sessions = app, settings, sessions
        local_names = [] if is_loopback(settings.host) else [settings.host, socket.gethostname()]
        self._host_names = {name.lower() for name in (*local_names, *settings.host_names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_default_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if scope["type"] == "http":
            app = self._check_request(Request(scope)) or self._app
            await app(scope, receive, send_with_default_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return the response to a request that may not reach the application, else None."""
        headers = request.headers
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_known_host(host):
            detail = "this server is not configured for the host name in the address"
            return build_error_response(request, 403, detail)
        # Browsers call another port of the same host "same-site", so that value is rejected too.
        is_cross_origin = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_index = request.method == "GET" and request.scope["path"] == "/"
        if is_cross_origin or (
            origin and origin.lower() not in (f"http://{host}", f"https://{host}")
        ):
            if is_index:  # for example, a link on the intranet
                return render_sign_in_page(403)
            return build_error_response(request, 403, "other web sites cannot call this server")
        if self._has_credentials(request):
            return None
        if is_index and self._is_token(request.query_params.get("token", "")):
            return render_sign_in_page(200)  # Its script exchanges the token for a session.

        response: Response
        if accepts_html(request):
            response = render_sign_in_page(401)
        else:
            detail = "send the token as `Authorization: Bearer TOKEN`"
            response = JSONResponse({"detail": detail}, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _has_credentials(self, request: Request) -> bool:
        scheme, credential = _parse_authorization(request)
        if scheme == "bearer":
            return self._is_token(credential)
        if scheme == "session":
            return self._sessions.renew_session(credential)
        ticket = request.query_params.get("ticket", "")
        is_get = request.method == "GET"
        return is_get and self._sessions.redeem_ticket(ticket, request.scope["path"])

    def _is_token(self, value: str) -> bool:
        return hmac.compare_digest(value.encode(errors="replace"), self._settings.token.encode())

    def _is_known_host(self, host: str) -> bool:
        """Reject unknown names, which could resolve to this machine (DNS rebinding)."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "@" in host or "/" in host:
                return False
            if is_loopback(name) or name in self._host_names:
                return True
            ip_address(name)
        except ValueError:
            return False
        return not is_loopback(self._settings.host)


def create_session_router(sessions: SessionStore) -> APIRouter:
    """Return the routes that create and delete sessions, and issue tickets, in `sessions`."""
    router = APIRouter()

    @router.post("/session")
    def create_session(request: Request) -> Response:
        if _parse_authorization(request)[0] != "bearer":
            return JSONResponse({"detail": "a new session needs the token"}, 403)
        return JSONResponse({"key": sessions.create_session()})

    @router.delete("/session", status_code=204)
    def delete_session(request: Request) -> None:
        sessions.delete_session(_parse_authorization(request)[1])

    @router.post("/tickets")
    def create_ticket(path: str) -> dict[str, str]:
        return {"ticket": sessions.create_ticket(unquote(path))}

    return router


def _parse_authorization(request: Request) -> tuple[str, str]:
    scheme, _, credential = request.headers.get("authorization", "").partition(" ")
    return scheme.lower(), credential.strip()
