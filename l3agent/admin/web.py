"""/metrics, /live and /ready over HTTP."""

import contextlib
import http.server
import socket
import threading
from collections.abc import Callable, Mapping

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


class WebServer:
    def __init__(self, address: str, port: int, pages: Mapping[str, Page]) -> None:
        self._handler = type("Handler", (_PageHandler,), {"pages": pages})
        self._listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind((address, port))
            self._listener.listen(64)
        except OSError as error:
            self._listener.close()
            raise ConfigError(
                f"[l3agent] metrics_port: cannot listen on {address} port {port} ({error.strerror})"
            ) from None

    def accept(self) -> None:
        threading.Thread(
            target=self._serve, args=self._listener.accept(), name="Serving", daemon=True
        ).start()

    def _serve(self, connection: socket.socket, peer: object) -> None:
        with connection, contextlib.suppress(OSError):
            self._handler(connection, peer, None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
