"""The middleware that checks each request's Host, Origin and token."""

import asyncio
import base64
import hmac
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gputrail.sinks.web.peers import is_from_owner
from gputrail.sinks.web.tokens import LOGIN_PATH, Token

_OPEN_PATHS = {"/healthz"}
_ADDED_BY_PROXIES = "forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"
_ON_EVERY_REPLY = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        token: Token,
        allowed_hosts: list[str],
        refuse: Callable[[Request, int, str], Response],
    ) -> None:
        self._app, self._token, self._refuse = app, token, refuse
        self._allowed = set(allowed_hosts)
        self._own_names = {"localhost", socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = scope["type"] != "http"

        async def send_with_headers(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                message["headers"] = [*message.get("headers", ()), *_ON_EVERY_REPLY]
            await send(message)

        answer = None
        if scope["type"] == "http":
            answer = self._refusal(Request(scope)) or _after_login(Request(scope))
        try:
            await (answer or self._app)(scope, receive, send_with_headers)
        except asyncio.CancelledError:  # uvicorn would answer 500, which exporters do not retry
            if not has_begun:
                stopping = self._refuse(Request(scope), 503, "the server is stopping.")
                await stopping(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._is_our_host(_hostname_of(f"//{host}")):
            why = f"the host {host[:100]!r} is not this server's. Add its name to --allowed-hosts."
            return self._refuse(request, 403, why)
        same_origin = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
        if not same_origin and _hostname_of(origin or "") not in self._allowed:
            why = "a page of another site may not call this server. See --allowed-hosts."
            return self._refuse(request, 403, why)
        if request.scope["path"] in _OPEN_PATHS or self._comes_straight_from_owner(request):
            return None
        if hmac.compare_digest(_token_in(request.headers), self._token.secret.encode()):
            return None
        why = "send the server's token as `Authorization: Bearer TOKEN`, or as a password."
        refusal = self._refuse(request, 401, why)
        refusal.headers["WWW-Authenticate"] = 'Basic realm="gputrail: the password is the token"'
        return refusal

    def _comes_straight_from_owner(self, request: Request) -> bool:
        """A proxy that runs as the owner passes on other people's requests."""
        is_proxied = any(name in request.headers for name in _ADDED_BY_PROXIES)
        return self._token.is_generated and is_from_owner(request.scope) and not is_proxied

    def _is_our_host(self, name: str) -> bool:
        """Another site can point a name of its own at us. It cannot do that with an address."""
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return True
        return name in self._own_names or name in self._allowed


def _after_login(request: Request) -> Response | None:
    """Takes the token out of the printed link's URL, as a page with a login there cannot fetch.

    The browser keeps the login for this port. A cookie would go to other users' ports too.
    """
    if request.scope["path"] != LOGIN_PATH:
        return None
    return RedirectResponse(f"http://{request.headers['host']}/", 303)


def _hostname_of(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


def _token_in(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
