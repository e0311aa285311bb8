"""keepalived and conntrackd as programs: where their files are, and everything that is run for them."""

import os
import re
from typing import Annotated, Literal

from msgspec import Meta

from l3agent import files
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons.launcher import Command
from l3agent.dataplane.daemons.programs import DaemonProgram
from l3agent.features.ha.feature import VrrpSettings
from l3agent.features.ha.keepalived_config import NOTIFY_SCRIPT, check_script_name

_BFD = re.compile(r"^Config options:.* BFD\b", re.MULTILINE)
KEEPALIVED = DaemonProgram(
    "keepalived",
    marker=lambda settings: f"-f {settings.of(VrrpSettings).confs_path}/",
    directory=lambda settings: ("ha_confs_path", settings.of(VrrpSettings).confs_path),
    lowest_version="2.2",
    # With BFD it claims the host's one /run/bfd.pid, and gives up if another has that. Without, it refuses
    # the flag.
    start_flags=lambda text: ["--no_bfd"] if _BFD.search(text) else [],
    # Killed, it would leave its addresses in place while a peer takes over.
    ends_with_keeper=True,
)
CONNTRACKD = DaemonProgram(
    "conntrackd",
    marker=lambda settings: f"-C {settings.of(VrrpSettings).confs_path}/",
    lowest_version="1.4.5",
    service="default-service",
    describe=lambda pid, line: line if " -d " in line else None,
)
# The stock agent's process that watches one member's role.
STATE_MONITOR = DaemonProgram(
    "neutron-keepalived-state-change",
    service="neutron-keepalived-state-change-monitor",
    describe=lambda pid, line: (
        line if " --router_id" in line and os.path.basename(line.split()[0]) != "sudo" else None
    ),
    is_script=True,
)


class HaPaths:
    """One router's files, under the stock agent's names."""

    def __init__(self, settings: DataplaneSettings, router_id: str) -> None:
        self.ha = f"{settings.of(VrrpSettings).confs_path}/{router_id}"
        self.keepalived_config = f"{self.ha}/keepalived.conf"
        self.keepalived_pid = f"{self.ha}.pid.keepalived"
        self.vrrp_pid = f"{self.keepalived_pid}-vrrp"
        self.notify_script = f"{self.ha}/{NOTIFY_SCRIPT}"
        self.conntrackd_config = f"{self.ha}/conntrackd.conf"


class StartKeepalived(Command, frozen=True):
    program, starts_daemon = KEEPALIVED, True

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = HaPaths(settings, self.router_id)
        return ["-P", "-f", paths.keepalived_config, "-p", paths.keepalived_pid, "-r", paths.vrrp_pid]


class CheckKeepalivedConfig(Command, frozen=True):
    program = KEEPALIVED

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-t", "-f", files.draft_of(HaPaths(settings, self.router_id).keepalived_config)]


class SetVirtualRoutes(Command, frozen=True):
    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [HaPaths(settings, self.router_id).notify_script, "routes"]


class RunHealthCheck(Command, frozen=True):
    vr_id: Annotated[int, Meta(ge=1, le=255)]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [f"{HaPaths(settings, self.router_id).ha}/{check_script_name(self.vr_id)}"]


class StartConntrackd(Command, frozen=True):
    program, starts_daemon = CONNTRACKD, True

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-d", "-C", HaPaths(settings, self.router_id).conntrackd_config]


class CheckConntrackdConfig(Command, frozen=True):
    """It has no test mode, but a client reads the whole config before it looks for the daemon."""

    program = CONNTRACKD

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-C", files.draft_of(HaPaths(settings, self.router_id).conntrackd_config), "-s"]


class SyncConntrackd(Command, frozen=True):
    """Ask the peers for what they have, or tell them what we have."""

    program = CONNTRACKD

    direction: Literal["ask", "tell"]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [
            "-C",
            HaPaths(settings, self.router_id).conntrackd_config,
            "-n" if self.direction == "ask" else "-B",
        ]
