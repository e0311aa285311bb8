"""The server, as a command calls it: beside a running agent, and without waiting for ever."""

import logging
import queue
import socket
import threading
from typing import Any

import oslo_messaging
from oslo_config.cfg import ConfigOpts

from l3agent.errors import ServerTimeout, ServerUnreachable
from l3agent.rpc.client import RpcClient
from l3agent.rpc.transport import Method

_CONNECT_SECONDS = 5


class CommandRpcClient:
    """Implements `Transport`."""

    def __init__(self, conf: ConfigOpts) -> None:
        # The libraries' notices are for the agent's log, and what goes wrong here is raised.
        logging.getLogger().handlers = [logging.NullHandler()]
        self._client = RpcClient(conf)
        rabbit = getattr(conf, "oslo_messaging_rabbit", None)
        self.agent_uses_queue_manager = bool(getattr(rabbit, "use_queue_manager", False))
        if self.agent_uses_queue_manager:
            # It would give us the agent's reply queue, and leave files that the agent's user cannot open.
            conf.set_override("use_queue_manager", False, "oslo_messaging_rabbit")
            self._client = RpcClient(conf)
        self.timeout, self.max_timeout = self._client.timeout, self._client.max_timeout
        hosts = oslo_messaging.TransportURL.parse(conf).hosts
        port = 5671 if getattr(rabbit, "ssl", False) else 5672
        self._addresses = [(host.hostname, host.port or port) for host in hosts] or [("localhost", port)]

    def reach_broker(self) -> str:
        """Returns the first of its addresses that takes a connection."""
        causes = []
        for host, port in self._addresses:
            try:
                socket.create_connection((host, port), _CONNECT_SECONDS).close()
            except OSError as error:
                causes.append(f"{host}:{port} ({error.strerror or error})")
            else:
                return f"{host}:{port}"
        raise ServerUnreachable(f"no broker answers at {', '.join(causes)}")

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        """The driver retries a refused login for ever, hence the thread."""
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcome.put((self._client.call(method, arguments, timeout), None))
            except Exception as error:
                outcome.put((None, error))

        threading.Thread(target=run, daemon=True).start()
        try:
            reply, error = outcome.get(timeout=(timeout or self.timeout) + _CONNECT_SECONDS)
        except queue.Empty:
            raise ServerTimeout(
                f"{method.name}: the broker did not take the call; is transport_url's login right?"
            ) from None
        if error:
            raise error
        return reply
