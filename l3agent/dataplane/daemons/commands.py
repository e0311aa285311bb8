"""Everything that is ever run for the daemons.

A command holds only ids and numbers. Whoever runs it makes the command line from its own config, so the
keeper can take these from the agent without being handed a program, a path or an argument.
"""

import resource
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons import haproxy_config, keepalived_config
from l3agent.dataplane.daemons.accounts import account
from l3agent.dataplane.daemons.installed import ProgramName
from l3agent.dataplane.daemons.paths import RouterPaths, ShardPaths, draft
from l3agent.model import namespace_id
from l3agent.model.values import Value
from l3agent.state.names import TRIAL_ID, TRIAL_NAMESPACE

_MAX_CONNECTIONS = 16384

_Namespace = Annotated[str, Meta(pattern=rf"^({namespace_id.PATTERN.pattern}|{TRIAL_NAMESPACE.pattern})\Z")]
_Shard = Annotated[str, Meta(pattern=rf"^([0-9]{{1,3}}|{TRIAL_ID})\Z")]


class _Command(Value, frozen=True, tag=True):
    # None for one of our own scripts.
    program: ClassVar[ProgramName | None]
    # Only a daemon's start goes through a deployer's wrapper, which would make a daemon of anything.
    starts_daemon: ClassVar[bool] = False

    namespace: _Namespace

    @property
    def _router_id(self) -> str:
        return self.namespace.partition("-")[2]

    def _paths(self, settings: DataplaneSettings) -> RouterPaths:
        return RouterPaths(settings, self._router_id)

    def process_tag(self) -> str:
        """Some wrappers name their container after this."""
        return f"{self.program}-{self._router_id}"


class StartKeepalived(_Command, frozen=True):
    program, starts_daemon = "keepalived", True

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = self._paths(settings)
        return ["-P", "-f", paths.keepalived_config, "-p", paths.keepalived_pid, "-r", paths.vrrp_pid]


class CheckKeepalivedConfig(_Command, frozen=True):
    program = "keepalived"

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-t", "-f", draft(self._paths(settings).keepalived_config)]


class SetVirtualRoutes(_Command, frozen=True):
    program = None

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [self._paths(settings).notify_script, "routes"]


class RunHealthCheck(_Command, frozen=True):
    program = None

    vr_id: Annotated[int, Meta(ge=1, le=255)]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [f"{self._paths(settings).ha}/{keepalived_config.check_script_name(self.vr_id)}"]


class StartConntrackd(_Command, frozen=True):
    program, starts_daemon = "conntrackd", True

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-d", "-C", self._paths(settings).conntrackd_config]

    def process_tag(self) -> str:
        return f"default-service-{self._router_id}"


class CheckConntrackdConfig(_Command, frozen=True):
    """It has no test mode, but a client reads the whole config before it looks for the daemon."""

    program = "conntrackd"

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-C", draft(self._paths(settings).conntrackd_config), "-s"]


class SyncConntrackd(_Command, frozen=True):
    """Ask the peers for what they have, or tell them what we have."""

    program = "conntrackd"

    direction: Literal["ask", "tell"]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-C", self._paths(settings).conntrackd_config, "-n" if self.direction == "ask" else "-B"]


class StartRadvd(_Command, frozen=True):
    program, starts_daemon = "radvd", True

    uid: Annotated[int, Meta(ge=0, lt=2**32)]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = self._paths(settings)
        user = ["-u", account(str(self.uid)).pw_name] if self.uid else []
        return ["-C", paths.radvd_config, "-p", paths.radvd_pid, "-m", "syslog", *user]


class CheckRadvdConfig(_Command, frozen=True):
    program = "radvd"

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-c", "-m", "stderr", "-C", draft(self._paths(settings).radvd_config)]


class RunIpsecScript(_Command, frozen=True):
    program = None

    step: Literal["start", "reread"]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [self._paths(settings).ipsec_script, self.step]


class _HaproxyCommand(_Command, frozen=True):
    """`namespace` is any of the shard's members. A wrapper needs one, and haproxy itself does not."""

    program = "haproxy"

    shard: _Shard

    def process_tag(self) -> str:
        return f"haproxy-metadata-{self.shard}"


class StartHaproxy(_HaproxyCommand, frozen=True):
    starts_daemon = True

    members: Annotated[int, Meta(ge=1)]
    # Take the listeners of the process that runs.
    inherit: bool

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = ShardPaths(settings, self.shard)
        # Each member takes two descriptors, and so does each connection.
        room = (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 2 * self.members - 100) // 2
        connections = max(min(self.members * haproxy_config.CONNECTIONS, _MAX_CONNECTIONS, room), 64)
        words = ["-f", paths.config, "-C", paths.directory, "-n", str(connections), "-p", paths.pid]
        return words + (["-x", paths.socket_name] if self.inherit else [])


class CheckHaproxyConfig(_HaproxyCommand, frozen=True):
    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-c", "-f", ShardPaths(settings, self.shard).config]


Command = (
    StartKeepalived
    | CheckKeepalivedConfig
    | SetVirtualRoutes
    | RunHealthCheck
    | StartConntrackd
    | CheckConntrackdConfig
    | SyncConntrackd
    | StartRadvd
    | CheckRadvdConfig
    | RunIpsecScript
    | StartHaproxy
    | CheckHaproxyConfig
)
