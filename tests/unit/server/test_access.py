"""Requests that a proxy forwarded."""

import pytest
from fastapi import HTTPException, Request

from kindof.server.access import AccessPolicy

TOKEN = "0123456789abcdef"


def make_request(header_name, http_version):
    headers = {"host": "127.0.0.1:8000", "authorization": f"Bearer {TOKEN}", header_name: "value"}
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "GET", "path": "/model"}
    return Request(scope | {"http_version": http_version, "headers": raw_headers})


@pytest.mark.parametrize(
    ("header_name", "http_version"),
    [
        ("forwarded", "1.1"),
        ("x-forwarded-for", "1.1"),
        ("x-forwarded-host", "1.1"),
        ("x-real-ip", "1.1"),
        ("cf-connecting-ip", "1.1"),
        ("via", "1.1"),
        ("accept", "1.0"),
    ],
)
def test_forwarded_request_requires_a_token(header_name, http_version):
    request = make_request(header_name, http_version)
    AccessPolicy(token=TOKEN).check_request(request)
    with pytest.raises(HTTPException, match=r"403.*KINDOF_TOKEN"):
        AccessPolicy().check_request(request)


def test_direct_request_requires_no_token():
    AccessPolicy().check_request(make_request("accept", "1.1"))
