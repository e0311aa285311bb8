"""The control plane: MariaDB, RabbitMQ and the Neutron server."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from kombu.connection import Connection

from lab import config
from lab.config import Config
from lab.keystone import Keystone
from lab.namespaces import FAVOURED, Machine
from lab.ovn import OvnCentral
from lab.release import NEUTRON_VENV
from lab.release import VENV as VENV
from lab.waiting import wait_for

_SOCKET = "--socket=/run/mariadb.sock"


class Database:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.service = machine.service("database")

    def start(self) -> None:
        options = ["--no-defaults", "--user=root", "--datadir=/var/lib/mysql", "--innodb-log-file-size=16M"]
        self.machine.run("mariadb-install-db", *options, "--skip-test-db")
        options += [_SOCKET, "--bind-address=127.0.0.1", "--character-set-server=utf8mb3"]
        self.service.start([*FAVOURED, "mariadbd", *options, "--innodb-flush-log-at-trx-commit=0"])
        wait_for(lambda: self.service.check() and self.machine.listens(3306), "MariaDB")
        self.sql(
            "create database neutron; create user neutron@'127.0.0.1' identified by 'neutron';"
            "grant all on *.* to neutron@'127.0.0.1'",
            database="mysql",
        )

    def sql(self, statements: str, database: str = "neutron") -> list[list[str]]:
        """Run SQL as the database's root and return the rows."""
        output = self.machine.run("mariadb", "--no-defaults", _SOCKET, "-NB", database, stdin=statements)
        return [line.split("\t") for line in output.splitlines()]

    def migrate(self, venv: Path, config_file: Path) -> None:
        """Bring the schema up to this Neutron's. A new database is loaded from a cached dump."""
        # The other projects of the stadium have tables too.
        packages = sorted(path.stem for path in venv.glob("lib/*/site-packages/neutron*.dist-info"))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "l3agent-lab")
        dump = cache / f"schema-{'-'.join(packages)}.sql"
        empty = not self.sql("show tables")
        if empty and dump.exists():
            self.sql(dump.read_text())
            return
        self.machine.run(venv / "bin/neutron-db-manage", "--config-file", config_file, "upgrade", "heads")
        if empty:
            cache.mkdir(parents=True, exist_ok=True)
            # Another lab may be reading it.
            with tempfile.NamedTemporaryFile("w", dir=cache, delete=False) as draft:
                draft.write(self.machine.run("mariadb-dump", "--no-defaults", _SOCKET, "neutron"))
            os.replace(draft.name, dump)


