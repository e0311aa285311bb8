"""/metrics, /live and /ready over HTTP."""

import http.server
import socket
from collections.abc import Callable, Mapping

from l3agent.admin.server_thread import ServerThread
from l3agent.errors import ConfigError, L3AgentError

# Whether all is well, and the body.
Page = Callable[[], tuple[bool, bytes]]


class _PageHandler(http.server.BaseHTTPRequestHandler):
    timeout = 10
    pages: Mapping[str, Page]

    def do_GET(self) -> None:
        page = self.pages.get(self.path.partition("?")[0])
        try:
            good, body = page() if page else (False, f"try {', '.join(self.pages)}\n".encode())
        except L3AgentError as error:
            good, body = False, f"{error}\n".encode()
        self.send_response(200 if good else 503 if page else 404)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Probes would fill the log."""


class WebServer(ServerThread):
    allow_reuse_address = True

    def __init__(self, address: str, port: int, pages: Mapping[str, Page]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            super().__init__((address, port), type("Handler", (_PageHandler,), {"pages": pages}))
        except OSError as error:
            raise ConfigError(
                f"[l3agent] metrics_port: cannot listen on {address} port {port} ({error.strerror})"
            ) from None
