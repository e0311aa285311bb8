"""OVN's databases and ovn-northd, for a server with Neutron's ML2/OVN driver."""

from lab import config, debian13
from lab.namespaces import FAVOURED, Machine
from lab.waiting import wait_for

_PORTS = {"nb": config.OVN_NORTHBOUND_PORT, "sb": config.OVN_SOUTHBOUND_PORT}


class OvnCentral:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.northd = machine.service("northd")
        self._databases = {name: machine.service(f"ovn-{name}") for name in _PORTS}

    def start(self) -> None:
        """On empty databases."""
        self.machine.path("/run/ovn").mkdir(exist_ok=True)
        for name, service in self._databases.items():
            file, schema = f"/run/ovn/{name}.db", debian13.ROOT / f"usr/share/ovn/ovn-{name}.ovsschema"
            self.machine.path(file).unlink(missing_ok=True)
            self.machine.run(*debian13.program("ovsdb-tool"), "create", file, schema)
            remotes = [f"--remote=punix:/run/ovn/ovn{name}_db.sock", f"--remote=ptcp:{_PORTS[name]}"]
            service.start([*FAVOURED, *debian13.program("ovsdb-server"), file, *remotes])
        wait_for(
            lambda: all(db.check() and self.machine.listens(_PORTS[n]) for n, db in self._databases.items()),
            "OVN's databases",
        )
        self.northd.start([*FAVOURED, *debian13.program("ovn-northd")])
        # An ovn-controller that finds the southbound database empty makes no tunnels.
        self.nbctl("--wait=sb", "sync")

    def stop(self) -> None:
        for service in (self.northd, *self._databases.values()):
            service.kill()

    def nbctl(self, *arguments: str) -> str:
        return self.machine.run(*debian13.program("ovn-nbctl"), "--timeout=180", *arguments)
