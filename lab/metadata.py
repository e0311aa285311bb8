"""A stand-in for the metadata agent, and a guest's request to it."""

import json
import socket
import socketserver
import threading
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from typing import Self

from lab import probes
from lab.hosts import Host
from lab.namespaces import Netns

_HEADERS = ("X-Forwarded-For", "X-Neutron-Router-ID", "X-Neutron-Network-ID")


class _Echo(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = json.dumps({name: self.headers.get_all(name) for name in _HEADERS if name in self.headers})
        # A proxy on a dual-stack socket writes IPv4 addresses this way, and the metadata agent accepts it.
        body = body.replace('"::ffff:', '"')
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


class Backend:
    """Listens on a host's metadata socket, and answers with the headers that identify the guest."""

    def __init__(self, host: Host) -> None:
        path = host.path("/var/lib/neutron/metadata_proxy")
        path.unlink(missing_ok=True)
        self._server = socketserver.ThreadingUnixStreamServer(str(path), _Echo)
        path.chmod(0o666)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()


def request(
    guest: Netns, address: str, headers: Mapping[str, str] | None = None, timeout: float = 3
) -> object:
    """What the backend saw, or else a text that says what went wrong."""
    connection = HTTPConnection(address, 80)
    with guest.socket(probes.family(address), socket.SOCK_STREAM) as connection.sock:
        try:
            connection.sock.settimeout(timeout)
            connection.sock.connect((address, 80))
            connection.request("GET", "/", headers=headers or {})
            with connection.getresponse() as reply:
                return json.load(reply) if reply.status == 200 else f"status {reply.status}"
        except (OSError, HTTPException) as error:
            return repr(error)
