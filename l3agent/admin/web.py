"""/metrics, /live and /ready over HTTP."""

import socket
import socketserver
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from l3agent.admin.server_thread import ServerThread
from l3agent.errors import ConfigError, L3AgentError

# A WSGI application.
Page = Callable[[Any, Any], Iterable[bytes]]
_UNAVAILABLE = "503 Service Unavailable"


def text_page(status: str, *lines: str) -> Page:
    def page(environ: Any, start_response: Any) -> list[bytes]:
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return ["".join(f"{line}\n" for line in lines).encode()]

    return page


def probe(read_reasons: Callable[[], list[str]]) -> Page:
    """A page that fails while there are reasons, and lists them."""
    return lambda *request: (
        text_page(_UNAVAILABLE, *reasons) if (reasons := read_reasons()) else text_page("200 OK", "ok")
    )(*request)


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, as probes would fill the log."""


class WebServer(ServerThread, WSGIServer):
    def __init__(self, address: str, port: int, pages: Mapping[str, Page]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._pages, self.application = pages, self._serve
        try:
            super().__init__((address, port), _Handler)
        except OSError as error:
            raise ConfigError(
                f"[l3agent] metrics_port: cannot listen on {address} port {port} ({error.strerror})"
            ) from None

    def server_bind(self) -> None:
        """Bind without looking the host's name up in the DNS, as the base class would."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def _serve(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        page = self._pages.get(environ["PATH_INFO"]) or text_page(
            "404 Not Found", f"try {', '.join(self._pages)}"
        )
        try:
            return page(environ, start_response)
        except L3AgentError as error:
            return text_page(_UNAVAILABLE, str(error))(environ, start_response)
