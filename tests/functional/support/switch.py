"""Open vSwitch on a host, with its userspace datapath."""

import json
import os
import subprocess

import fixtures

from lab.waiting import wait_for


class Switch(fixtures.Fixture):
    """Points the host's agent at it, too."""

    def __init__(self, host, **options):
        self.host, self._options = host, options
        self.directory = host.cloud.directory / f"{host.name}-ovs"
        self.connection = f"unix:{self.directory}/db.sock"

    def _start(self, *command):
        environment = os.environ | dict.fromkeys(("OVS_RUNDIR", "OVS_LOGDIR"), str(self.directory))
        process = self.host.call(subprocess.Popen, [*command, "-vconsole:off"], env=environment)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def _setUp(self):
        self.directory.mkdir()
        database = self.directory / "conf.db"
        self.host.run("ovsdb-tool", "create", database, "/usr/share/openvswitch/vswitch.ovsschema")
        managers = "--remote=db:Open_vSwitch,Open_vSwitch,manager_options"
        self.database = self._start("ovsdb-server", database, f"--remote=p{self.connection}", managers)
        wait_for((self.directory / "db.sock").exists, "OVSDB", 60)
        self.vsctl("--no-wait init -- set Open_vSwitch . other_config:n-revalidator-threads=1")
        self.start_daemon()
        self.vsctl("add-br br-int -- set Bridge br-int datapath_type=netdev")
        self.host.configure(
            {
                "DEFAULT": {"interface_driver": "openvswitch", **self._options},
                "OVS": {"ovsdb_connection": self.connection, "datapath_type": "netdev", "ovsdb_timeout": 60},
            }
        )
        self.addCleanup(self.host.configure, {"DEFAULT": {"interface_driver": "linuxbridge"}})

    def start_daemon(self):
        self.daemon = self._start("ovs-vswitchd", self.connection)

    def vsctl(self, arguments):
        return self.host.run(
            "ovs-vsctl", f"--db={self.connection}", "--retry", "--timeout=60", *arguments.split()
        )

    def rows(self, table, *columns):
        """By name, without the bridge's own."""
        listing = json.loads(self.vsctl(f"--format=json --columns=name,{','.join(columns)} list {table}"))
        plain = [
            [dict(c[1]) if isinstance(c, list) and c[0] == "map" else c for c in row]
            for row in listing["data"]
        ]
        return {name: tuple(cells) for name, *cells in plain if name != "br-int"}
