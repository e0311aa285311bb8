"""One router's strongSwan, in the stock agent's directory and with its mounts.

charon gets its connections through VICI, so no tenant's text and no key is in a file. It runs under starter
where that is installed, only because the stock agent can reload or stop no other.
"""

import contextlib
import dataclasses
import functools
import os
import re
import secrets
import shutil
import signal
from collections.abc import Callable, Iterable
from typing import Literal

from pyroute2.netlink import NETLINK_XFRM

from l3agent import files, unix_sockets
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import SHELL, START_TIMEOUT, Command, Daemon
from l3agent.dataplane.daemons.programs import DaemonProgram, Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import NetlinkSocket
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.features.ha.keepalived import HaPaths
from l3agent.features.ha.keepalived_config import HEADER
from l3agent.features.vpn.charon import vici_session
from l3agent.features.vpn.state import VpnSettings
from l3agent.model.components import NamespaceId
from l3agent.state.namespace import Change, nothing

_FLUSH_STATES, _FLUSH_POLICIES = 0x1C, 0x1D
_FAREWELL = 2
_OF_ROUTER = "of router "
_RUN_DIRECTORY = re.compile(r"/([0-9a-z-]{36})/var/run(//deleted)? (/var)?/run(/strongswan)? ")
_NO_CONNECTIONS = f"{HEADER}\nconfig setup\n"
_SETTINGS = f"""{HEADER}
charon {{
    load_modular = yes
    plugins {{
        include strongswan.d/charon/*.conf
    }}
}}
include strongswan.d/*.conf
"""


def _router_of(pid: int, line: str) -> str | None:
    """Read a daemon's router from its mounts. The command lines are alike, also the host's own VPN's."""
    with failure_means_no():
        if found := _RUN_DIRECTORY.search(files.read(f"/proc/{pid}/mountinfo") or ""):
            return f"{_OF_ROUTER}{found[1]}"
    return None


STARTER = DaemonProgram(
    "starter",
    marker=lambda settings: _OF_ROUTER,
    directory=lambda settings: ("config_base_dir", settings.of(VpnSettings).confs_path),
    version_flag="--version",
    version_pattern=re.compile(r"strongSwan (\d+(?:\.\d+)+)"),
    more_path="/usr/lib/ipsec:/usr/libexec/strongswan:/usr/libexec/ipsec:/usr/local/libexec/ipsec",
    describe=_router_of,
)
CHARON = dataclasses.replace(STARTER, name="charon", lowest_version="5.9")
# libreswan, which only the stock agent starts.
PLUTO = DaemonProgram("pluto", describe=_router_of)


class RunIpsecScript(Command, frozen=True):
    step: Literal["start", "reread"]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [f"{settings.of(VpnSettings).confs_path}/{self.router_id}/l3agent.sh", self.step]


def _script(directory: str, area: str, libexec: str) -> str:
    """AppArmor lets strongSwan use only its usual paths, so the router's are mounted there."""
    # The RHEL family has a directory of that name in /etc and in /run.
    links = f"ln -sfn . {directory}/etc/strongswan && ln -sfn . {directory}/var/run/strongswan || exit 1\n"
    if is_rhel := libexec.endswith("/strongswan"):
        area = "/etc/strongswan/strongswan.d" if area == "/etc/strongswan.d" else area
    return f"""#!/bin/sh
{HEADER}
[ "$1" = inside ] || exec unshare --mount --propagation slave {SHELL} "$0" inside "$@"
shift
if [ "$1" = start ]; then
    rm -rf {directory}/etc/strongswan.d && cp -RL {area} {directory}/etc/strongswan.d || exit 1
fi
{links if is_rhel else ""}\
mount -n --bind {directory}/etc /etc && mount -n --bind {directory}/var/run /var/run || exit 1
step=$1
shift
case $step in
start)
    [ ! -x {libexec}/starter ] || exec {libexec}/starter --daemon charon
    exec setsid --fork {libexec}/charon >/dev/null 2>&1;;
reread) exec {libexec}/stroke rereadsecrets;;
swanctl) exec swanctl "$@";;
initiate) for child; do swanctl --initiate --child $child --timeout -1; done;;
terminate) for ike; do swanctl --terminate --ike $ike --force --timeout -1; done;;
esac
"""


def flush_kernel(name: str) -> None:
    """A charon that was killed leaves its SAs and policies in force."""
    with (
        contextlib.suppress(FileNotFoundError),
        netns.entered(name) as inside,
        contextlib.closing(NetlinkSocket(inside, NETLINK_XFRM)) as xfrm,
    ):
        xfrm.request(_FLUSH_STATES, bytes(4))
        xfrm.request(_FLUSH_POLICIES, b"")


