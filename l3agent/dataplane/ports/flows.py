"""Asks ovs-vswitchd what it would do with a frame, and reads the answer. No frame is sent or learnt from."""

import re
from typing import NamedTuple

from l3agent.dataplane.ports.queries import Channel

ICMP = "icmp,nw_ttl=64,icmp_type=8"
# The integration bridge's tables in which the L2 agent filters, as for security groups.
_FILTER_TABLES = range(64, 94)
_LINE = re.compile(r'^( *)(?:bridge\("(.*)"\)|(\d+)\. (.*)(\n +drop$)?)', re.MULTILINE)


class Step(NamedTuple):
    bridge: str
    table: int
    flow: str
    drops: bool

    @property
    def lacks_flow(self) -> bool:
        """Behind a patch, the trace shows the switch's own rule for a miss."""
        return self.flow.startswith("No match") or self.flow in (
            "reg0=0x1, priority 0",
            "reg0=0x2, priority 0",
        )


class FlowTrace:
    """The text of `ofproto/trace`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._actions = ",".join(re.findall(r"^Datapath actions: (.*)", text, re.MULTILINE))
        self.steps: list[Step] = []
        # A flood visits one bridge after another, each further indented unless it is the last.
        bridges: list[tuple[int, str]] = []
        for indent, bridge, table, flow, drop in _LINE.findall(text):
            bridges = [each for each in bridges if each[0] <= len(indent)]
            if bridge:
                bridges.append((len(indent), bridge))
            elif bridges:
                self.steps.append(Step(bridges[-1][1], int(table), flow, bool(drop)))

    @classmethod
    def of(cls, control: Channel, bridge: str, frame: str) -> "FlowTrace":
        return cls(control.call("ofproto/trace", bridge, frame))

    def last_step(self, *bridges: str) -> Step | None:
        """On the last of these bridges that the frame comes to."""
        steps = (
            step for bridge in reversed(bridges) for step in reversed(self.steps) if step.bridge == bridge
        )
        return next(steps, None)

    def is_filtered(self, integration_bridge: str) -> bool:
        """Whether its fate is a security group's business."""
        last = self.last_step(integration_bridge)
        return bool(re.search(r"\bct\(", self._actions) or (last and last.table in _FILTER_TABLES))

    @property
    def outputs(self) -> set[int]:
        """The datapath's numbers of the ports that it goes out of."""
        return set(map(int, re.findall(r"(?:^|,)(\d+)(?=[,)]|$)", self._actions)))

    @property
    def tunnels(self) -> set[int]:
        """The OpenFlow numbers of the tunnels that it goes into, on either datapath."""
        return set(map(int, re.findall(r"output:(\d+)\n +-> output to \w+ tunnel", self._text)))

    @property
    def new_source(self) -> str | None:
        found = re.findall(r"set_field:(\S{17})->eth_src|mod_dl_src:(\S{17})", self._text)
        return "".join(found[-1]) if found else None


def datapath_ports(control: Channel) -> dict[str, dict[str, int]]:
    """By bridge and name, the datapath's number of each port but the patches."""
    bridges: dict[str, dict[str, int]] = {}
    ports: dict[str, int] = {}
    for line in control.call("dpif/show").splitlines():
        if match := re.fullmatch(r"\s+(\S+):", line):
            ports = bridges[match[1]] = {}
        elif match := re.match(r"\s+(\S+) \d+/(\d+):", line):
            ports[match[1]] = int(match[2])
    return bridges
