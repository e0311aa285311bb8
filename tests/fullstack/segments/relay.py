"""An HTTP relay on loopback that can fail on demand.

Importing Neutron binds `http.server` to eventlet's copy, whose handlers hang here. `from` gets the real one.
"""

import contextlib
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Relay:
    def __init__(self, target_port):
        self._fault = None
        # The path and the headers of each.
        self.requests = []
        relay = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                relay.requests.append((self.path, self.headers))
                path, status = relay._fault or ("", 0)
                if relay._fault and path in self.path:
                    if status:
                        self.send_error(status, explain="down for maintenance")
                    return
                with contextlib.closing(HTTPConnection("127.0.0.1", target_port)) as target:
                    target.request(self.command, self.path, body, dict(self.headers))
                    reply = target.getresponse()
                    self.send_response_only(reply.status)
                    for name, value in reply.getheaders():
                        if name.lower() not in ("transfer-encoding", "connection"):
                            self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(reply.read())

            do_GET = do_PUT = do_POST = do_DELETE = answer

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_port}"

    @contextlib.contextmanager
    def failing(self, path, status):
        """Answer requests whose path has `path` with `status`, or with None drop their connections."""
        self._fault = path, status
        try:
            yield
        finally:
            self._fault = None
