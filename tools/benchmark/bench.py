"""What all scenarios share: the broker, the world outside, the sizes and the results."""

import dataclasses
import itertools
from pathlib import Path

from lab import config, fabric
from lab.cloud import Lab
from lab.config import Config
from lab.hosts import Agent
from tools.benchmark.machine import BenchHost
from tools.benchmark.replay import Replay, Script
from tools.benchmark.results import Results


@dataclasses.dataclass(frozen=True)
class Sizes:
    rounds: int
    # New routers in each round of a cold build, by agent.
    routers: dict[Agent, int]
    restarts: dict[Agent, int]
    # Of what takes little time, such as a new floating IP.
    samples: int
    # The larger of two sizes. The smaller is a tenth.
    host_routers: int
    floating_ips: int
    subnet_ports: int
    real_routers: int
    rest_seconds: float
    packets: int
    greedy_routers: int = 10
    forwarded_ports: int = 8192
    # On each of two hosts. l3agent also runs five times as many.
    ha_routers: dict[Agent, int] = dataclasses.field(default_factory=lambda: {"l3agent": 50, "stock": 20})
    firewall_rules: int = 1000
    tunnel_pairs: int = 5
    # Of a single change, where a ratio of medians has a target.
    changes: int = 25
    announced_addresses: int = 2000
    # On the host that is lost, in a whole cloud.
    cloud_routers: int = 20
    # For how long traffic must flow after a host's loss or return, before that counts as over.
    steady_seconds: float = 8


SIZES = {
    "full": Sizes(
        5, {"l3agent": 30, "stock": 3}, {"l3agent": 5, "stock": 3}, 7, 1000, 1000, 5000, 50, 20, 20_000
    ),
    "small": Sizes(
        2,
        {"l3agent": 20, "stock": 2},
        {"l3agent": 2, "stock": 1},
        3,
        100,
        100,
        500,
        5,
        10,
        5000,
        changes=9,
        cloud_routers=10,
    ),
    "tiny": Sizes(
        1,
        {"l3agent": 2, "stock": 1},
        {"l3agent": 1, "stock": 1},
        1,
        10,
        20,
        20,
        2,
        0.5,
        200,
        1,
        100,
        {"l3agent": 2, "stock": 1},
        20,
        1,
        1,
        20,
        cloud_routers=2,
        steady_seconds=3,
    ),
}


class Bench:
    def __init__(self, directory: Path, sizes: Sizes, results: Results) -> None:
        self.sizes, self.record = sizes, results.record
        self.lab = Lab(directory)
        self._replay: Replay | None = None
        self._numbers = itertools.count(1)
        for part in ("etc", "log", "run"):
            (directory / part).mkdir(parents=True)
        self.lab.control.boot(own_network=False)
        self.lab.broker.start(wait=False)
        fabric.build()
        fabric.wire("control", self.lab.control.netns, "mgmt")
        self.lab.control.netns.ip(f"address add {config.CONTROL_ADDRESS}/24 dev mgmt")
        self.lab.broker.wait()

    def host(self, name: str, agent: Agent, extra: Config | None = None, mode: str = "") -> BenchHost:
        return BenchHost(self.lab.directory / f"{next(self._numbers)}-{agent}", name, agent, extra, mode)

    def serve(self, script: Script) -> Replay:
        if self.lab.server.running:
            self.lab.server.stop()
        self._replay = self._replay or Replay()
        self._replay.serve(script)
        return self._replay

    def start_server(self, plugin: str, extra: Config) -> None:
        """A real one, on an empty database."""
        lab = self.lab
        self.stop_replay()
        if not lab.database.service.running:
            lab.database.start()
        if lab.server.running:
            lab.server.stop()
        lab.database.sql("drop database neutron; create database neutron", "mysql")
        lab.server.configure(plugin, extra)
        if not lab.database.sql("show tables"):
            lab.database.migrate(lab.server.venv, lab.server.config_file)
        lab.server.start()

    def stop_replay(self) -> None:
        if self._replay:
            self._replay.close()
        self._replay = None
