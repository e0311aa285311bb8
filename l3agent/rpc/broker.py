"""The transport over oslo.messaging."""

import logging
from collections.abc import Callable
from typing import Any

import oslo_messaging
from oslo_context import context

from l3agent.errors import ConfigError, ServerError, ServerTimeout, ServerUnreachable, one_line
from l3agent.rpc.transport import Method, Unsupported

_NOT_THERE = ("UnsupportedVersion", "NoSuchMethod")


class ContextSerializer(oslo_messaging.NoOpSerializer):
    def serialize_context(self, ctxt: Any) -> Any:
        return ctxt.to_dict()


class _DriverLog(logging.Handler):
    def __init__(self, on_trouble: Callable[[], None]) -> None:
        super().__init__()
        self._on_trouble = on_trouble

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or "Reconnected" in str(record.msg):
            self._on_trouble()


class Broker:
    def __init__(self, conf: Any) -> None:
        oslo_messaging.set_transport_defaults(control_exchange="neutron")
        try:
            self.transport = oslo_messaging.get_rpc_transport(conf)
        except Exception as error:
            # The error's text may repeat the URL, password included.
            raise ConfigError(
                f"[DEFAULT] transport_url cannot be used ({type(error).__name__}): "
                "write it as rabbit://USER:PASSWORD@HOST:PORT/"
            ) from None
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
        """Notifications are lost while our queues are gone, and only the driver's log tells of that."""
        logging.getLogger("oslo.messaging._drivers.impl_rabbit").addHandler(_DriverLog(callback))

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        timeout = min(timeout or self.timeout, self.max_timeout)
        current = context.get_current()
        caller = context.RequestContext(
            is_admin=True, overwrite=False, request_id=current.request_id if current else None
        )
        prepared = self._client.prepare(
            topic=method.topic, namespace=method.namespace, version=method.version, timeout=timeout
        )
        try:
            return prepared.call(caller, method.name, **arguments)
        except oslo_messaging.RemoteError as error:
            kind = Unsupported if error.exc_type in _NOT_THERE else ServerError
            cause = str(error.value).strip().partition("\n")[0][:300]
            raise kind(f"{method.name}: the server raised {error.exc_type}: {cause}") from None
        except Exception as error:
            if type(error).__name__.endswith("_Remote") or type(error).__module__ == "builtins":
                raise ServerError(f"{method.name}: the server raised {one_line(error)[:300]}") from None
            if isinstance(error, oslo_messaging.MessagingTimeout):
                raise ServerTimeout(f"{method.name}: no answer within {timeout:g} s") from None
            raise ServerUnreachable(
                f"{method.name}: the broker or the server is away ({type(error).__name__})"
            ) from None
