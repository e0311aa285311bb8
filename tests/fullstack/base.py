"""The one lab that all full-stack tests share."""

import functools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import testtools
from testtools import content

from lab.cloud import DIRECTORY_VARIABLE, Lab
from lab.hosts import Agent, Host

DIRECTORY = Path(__file__).resolve().parents[2] / ".lab-tests"

GATEWAY_PORT_GRACE = 15


@functools.cache
def shared_lab():
    """The standing lab when run through `tools/lab run`; otherwise a new one, without hosts."""
    if standing := os.environ.get(DIRECTORY_VARIABLE):
        return Lab(Path(standing))
    lab = Lab(DIRECTORY)
    if not lab.outside.path.exists():
        shutil.rmtree(DIRECTORY, ignore_errors=True)
        lab.start()
    return lab


def agent_config(name):
    return {
        "DEFAULT": {"ha_conntrackd_enabled": True},
        "l3agent": {
            "backend": "eventlet" if name in ("net2", "cmp2") else "threading",
            "agent_gateway_port_grace": GATEWAY_PORT_GRACE,
        },
    }


def use_hosts(*names: str, agent: Agent = "l3agent") -> list[Host]:
    """Have these hosts up with the tests' configuration. Others that are up stay up."""
    lab = shared_lab()
    return together(*(functools.partial(lab.use_host, name, agent, agent_config(name)) for name in names))


def together(*calls):
    """Make the calls at the same time, and return their results."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


class LabTestCase(testtools.TestCase):
    """Adds the end of what each L3 agent and the server logged to the report of a failure."""

    def setUp(self):
        super().setUp()
        self.lab = shared_lab()
        self.api = self.lab.api
        self._log_sizes = {log: log.stat().st_size for log in self._logs()}
        self.addOnException(self._attach_logs)

    def _logs(self):
        names = ("l3agent", "stock", "handback", "api", "rpc")
        return [log for name in names for log in (self.lab.directory / "log").glob(f"*-{name}.log")]

    def _attach_logs(self, exc_info):
        for log in self._logs():
            lines = log.read_bytes()[self._log_sizes.get(log, 0) :].decode(errors="replace").splitlines()
            if log.name.startswith("control"):
                lines = [line for line in lines if " ERROR " in line]
            if lines:
                self.addDetail(log.name, content.text_content("\n".join(line[:300] for line in lines[-40:])))
