"""The transport over oslo.messaging."""

import logging
import re
from collections.abc import Callable
from typing import Any

import oslo_messaging
from oslo_config import cfg
from oslo_config.cfg import ConfigOpts
from oslo_context import context
from stevedore.exception import NoMatches

from l3agent.errors import ConfigError, ServerError, ServerTimeout, ServerUnreachable, one_line
from l3agent.rpc.transport import Method, Unsupported

_NOT_THERE = ("UnsupportedVersion", "NoSuchMethod")
_URL_FORM = "write it as rabbit://USER:PASSWORD@HOST:PORT/"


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
        """Notifications are lost while our queues are gone, and only the driver's log tells of that."""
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
            kind = Unsupported if error.exc_type in _NOT_THERE else ServerError
            cause = str(error.value).strip().partition("\n")[0][:300]
            raise kind(f"{method.name}: the server raised {error.exc_type}: {cause}") from None
        except Exception as error:
            if _is_remote(error):
                raise ServerError(f"{method.name}: the server raised {one_line(error)[:300]}") from None
            if isinstance(error, oslo_messaging.MessagingTimeout):
                raise ServerTimeout(f"{method.name}: no answer within {timeout:g} s") from None
            if isinstance(error, oslo_messaging.MessageUndeliverable):
                raise ServerUnreachable(f"{method.name}: no server listens on {method.topic}") from None
            cause = _cause(error, self._url)
            raise ServerUnreachable(f"{method.name}: cannot use the broker: {cause}") from None