class Broker:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.service = machine.service("broker")

    def start(self, wait: bool = True) -> None:
        self.machine.path("/var/lib/rabbitmq").mkdir(exist_ok=True)
        self.machine.path("/run/rabbitmq.conf").write_text(
            "loopback_users = none\ncollect_statistics_interval = 600000\nlog.console = true\n"
        )
        environment = {
            "HOME": "/var/lib/rabbitmq",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_CONFIG_FILE": "/run/rabbitmq.conf",
            "RABBITMQ_MNESIA_BASE": "/var/lib/rabbitmq/mnesia",
            "RABBITMQ_LOG_BASE": "/var/log",
            "RABBITMQ_ENABLED_PLUGINS_FILE": "/run/rabbitmq-plugins",
            # Erlang's schedulers otherwise spin while they wait.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self.service.start(["/usr/lib/rabbitmq/bin/rabbitmq-server"], environment)
        if wait:
            self.wait()

    def wait(self) -> None:
        wait_for(lambda: self.service.check() and self.machine.listens(5672), "RabbitMQ")

    def stop(self) -> None:
        self.service.stop()

    def consumed(self, *queues: str) -> bool:
        """Whether each of these queues exists and has a consumer."""
        with Connection(config.TRANSPORT_URL.replace("rabbit:", "amqp:")) as connection:
            try:
                channel = connection.channel()
                return all(channel.queue_declare(queue, passive=True).consumer_count for queue in queues)
            except connection.channel_errors + connection.connection_errors:
                return False


class Server:
    """Neutron's API and RPC processes. With ML2/OVN, its maintenance worker replaces the second."""

    def __init__(
        self,
        machine: Machine,
        database: Database,
        broker: Broker,
        keystone: Keystone,
        lull: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """During a `lull`, the server can end without harm to those who call it."""
        self._lull = lull
        self._keystone = keystone
        self.database = database
        self.broker = broker
        self.machine = machine
        self.api = machine.service("api")
        self.rpc = machine.service("rpc")
        self.maintenance = machine.service("maintenance")
        self.ovn = OvnCentral(machine)
        self.config_file = machine.directory / "etc" / "server.conf"
        self._settings_file = machine.directory / "run" / "server.json"

    def _setting(self, name: str) -> object:
        return json.loads(self._settings_file.read_text())[name] if self._settings_file.exists() else None

    @property
    def plugin(self) -> str:
        """The L3 service plugin: `router`, `l3agent-router` or `ovn-router`."""
        return str(self._setting("plugin"))

    @property
    def has_ovn(self) -> bool:
        return self.plugin == config.OVN_PLUGIN

    @property
    def venv(self) -> Path:
        return Path(str(self._setting("venv")))

    @property
    def running(self) -> bool:
        return self.api.running and (self.maintenance if self.has_ovn else self.rpc).running

    def configure(
        self, plugin: str = "router", extra: Config | None = None, venv: Path = NEUTRON_VENV
    ) -> bool:
        """Choose what the next start runs, and return whether that is a change."""
        before = self.config_file.read_text() if self.config_file.exists() else ""
        ovn = config.OVN_SERVER if plugin == config.OVN_PLUGIN else None
        config.write(self.config_file, config.server(venv, plugin), ovn, self._keystone.for_neutron(), extra)
        if self._setting("venv") != str(venv):
            self.database.migrate(venv, self.config_file)
        # Other threads read it whenever they ask for a host.
        draft = self._settings_file.with_suffix(".new")
        draft.write_text(json.dumps({"plugin": plugin, "venv": str(venv)}))
        draft.replace(self._settings_file)
        return self.config_file.read_text() != before

    def start(self, wait: bool = True) -> None:
        flags = ["--config-file", str(self.config_file)]
        if self.has_ovn and not self.ovn.northd.running:
            self.ovn.start()
        self.api.start(
            # Without -P, the lab's modules would shadow others of the same name.
            [*FAVOURED, self.venv / "bin/python", "-P", Path(__file__).with_name("serve_api.py"), *flags],
            {"API_PORT": str(config.API_PORT), "ASGI_WORKERS": "1"},
        )
        if self.has_ovn:
            self.maintenance.start([self.venv / "bin/neutron-ovn-maintenance-worker", *flags])
        else:
            self.rpc.start([*FAVOURED, self.venv / "bin/neutron-rpc-server", *flags])
        if wait:
            self.wait()

    def wait(self) -> None:
        self.broker.wait()
        wait_for(lambda: self.api.check() and self.machine.listens(config.API_PORT), "Neutron's API")
        if self.has_ovn:
            started = "Maintenance task thread has started"
            wait_for(
                lambda: self.maintenance.check() and started in self.maintenance.output(), "OVN's upkeep"
            )
            return
        # A call sent before the server has declared its queue is lost.
        queues = ("q-l3-plugin", "q-plugin", "q-reports-plugin")
        wait_for(lambda: self.rpc.check() and self.broker.consumed(*queues), "Neutron's RPC server")

    def stop(self) -> None:
        self.api.kill()
        self.maintenance.kill()
        if self.rpc.running:
            with self._lull():
                self.rpc.kill()

    def use(self, plugin: str = "router", extra: Config | None = None, venv: Path = NEUTRON_VENV) -> None:
        """Have the broker running, and the server with these settings. It restarts only if they are new."""
        if not self.broker.service.running:
            self.stop()
            self.broker.start(wait=False)
        if self.configure(plugin, extra, venv) or not self.running:
            self.stop()
            self.start()
