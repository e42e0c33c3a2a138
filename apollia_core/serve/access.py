"""Who may ask.

Any web page can make a browser send requests to loopback. Those carry the page's `Origin` or, after DNS
rebinding, its name as `Host`. Rebinding needs a name, so an address is never a foreign host.
"""

from __future__ import annotations

import hashlib
import hmac
import re
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.requests import HTTPConnection

from apollia_core.serve.parts import ApiError
from apollia_core.serve.settings import Settings

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key = _digest(settings.api_key) if settings.api_key else None
        self._hosts = {"localhost", *(host.lower() for host in settings.allowed_hosts)}
        self._origins = set(settings.allowed_origins)

    def check(self, request: HTTPConnection, *, needs_key: bool) -> None:
        host = request.headers.get("host", "").lower()
        if not self._is_ours(host):
            message = f"the host {host!r} is not this server's: allow its name with --allow-host"
            raise ApiError(403, message, code="host_not_allowed")
        origin = request.headers.get("origin")
        if origin not in (None, f"http://{host}", f"https://{host}") and origin not in self._origins:
            message = f"pages from {origin!r} may not call this server: allow them with --allow-origin"
            raise ApiError(403, message, code="origin_not_allowed")
        if self._key is None:
            # Ray, or a user's own ASGI server, may have been told to listen on any address.
            if request.client and (peer := _address(request.client.host)) and not peer.is_loopback:
                raise ApiError(403, "a server with no API key answers only its own machine")
        elif needs_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            offered = (key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(_digest(each.strip()), self._key) for each in offered):
                message = (
                    "the API key is missing or wrong: send it as 'Authorization: Bearer KEY' or x-api-key"
                )
                raise ApiError(401, message, code="invalid_api_key")

    def _is_ours(self, host: str) -> bool:
        if not (parts := _HOST.fullmatch(host)):
            return False
        name = parts[1] or parts[2]
        if name in self._hosts:
            return True
        address = _address(name)
        return address is not None and (address.is_loopback or self._key is not None)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()
