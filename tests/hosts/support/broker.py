"""One RabbitMQ for each test worker. It starts when it is first needed, and ends with the worker."""

import atexit
import functools
import itertools
import shutil
import tempfile
import threading
from pathlib import Path

from lab.config import CONTROL_ADDRESS
from lab.control import Broker
from lab.namespaces import Machine, run
from tests.functional.support.neutron import Neutron
from tests.hosts.support.server import ScriptedServer

ADDRESS = CONTROL_ADDRESS
_hosts = itertools.count(10)


@functools.cache
def _machine():
    directory = Path(tempfile.mkdtemp(prefix="l3agent-broker-"))
    atexit.register(shutil.rmtree, directory)
    for name in ("log", "run"):
        (directory / name).mkdir()
    run("ip", "link", "add", "control", "up", "type", "bridge")
    run("ip", "address", "add", f"{ADDRESS}/16", "dev", "control")
    machine = Machine(directory, "control")
    machine.boot(own_network=False)
    Broker(machine).start()
    return machine


def connect(netns):
    """Give a network namespace a cable to the broker, named `control`."""
    _machine()
    number = next(_hosts)
    peer = ["peer", "name", "control", "netns", netns.path]
    run("ip", "link", "add", f"host{number}", "up", "master", "control", "type", "veth", *peer)
    address = f"{ADDRESS.rsplit('.', 2)[0]}.{number // 256}.{number % 256}"
    netns.ip("link set control up", f"address add {address}/16 dev control")


@functools.cache
def server(**rabbit):
    """Queues of different kinds cannot share a name, so each set of options has a virtual host of its own."""
    machine, virtual_host = _machine(), "-".join(rabbit)
    if virtual_host:
        control = [
            "env",
            "HOME=/var/lib/rabbitmq",
            "/usr/lib/rabbitmq/bin/rabbitmqctl",
            "-n",
            "rabbit@localhost",
        ]
        machine.run(*control, "add_vhost", virtual_host)
        machine.run(*control, "set_permissions", "-p", virtual_host, "guest", ".*", ".*", ".*")
    served = ScriptedServer(Neutron(), f"rabbit://guest:guest@{ADDRESS}:5672/{virtual_host}", **rabbit)
    # Before `atexit`, the interpreter waits for the server's threads.
    threading.Thread(target=lambda: (threading.main_thread().join(), served.close())).start()
    return served
