"""A `socketserver` server on a thread of its own."""

import contextlib
import socket
import socketserver

from l3agent.threads import WatchedThreads

# It need not poll: `close` wakes it.
_POLL_SECONDS = 3600


class ServerThread(socketserver.ThreadingMixIn, socketserver.TCPServer):
    daemon_threads, request_queue_size = True, 64
    _serving = False

    def start(self, threads: WatchedThreads, name: str) -> None:
        self._serving = True
        threads.start(name, lambda: self.serve_forever(_POLL_SECONDS))

    def handle_error(self, request: object, client_address: object) -> None:
        """Handlers answer for their own errors. What is left is a client that went away."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if self._serving:
            self.shutdown()
        self.server_close()
