"""Neutron's API, ML2 and the plugin in this process, on the lab's MariaDB and an in-memory message bus."""

import contextlib
import functools
import json
import socket
import tempfile
import threading
import warnings
from pathlib import Path

import oslo_messaging
import sqlalchemy as sa
import waitress
import webob
from neutron.common import config as neutron_config
from neutron.db.migration.models import head
from neutron.plugins.ml2 import rpc as ml2_rpc
from neutron_lib import context, rpc
from neutron_lib.db import api as db_api
from neutron_lib.plugins import directory
from oslo_config import cfg

from lab import config
from lab.api import Api, ApiError
from lab.control import VENV
from tests.fullstack.base import together
from tests.fullstack.plugin_support.rows import Rows

_KEPT_TABLES = (
    "standardattributes",
    "network_segment_ranges",
    "ml2_vxlan_allocations",
    "ml2_vlan_allocations",
)


def configure_neutron(directory_path, database, plugin="l3agent-router", **options):
    """As in the lab."""
    warnings.simplefilter("ignore")
    overrides = {
        "DEFAULT": {
            "transport_url": "fake://",
            "state_path": directory_path,
            "log_file": f"{directory_path}/server.log",
            "executor_thread_pool_size": 1,
            "agent_down_time": 86400,
            **options,
        },
        "database": {"connection": f"{config.DATABASE_URL.rpartition('/')[0]}/{database}"},
        "oslo_concurrency": {"lock_path": directory_path},
        "ml2_type_vxlan": {"vni_ranges": "1:500"},
        "ml2_type_vlan": {"network_vlan_ranges": "public:1:10"},
    }
    path = config.write(Path(directory_path, "server.conf"), config.server(VENV, plugin), overrides)
    neutron_config.register_common_config_options()
    neutron_config.init(["--config-file", str(path)], default_config_files=[])
    neutron_config.setup_logging()


class InProcessApi(Api):
    def __init__(self, application):
        self._application = application

    def application(self, environ, start_response):
        environ.setdefault("HTTP_X_ROLES", "admin,service,member,reader")
        return self._application(environ, start_response)

    def request(self, method, path, body=None, **query):
        request = webob.Request.blank(f"/v2.0/{path}", method=method, content_type="application/json")
        request.GET.update(query)
        if body is not None:
            request.json = body
        reply = request.get_response(self.application)
        if reply.status_code >= 400:
            raise ApiError(reply.status_code, f"{method} {path}: {reply.status_code} {reply.text[:500]}")
        return reply.json if reply.body else None


def _as_sent(value):
    return json.loads(json.dumps(value, default=list))


class _Inbox:
    """An RPC endpoint that keeps what it is sent."""

    def __init__(self, host, messages, **target):
        self.target = oslo_messaging.Target(**target)
        self._host = host
        self._messages = messages

    def __getattr__(self, method):
        if not method.endswith(("_updated", "_removed", "_agent", "_fdb_entries", "flush")):
            raise AttributeError(method)
        return lambda context, **arguments: self._messages.append((self._host, method, _as_sent(arguments)))

    def add_arp_entry(self, context, payload):
        """Every agent is sent these, whatever it speaks."""

    del_arp_entry = add_arp_entry


class Server:
    def __init__(self, database, plugin="l3agent-router"):
        self._directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._directory.name)
        configure_neutron(self._directory.name, database, plugin)
        self.engine = db_api.CONTEXT_WRITER.get_engine()
        head.get_metadata().create_all(self.engine)
        self.api = InProcessApi(neutron_config.load_paste_app("neutron"))
        self.core = directory.get_plugin()
        self.plugin = directory.get_plugin("L3_ROUTER_NAT")
        # The directory hands out proxies; a bound method leads to the plugin itself.
        self.stock = super(self.plugin.__class__, self.plugin.get_router.__self__)
        self._listeners = self.plugin.start_rpc_listeners()
        self.ml2_rpc = ml2_rpc.RpcCallbacks(self.core.notifier, self.core.type_manager)
        self._statements = 0
        sa.event.listen(sa.engine.Engine, "before_cursor_execute", self._count)

    def _count(self, connection, cursor, statement, *rest):
        # oslo.db sends "SELECT 1" to test a connection.
        self._statements += statement != "SELECT 1"

    def reset(self):
        with self.engine.begin() as connection:
            connection.execute(sa.text("set foreign_key_checks = 0"))
            for name, table in head.get_metadata().tables.items():
                if name not in _KEPT_TABLES:
                    connection.execute(table.delete())
            connection.execute(sa.text("set foreign_key_checks = 1"))
        (self.directory / "server.log").write_text("")

    @property
    def admin(self):
        return context.get_admin_context()

    def rows(self, seed=0):
        return Rows(self.engine, head.get_metadata().tables, seed)

    def sql(self, statement, **parameters):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return [tuple(row) for row in result] if result.returns_rows else None

    def errors(self):
        lines = (self.directory / "server.log").read_text().splitlines()
        # stevedore complains of optional cache back ends.
        return [line for line in lines if " ERROR " in line and "stevedore" not in line]

    def call(self, method, **arguments):
        """Run an RPC method of either namespace directly, and return its reply as it would travel."""
        endpoint = next(each for each in self.plugin.endpoints if hasattr(each, method))
        return _as_sent(getattr(endpoint, method)(self.admin, **arguments))

    def client(self, **target):
        return rpc.get_client(oslo_messaging.Target(topic="q-l3-plugin", **target))

    def statements(self, method, **arguments):
        before = self._statements
        self.call(method, **arguments)
        return self._statements - before

    @contextlib.contextmanager
    def option(self, name, value):
        cfg.CONF.set_override(name, value)
        try:
            yield
        finally:
            cfg.CONF.clear_override(name)

    @contextlib.contextmanager
    def listening(self, hosts, topic="l3_agent"):
        """Stand in for these hosts' agents. Yields a function that takes the messages received so far."""
        messages = []
        servers = [
            rpc.get_server(
                oslo_messaging.Target(topic=topic, server=host),
                [
                    _Inbox(host, messages, version="1.4"),
                    _Inbox(host, messages, version="1.0", namespace="l3_components"),
                ],
            )
            for host in hosts
        ]
        client = rpc.get_client(oslo_messaging.Target(topic=topic))

        def take():
            # A server has one thread, so its answer proves that it has handled all that came before.
            together(*(functools.partial(client.prepare(server=h).call, self.admin, "flush") for h in hosts))
            taken = [message for message in messages if message[1] != "flush"]
            messages.clear()
            return taken

        for server in servers:
            server.start()
        try:
            take()
            yield take
        finally:
            together(*(server.stop for server in servers))

    @contextlib.contextmanager
    def serving(self):
        """Serve the API on loopback. Yields the path of a clouds.yaml with the cloud `checks`."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = waitress.create_server(self.api.application, sockets=[listener], threads=1)
            threading.Thread(target=server.run, daemon=True).start()
            cloud = {"auth_type": "none", "auth": {"endpoint": f"http://127.0.0.1:{server.effective_port}"}}
            path = self.directory / "clouds.yaml"
            path.write_text(json.dumps({"clouds": {"checks": cloud}}))
            try:
                yield path
            finally:
                # A loop that is awake may close the trigger before it is pulled.
                with contextlib.suppress(OSError):
                    server.trigger.pull_trigger(server.close)
