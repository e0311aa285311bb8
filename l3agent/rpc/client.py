"""The broker, through oslo.messaging: calls by the agent and by commands, and the agent's queues."""

import logging
import queue
import re
import socket
import threading
from collections.abc import Callable
from typing import Any

import oslo_messaging
from oslo_config import cfg
from oslo_config.cfg import ConfigOpts
from oslo_context import context
from stevedore.exception import NoMatches

from l3agent.errors import ConfigError, NoListener, ServerError, ServerTimeout, ServerUnreachable, one_line
from l3agent.rpc.transport import Endpoint, Method, UnknownHost, Unsupported

_ERRORS = {
    "UnsupportedVersion": Unsupported,
    "NoSuchMethod": Unsupported,
    "AgentNotFoundByTypeHost": UnknownHost,
}
_URL_FORM = "write it as rabbit://USER:PASSWORD@HOST:PORT/"
_CONNECT_SECONDS = 5


class ContextSerializer(oslo_messaging.NoOpSerializer):
    def serialize_context(self, ctxt: Any) -> Any:
        return ctxt.to_dict()


class _DriverLog(logging.Handler):
    """Takes any line of the rabbit driver, above debug, for trouble: it has none while all is well."""

    def __init__(self, on_trouble: Callable[[], None]) -> None:
        super().__init__(logging.INFO)
        self._on_trouble = on_trouble

    def emit(self, record: logging.LogRecord) -> None:
        self._on_trouble()


def _parse_url(conf: ConfigOpts) -> Any:
    try:
        return oslo_messaging.TransportURL.parse(conf)
    except Exception:
        # The error's text may repeat a piece of the password.
        raise ConfigError(
            f"[DEFAULT] transport_url cannot be read: {_URL_FORM}, with any / , or $ of the password as %XX"
        ) from None


def _cause(error: BaseException, url: Any) -> str:
    """One line, without the broker's passwords."""
    text = str(error).partition("\n")[0] if isinstance(error, cfg.Error) else one_line(error)
    text = re.sub(r" from LocationInfo\(.*?\)(?= is not valid)", "", text)
    text = re.sub(r"://\S*@", "://***@", text)
    for password in filter(None, (host.password for host in url.hosts)):
        text = text.replace(password, "***")
    return text[:300]


def _is_remote(error: Exception) -> bool:
    """A built-in exception of the server's keeps its class, and gets the traceback in its message."""
    return type(error).__name__.endswith("_Remote") or "\nTraceback (" in "".join(map(str, error.args[:1]))


class RpcClient:
    """The transport over oslo.messaging."""

    def __init__(self, conf: ConfigOpts) -> None:
        oslo_messaging.set_transport_defaults(control_exchange="neutron")
        self._url = _parse_url(conf)
        try:
            self._set_up(conf)
        except Exception as error:
            cause = error.ex if isinstance(error, oslo_messaging.DriverLoadFailure) else error
            if isinstance(cause, NoMatches):
                raise ConfigError(f"[DEFAULT] transport_url has an unknown scheme: {_URL_FORM}") from None
            raise ConfigError(f"oslo.messaging cannot be set up: {_cause(cause, self._url)}") from None

    def _set_up(self, conf: ConfigOpts) -> None:
        self.transport = oslo_messaging.get_rpc_transport(conf, self._url)
        # The driver would meet a bad value only when it connects.
        dict(getattr(conf, "oslo_messaging_rabbit", {}))
        self._client = oslo_messaging.get_rpc_client(
            self.transport,
            oslo_messaging.Target(),
            serializer=ContextSerializer(),
            retry=1,
            # A call that no queue takes fails at once, instead of waiting out its timeout.
            transport_options=oslo_messaging.TransportOptions(at_least_once=True),
        )
        self.timeout = float(conf.rpc_response_timeout)
        self.max_timeout = max(self.timeout, conf.rpc_response_max_timeout)

    def on_trouble(self, callback: Callable[[], None]) -> None:
        """Call back on trouble with the broker. Only the driver's log tells that our queues are gone."""
        logging.getLogger("oslo.messaging._drivers.impl_rabbit").addHandler(_DriverLog(callback))

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        timeout = min(timeout or self.timeout, self.max_timeout)
        current = context.get_current()
        caller = context.RequestContext(
            is_admin=True, overwrite=False, request_id=current.request_id if current else None
        )
        prepared = self._client.prepare(
            topic=method.topic,
            server=method.server,
            namespace=method.namespace,
            version=method.version,
            timeout=timeout,
            fanout=method.fanout,
        )
        try:
            return (prepared.cast if method.fanout else prepared.call)(caller, method.name, **arguments)
        except oslo_messaging.RemoteError as error:
            kind = _ERRORS.get(error.exc_type, ServerError)
            cause = str(error.value).strip().partition("\n")[0][:300]
            raise kind(f"{method.name}: the server raised {error.exc_type}: {cause}") from None
        except Exception as error:
            if _is_remote(error):
                raise ServerError(f"{method.name}: the server raised {one_line(error)[:300]}") from None
            if isinstance(error, oslo_messaging.MessagingTimeout):
                raise ServerTimeout(f"{method.name}: no answer within {timeout:g} s") from None
            if isinstance(error, oslo_messaging.MessageUndeliverable):
                raise NoListener(f"{method.name}: no server listens on {method.topic}") from None
            cause = _cause(error, self._url)
            raise ServerUnreachable(f"{method.name}: cannot use the broker: {cause}") from None


class CommandRpcClient:
    """A `Transport` for a command: it works beside a running agent, and never waits for ever."""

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
        """Call on a thread, as the driver retries a refused login for ever."""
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
            raise ServerUnreachable(
                f"{method.name}: the broker did not take the call; is transport_url's login right?"
            ) from None
        if error:
            raise error
        return reply


class Listener:
    """The agent's queues on the broker."""

    def __init__(self, client: RpcClient, host: str) -> None:
        self._client, self._host = client, host
        self._servers: dict[str, Any] = {}

    def start(self, by_topic: dict[str, list[Endpoint]]) -> None:
        """Waits for the broker. If it fails, it can be called again."""
        for topic, endpoints in by_topic.items():
            if topic in self._servers:
                continue
            for endpoint in endpoints:
                target = oslo_messaging.Target(namespace=endpoint.namespace, version=endpoint.version)
                setattr(endpoint, "target", target)  # noqa: B010 (oslo.messaging looks for it)
            server = oslo_messaging.get_rpc_server(
                self._client.transport, oslo_messaging.Target(topic=topic, server=self._host), endpoints
            )
            server.start(override_pool_size=min(endpoint.threads for endpoint in endpoints))
            self._servers[topic] = server
