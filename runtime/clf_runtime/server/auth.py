"""Token authentication, and protection against cross-origin requests and DNS rebinding."""

import hashlib
import ipaddress
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

# These routes enforce their own size limits. Any other body is buffered.
_STREAMING_ROUTES = ("/predict", "/collect/import", "/inspection", "/model")
_MAX_BODY_BYTES = 16 << 20

_TOKEN_FORM = """<!doctype html><html lang="en"><meta charset="utf-8"><title>edgeclf</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">
<form action="/" style="max-width: 20rem; margin: 15vh auto; font: 16px/1.5 system-ui, sans-serif">
<h1>edgeclf</h1><p>This server needs its token: the one that <code>clf-run</code> printed when it
started, or was given with <code>--token</code>.<p role="alert"><b>{error_message}</b>
<p><label>Token
<input name="token" type="password" required autofocus style="font: inherit"></label>
<p><button style="font: inherit; padding: 8px 16px">Open</button></form></html>"""
_TOKEN_FORM_HEADERS = {
    "WWW-Authenticate": "Bearer",
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class AuthMiddleware:
    """Rejects cross-origin requests and, if `token` is set, every request without it."""

    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: frozenset[str]) -> None:
        self._app, self._token, self._allowed_hosts = app, token, allowed_hosts
        # Cookies ignore ports, so two servers on one device need different names.
        self._cookie_name = "clf_" + hashlib.sha256((token or "").encode()).hexdigest()[:4]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = (
            self._intercept_request(HTTPConnection(scope)) if scope["type"] == "http" else None
        )
        await (response or self._app)(scope, receive, send)

    def _intercept_request(self, request: HTTPConnection) -> Response | None:
        headers = request.headers
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host):
            return _build_rejection(
                403, f"Host {host!r} does not name this device; use its address"
            )
        if headers.get("origin", f"http://{host}").lower().partition("://")[2] != host:
            return _build_rejection(403, "the Origin header differs from the Host header")
        is_index = request.scope["path"] == "/"
        if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_index:
            return _build_rejection(403, "cross-site requests are not allowed")
        if request.scope["path"] not in _STREAMING_ROUTES and _is_body_too_large(headers):
            return _build_rejection(
                413, f"Content-Length must be at most {_MAX_BODY_BYTES >> 20} MB"
            )
        if not self._token:
            return None
        if is_index and self._is_valid_token(request.query_params.get("token", "").strip()):
            # The token moves to a cookie, so that it stays out of the address bar.
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie_name, self._token, httponly=True, samesite="lax")
            return response
        bearer = headers.get("authorization", "").partition(" ")[2]
        if self._is_valid_token(bearer) or self._is_valid_token(
            request.cookies.get(self._cookie_name)
        ):
            return None
        if is_index:
            error_message = "That token is wrong." if "token" in request.query_params else ""
            return HTMLResponse(
                _TOKEN_FORM.format(error_message=error_message), 401, _TOKEN_FORM_HEADERS
            )
        return _build_rejection(401, "send `Authorization: Bearer TOKEN`, or open /?token=TOKEN")

    def _is_allowed_host(self, host: str) -> bool:
        """DNS rebinding can point another site's name at this device, but not an IP address."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if is_loopback(name) or not self._token:
            return is_loopback(name)
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name in self._allowed_hosts

    def _is_valid_token(self, candidate: str | None) -> bool:
        return secrets.compare_digest((candidate or "").encode(), (self._token or "").encode())


def _is_body_too_large(headers: Headers) -> bool:
    return "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES


def _build_rejection(status_code: int, message: str) -> Response:
    return JSONResponse(
        {"error": message},
        status_code,
        {"WWW-Authenticate": "Bearer"} if status_code == 401 else None,
    )