class Strongswan:
    def __init__(self, router_id: str, runtime: Runtime) -> None:
        self._settings, self._launcher = runtime.settings.of(VpnSettings), runtime.launcher
        self._router_id, self.directory = router_id, f"{self._settings.confs_path}/{router_id}"
        self._script = f"{self.directory}/l3agent.sh"
        # keepalived's notify script runs it.
        self._hook = f"{HaPaths(runtime.settings, router_id).ha}/l3agent-ipsec.sh"
        self.socket = f"{self.directory}/var/run/charon.vici"
        self._owner_file = state_files.owner_file(self.directory)
        self._secret_file = f"{self.directory}/l3agent-secret"
        self._stock_config = f"{self.directory}/etc/ipsec.conf"

        def daemon(program: DaemonProgram, pid_file: str) -> Daemon:
            launcher = runtime.local if program is PLUTO else runtime.launcher
            signature = Signature(program, f"{_OF_ROUTER}{router_id}")
            return Daemon(runtime.table, launcher, signature, f"{self.directory}/var/run/{pid_file}")

        self.charon, self.starter = daemon(CHARON, "charon.pid"), daemon(STARTER, "starter.charon.pid")
        self._pluto = daemon(PLUTO, "pluto/pluto.pid")

    def namespace(self) -> NamespaceId | None:
        """The one of the router's two that the directory belongs to, if there is a directory."""
        return (
            state_files.owner_of(self.directory, self._router_id) if os.path.exists(self.directory) else None
        )

    def serves(self, name: str) -> bool:
        pid = self.charon.pid()
        return pid is not None and runs_in(pid, name) and os.path.exists(self.socket)

    def has_other_daemon(self, name: str) -> bool:
        """Whether a daemon runs here that we cannot talk to: libreswan, or a charon without VICI."""
        pid = self.charon.pid()
        is_stock = pid is not None and runs_in(pid, name) and self.has_stock_config()
        return bool(self._pluto.pid()) or (is_stock and not os.path.exists(self.socket))

    def algorithms(self) -> set[str]:
        """The names of all that charon implements."""
        with vici_session(self.socket) as session:
            return {name for kind in session.get_algorithms().values() for name in kind}

    def secret(self, *, create: bool) -> bytes:
        """Random bytes that only root can read, to make a key's name of."""
        text = files.read(self._secret_file)
        if not text and create:
            state_files.write(self._secret_file, text := secrets.token_hex(), 0o600)
        return (text or "").encode()

    def plan(self, name: str, try_first: Callable[[], None] = nothing) -> list[Change]:
        """Start charon. Before another daemon is ended for it, `try_first` raises if it would not work."""
        charon = os.path.dirname(self._launcher.find(CHARON).require(CHARON))
        places = (self.directory, self._settings.default_config_area, charon)
        own = {
            self._script: _script(*map(state_files.plain, places)),
            self._owner_file: str(name),
        }

        def write() -> None:
            for path, text in own.items():
                state_files.write(path, text)

        def start() -> None:
            if self.has_other_daemon(name):
                try_first()
            self.discard(self.namespace())
            write()
            self._start(name)

        if self.has_other_daemon(name):
            what = f"charon, in place of {'libreswan' if self._pluto.pid() else 'one without VICI'}"
            return [Change("add", "daemon", what, start, effect="restart")]
        if not self.serves(name):
            return [Change("add", "daemon", "charon", start)]
        is_written = all(files.read(path) == text for path, text in own.items())
        return [] if is_written else [Change("add", "file", self._script, write)]

    def _start(self, name: str) -> None:
        state_files.make_directory(os.path.dirname(self.socket))
        state_files.write(f"{self.directory}/etc/strongswan.conf", _SETTINGS)
        self._empty_stock_files()
        flush_kernel(name)
        self._launcher.require(RunIpsecScript(name, "start"), "strongSwan did not start")
        if not programs.until(self.charon.pid, START_TIMEOUT):
            raise DataplaneError(f"charon ended as it started: check {self._settings.default_config_area}")
        if not programs.until(self._listens, START_TIMEOUT):
            raise DataplaneError("charon has no VICI socket", "install strongSwan's vici plugin, and swanctl")

    def _listens(self) -> bool:
        with contextlib.suppress(OSError), unix_sockets.connect(self.socket, 1):
            return True
        return False

    def _empty_stock_files(self) -> None:
        state_files.write(f"{self.directory}/etc/ipsec.secrets", "", 0o600)
        state_files.write(self._stock_config, _NO_CONNECTIONS)

    def has_stock_config(self) -> bool:
        return files.read(self._stock_config) != _NO_CONNECTIONS

    def drop_stock_config(self, name: str) -> None:
        """Have starter take its connections and keys from charon. Their SAs stay."""
        state_files.write(f"{self.directory}/etc/ipsec.secrets", "", 0o600)
        self._launcher.run(RunIpsecScript(name, "reread"))
        self._empty_stock_files()
        if pid := self.starter.pid():
            self.starter.send(pid, signal.SIGHUP)

    def plan_tuning(self, text: str, reload: Callable[[], None]) -> list[Change]:
        """Write our own settings. They come after the operator's, also in the stock agent's charon."""
        path = f"{self.directory}/etc/strongswan.d/zz-l3agent.conf"

        def write() -> None:
            state_files.write(path, f"{HEADER}\n{text}")
            try:
                reload()
            except Exception:
                files.remove(path)
                raise

        return [] if files.read(path) == f"{HEADER}\n{text}" else [Change("add", "file", path, write)]

    def plan_hook(self, children: Iterable[str], ikes: Iterable[str]) -> list[Change]:
        """What keepalived's script does to the tunnels, with or without an agent."""
        path, script = self._hook, f"{SHELL} {state_files.plain(self._script)}"
        text = (
            f"#!/bin/sh\n{HEADER}\n"
            f'[ "$1" = primary ] || exec {script} terminate {" ".join(ikes)}\n'
            f"exec {script} initiate {' '.join(children)}\n"
        )
        return (
            []
            if files.read(path) == text
            else [Change("add", "file", path, lambda: state_files.write(path, text))]
        )

    def forget(self) -> None:
        for path in (self._hook, self._script, self._owner_file, self._secret_file):
            files.remove(path)

    def discard(self, name: str | None) -> None:
        """End the daemons, which first tell their peers, and remove their files."""
        files.remove(self._hook)
        self.starter.kill()
        for daemon in (self.charon, self._pluto):
            for pid in (pids := daemon.processes()):
                daemon.send(pid, signal.SIGTERM)
            programs.until(functools.partial(daemon.ended, pids), _FAREWELL)
            daemon.kill()
        if name:
            flush_kernel(name)
        if os.path.exists(self.directory):
            shutil.rmtree(self.directory)
