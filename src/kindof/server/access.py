"""Access control: the allowed `Host` headers, the same-origin check and the bearer token."""

import hmac
import re
import socket
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from kindof.errors import KindofError

MIN_TOKEN_LENGTH = 16
PUBLIC_PATHS = re.compile(r"/(|docs|health|openapi\.json|page/.*)")  # these return no user data
_PROXY_HEADERS = re.compile(r"via|.*forwarded.*|.*(real|client|connecting)-ip|x-original-.*|x-envoy-.*")


class AccessPolicy:
    """Authorizes requests. `token` is required with `allowed_hosts`, or if `host` is not loopback."""

    def __init__(self, host: str = "127.0.0.1", token: str | None = None, allowed_hosts: Iterable[str] = ()):
        self._token = token
        self._is_local = _is_loopback(host)
        self._allowed_hosts = {name.lower() for name in allowed_hosts}
        if token is None and (self._allowed_hosts or not self._is_local):
            raise KindofError(
                f"host '{next(iter(self._allowed_hosts), host)}' accepts remote clients and requires a token;"
                " set KINDOF_TOKEN to a secret, such as the output of `openssl rand -hex 16`"
            )
        if token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
            raise KindofError(f"--token must be {MIN_TOKEN_LENGTH} or more ASCII characters, with no spaces")
        if not self._is_local:
            self._allowed_hosts |= {host.lower(), socket.gethostname().lower()}

    @property
    def has_token(self) -> bool:
        return self._token is not None

    def check_request(self, request: Request) -> None:
        """Raise HTTPException 403 for the proxy, host or origin of `request`, or 401 for its token."""
        if not self._token and _is_forwarded(request):
            raise HTTPException(403, "a request from a proxy or in HTTP/1.0 needs a token; set KINDOF_TOKEN")
        host = request.headers.get("host", "")
        if not self._is_allowed_host(host):
            raise HTTPException(403, f"Host '{host}' is not allowed; add it with --allow-host")
        _check_origin(request)
        if self._token and not PUBLIC_PATHS.fullmatch(request.scope["path"]):
            self._check_token(request, self._token)

    def build_cookie(self, request: Request) -> tuple[str, str]:
        """Return the name and value of the cookie that authorizes a browser, whose <img> sends no header."""
        value = hmac.digest((self._token or "").encode(), b"cookie", "sha256").hex()
        return f"kindof-{request.url.port or 0}", value  # browsers share cookies between a host's ports

    def _is_allowed_host(self, header: str) -> bool:
        """Return whether the `Host` value `header` is allowed. This prevents DNS rebinding."""
        try:
            url = urlsplit(f"//{header}")
            _ = url.port  # raises unless the port is a number
        except ValueError:
            return False
        name = url.hostname or ""
        return _is_loopback(name) or name in self._allowed_hosts or (_is_ip(name) and not self._is_local)

    def _check_token(self, request: Request, expected: str) -> None:
        scheme, _, actual = request.headers.get("authorization", "").partition(" ")
        message = "the token is invalid"
        if scheme.lower() != "bearer":
            message = "a token is required; send the header 'Authorization: Bearer TOKEN'"
            cookie_name, expected = self.build_cookie(request)
            actual = request.cookies.get(cookie_name, "")
        if not hmac.compare_digest(actual.strip().encode(), expected.encode()):
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _check_origin(request: Request) -> None:
    """Raise HTTPException 403 if `request` is cross-origin, unless it is a navigation to the page."""
    headers = request.headers
    allowed_origins = (None, f"http://{headers['host']}", f"https://{headers['host']}")
    is_cross_origin = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_navigation = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
    if headers.get("origin") not in allowed_origins or (is_cross_origin and not is_navigation):
        raise HTTPException(403, "cross-origin requests are not allowed")


def _is_forwarded(request: Request) -> bool:
    """Return whether `request` came through a proxy, which may have rewritten `Host` to a loopback name."""
    is_http_1_0 = request.scope["http_version"] == "1.0"  # nginx's default, with which it adds no header
    return is_http_1_0 or any(map(_PROXY_HEADERS.fullmatch, request.headers))


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_ip(host) and ip_address(host).is_loopback)
