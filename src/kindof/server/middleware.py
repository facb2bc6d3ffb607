"""ASGI middleware that authorizes requests, limits their size and adds security headers to responses."""

from dataclasses import dataclass

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kindof.server.access import AccessPolicy

_RESPONSE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none';"
    " form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class SecurityMiddleware:
    """Rejects an unauthorized request before reading its body, and a body once it exceeds `max_megabytes`."""

    app: ASGIApp
    access_policy: AccessPolicy
    max_megabytes: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope)
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            self._check_body_size(received_bytes)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _RESPONSE_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        handler = self.app
        try:
            self.access_policy.check_request(request)
            self._check_body_size(int(request.headers.get("content-length", 0)))
        except HTTPException as error:
            handler = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        return await handler(scope, receive_with_limit, send_with_headers)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self.max_megabytes * 1e6:
            raise HTTPException(413, f"the upload exceeds the limit of {self.max_megabytes:g} MB")
