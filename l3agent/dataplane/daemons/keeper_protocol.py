"""What the agent may ask of the keeper: a line of JSON each way, on a connection of its own.

A keeper outlives many versions of the agent. So a released request keeps its name, its fields and the command
line that it stands for.
"""

from typing import Annotated, Literal

from msgspec import Meta

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons import paths
from l3agent.dataplane.daemons.commands import Command
from l3agent.dataplane.daemons.installed import Program, ProgramName
from l3agent.dataplane.daemons.programs import ProgramResult
from l3agent.model.values import Value

VERSION = 1
SignalName = Literal["SIGHUP", "SIGTERM", "SIGKILL", "SIGUSR1", "SIGSTOP", "SIGCONT"]


class Hello(Value, frozen=True, tag=True):
    pass


class Find(Value, frozen=True, tag=True):
    program: ProgramName


class Send(Value, frozen=True, tag=True):
    program: ProgramName
    pid: Annotated[int, Meta(ge=2, lt=2**31)]
    signal: SignalName


Question = Hello | Find | Send | Command


class KeeperRequest(Value, frozen=True):
    version: int
    # As the agent has them. The keeper only compares them with its own.
    directories: dict[str, str]
    question: Question


class Greeting(Value, frozen=True):
    release: str
    # Differs from one start of the keeper to the next.
    instance: str
    sees_metadata_socket: bool


class KeeperReply(Value, frozen=True, omit_defaults=True):
    error: str | None = None
    remedy: str | None = None
    greeting: Greeting | None = None
    program: Program | None = None
    result: ProgramResult | None = None


def socket_path(settings: DataplaneSettings) -> str:
    return f"{settings.keeper_path}/l3agent-keeper.sock"


def directories(settings: DataplaneSettings) -> dict[str, str]:
    """By the option that sets each."""
    return {
        "keeper_path": paths.shards(settings),
        "ha_confs_path": settings.vrrp.confs_path,
        "ra_confs": settings.adverts.confs_path,
        "external_pids": settings.external_pids,
        "config_base_dir": settings.ipsec.confs_path,
    }
