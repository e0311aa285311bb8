"""One router's strongSwan, in the stock agent's directory and with its mounts.

charon gets its connections through VICI, so no tenant's text and no key is in a file. It runs under starter
where that is installed, only because the stock agent can reload or stop no other.
"""

import contextlib
import functools
import math
import os
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import cast

from pyroute2.netlink import NETLINK_XFRM

from l3agent import files, unix_sockets
from l3agent.config.dataplane_settings import IpsecSettings
from l3agent.dataplane.change import Change, nothing
from l3agent.dataplane.daemons import commands, programs, state_files, vici_session
from l3agent.dataplane.daemons.daemon import START_TIMEOUT, Daemon
from l3agent.dataplane.daemons.driver import DaemonDriver, guarded
from l3agent.dataplane.daemons.keepalived_config import HEADER, SHELL
from l3agent.dataplane.daemons.paths import RouterPaths
from l3agent.dataplane.daemons.process import OF_ROUTER, Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink_socket import NetlinkSocket
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.names import TRIAL_PREFIX
from l3agent.state.namespace import Namespace
from l3agent.state.tunnels import Tunnel

_FLUSH_STATES, _FLUSH_POLICIES = 0x1C, 0x1D
_FAREWELL = 2
# For so many seconds one trial of charon serves all routers.
_TRIAL_HOLDS = 10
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


def _script(directory: str, area: str, libexec: str) -> str:
    """AppArmor lets strongSwan use only its usual paths, so the router's are mounted there."""
    # The RHEL family has a directory of that name in /etc and in /run.
    links = f"ln -sfn . {directory}/etc/strongswan && ln -sfn . {directory}/var/run/strongswan || exit 1\n"
    if is_rhel := libexec.endswith("/strongswan"):
        area = "/etc/strongswan/strongswan.d" if area == IpsecSettings("").default_config_area else area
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
        self._settings, self._launcher = runtime.settings.ipsec, runtime.launcher
        self._names = (NamespaceId.snat(router_id), NamespaceId.qrouter(router_id))
        self._paths = RouterPaths(runtime.settings, router_id)
        self.directory = self._paths.ipsec
        self.socket = f"{self.directory}/var/run/charon.vici"
        self._owner_file = f"{self.directory}/l3agent-namespace"
        self._secret_file = f"{self.directory}/l3agent-secret"
        self._stock_config = f"{self.directory}/etc/ipsec.conf"

        def daemon(program: str, pid_file: str) -> Daemon:
            launcher = runtime.local if program == "pluto" else runtime.launcher
            signature = Signature(program, f"{OF_ROUTER}{router_id}")
            return Daemon(runtime.table, launcher, signature, f"{self.directory}/var/run/{pid_file}")

        self.charon, self.starter = daemon("charon", "charon.pid"), daemon("starter", "starter.charon.pid")
        self._pluto = daemon("pluto", "pluto/pluto.pid")

    def namespace(self) -> NamespaceId | None:
        """The one of the router's two that the directory belongs to, if there is a directory."""
        if not os.path.exists(self.directory):
            return None
        recorded = files.read(self._owner_file)
        likely = self._names[0] if netns.exists(self._names[0]) else self._names[1]
        return next((name for name in self._names if name == recorded), likely)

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
        with vici_session.opened(self.socket) as session:
            return {name for kind in session.get_algorithms().values() for name in kind}

    def secret(self, *, create: bool) -> bytes:
        """Random bytes that only root can read, to make a key's name of."""
        text = files.read(self._secret_file)
        if not text and create:
            state_files.write(self._secret_file, text := secrets.token_hex(), 0o600)
        return (text or "").encode()

    def plan(self, name: str, try_first: Callable[[], None] = nothing) -> list[Change]:
        """`try_first` raises if a new charon would not work. It is called before another daemon is ended."""
        charon = os.path.dirname(self._launcher.find("charon").require())
        places = (self.directory, self._settings.default_config_area, charon)
        own = {
            self._paths.ipsec_script: _script(*map(state_files.plain, places)),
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
        return [] if is_written else [Change("add", "file", self._paths.ipsec_script, write)]

    def _start(self, name: str) -> None:
        state_files.make_directory(os.path.dirname(self.socket))
        state_files.write(f"{self.directory}/etc/strongswan.conf", _SETTINGS)
        self._empty_stock_files()
        flush_kernel(name)
        self._launcher.require(commands.RunIpsecScript(name, "start"), "strongSwan did not start")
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
        self._launcher.run(commands.RunIpsecScript(name, "reread"))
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
        path, script = self._paths.ipsec_hook, f"{SHELL} {state_files.plain(self._paths.ipsec_script)}"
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
        for path in (self._paths.ipsec_hook, self._paths.ipsec_script, self._owner_file, self._secret_file):
            files.remove(path)

    def discard(self, name: str | None) -> None:
        """End the daemons, which first tell their peers, and remove their files."""
        files.remove(self._paths.ipsec_hook)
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


class StrongswanDriver(DaemonDriver):
    """It looks after the process. `dataplane.ipsec` gives that its tunnels."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._trial_lock = threading.Lock()
        # When the last trial ended, and the algorithms that it found or its error.
        self._tried_at, self._trial = -math.inf, cast(set[str] | str, "")

    def _try_charon(self) -> set[str] | str:
        name = NamespaceId.qrouter(f"{TRIAL_PREFIX}{0:012}")
        trial = self.of(name)
        try:
            if not netns.exists(name):
                netns.create(name)
            for change in trial.plan(name):
                change.run()
            return trial.algorithms()
        except DataplaneError as error:
            return str(error)
        finally:
            trial.discard(None)
            netns.remove(name)

    def _require_successor(self, tunnels: Iterable[Tunnel]) -> None:
        """Raise unless a charon, started in a namespace of its own, could run these tunnels."""
        with self._trial_lock:
            if time.monotonic() > self._tried_at + _TRIAL_HOLDS:
                self._trial = self._try_charon()
                self._tried_at = time.monotonic()
            found = self._trial
        if isinstance(found, set) and (lacking := {a for t in tunnels for a in t.needed_algorithms} - found):
            found = f"strongSwan has no plugin for {min(lacking)}"
        if isinstance(found, str):
            raise DataplaneError(f"the daemon that runs is left alone, because a new one would fail: {found}")

    def of(self, name: NamespaceId) -> Strongswan:
        return Strongswan(name.owner_id, self._runtime)

    def plan(self, wanted: Namespace, primary: bool | None) -> list[Change]:
        if wanted.tunnels:
            try_first = functools.partial(self._require_successor, wanted.tunnels)
            return guarded("charon", lambda: self.of(wanted.name).plan(wanted.name, try_first))
        return [] if wanted.tunnels is None else self.plan_removal(wanted.name)

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        if not os.path.exists(f"{self._runtime.settings.ipsec.confs_path}/{name.owner_id}"):
            return []
        strongswan = self.of(name)
        is_ours = strongswan.namespace() == name
        return [Change("remove", "daemon", "charon", lambda: strongswan.discard(name))] if is_ours else []

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        return [self.of(wanted.name).charon.pid()] if wanted.tunnels else ()

    def leftovers(self) -> list[NamespaceId]:
        routers = NamespaceId.among(
            map(NamespaceId.qrouter, state_files.listing(self._runtime.settings.ipsec.confs_path))
        )
        return [name for router in routers if (name := self.of(router).namespace())]

    def finish_release(self, name: NamespaceId) -> None:
        if (strongswan := self.of(name)).namespace() == name:
            strongswan.forget()
