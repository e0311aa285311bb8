"""One router's radvd. It runs on a standby too, and is silent there for want of a link-local address."""

import os
import signal
from collections.abc import Iterable

from l3agent import files
from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import accounts, commands, programs, state_files
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.driver import DaemonDriver, guarded
from l3agent.dataplane.daemons.paths import RADVD_SUFFIX, RouterPaths
from l3agent.dataplane.daemons.process import Signature, handles, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.daemons import RouterAdvertisement
from l3agent.state.namespace import Namespace

_MIN_MTU = 1280
_MAX_DNS_SERVERS = 3


def _interface(advert: RouterAdvertisement, settings: DataplaneSettings) -> str:
    modes = {prefix.mode for prefix in advert.prefixes}
    lines = [
        "AdvSendAdvert on;",
        "IgnoreIfMissing on;",
        f"MinRtrAdvInterval {settings.adverts.min_interval};",
        f"MaxRtrAdvInterval {settings.adverts.max_interval};",
    ]
    if advert.mtu and advert.mtu >= _MIN_MTU:
        lines.append(f"AdvLinkMTU {advert.mtu};")
    if "dhcpv6-stateless" in modes:
        lines.append("AdvOtherConfigFlag on;")
    if "dhcpv6-stateful" in modes:
        lines.append("AdvManagedFlag on;")
    servers = dict.fromkeys(
        server
        for prefix in advert.prefixes
        for server in prefix.dns_servers
        if prefix.mode == "slaac" and server.version == 6
    )
    if servers:
        lines.append(f"RDNSS {' '.join(list(servers)[:_MAX_DNS_SERVERS])} {{}};")
    for prefix in advert.prefixes:
        if prefix.mode:
            autonomous = "off" if prefix.mode == "dhcpv6-stateful" else "on"
            lines.append(f"prefix {prefix.cidr.network} {{ AdvOnLink on; AdvAutonomous {autonomous}; }};")
    lines.append(f"route {settings.metadata.ipv6_address}/128 {{}};")
    return f"interface {advert.device} {{\n" + "".join(f"    {line}\n" for line in lines) + "};\n"


def config(adverts: tuple[RouterAdvertisement, ...], settings: DataplaneSettings) -> str:
    # radvd's own check lets these pass, and it then sends nothing.
    least, most = settings.adverts.min_interval, settings.adverts.max_interval
    if not (4 <= most <= 1800 and 3 <= least <= 0.75 * most):
        raise DataplaneError(
            "radvd needs max_rtr_adv_interval from 4 to 1800, and min_rtr_adv_interval from 3 to 75% of that"
        )
    return "".join(_interface(advert, settings) for advert in adverts)


class Radvd:
    def __init__(self, router_id: str, runtime: Runtime) -> None:
        self._settings, self._launcher = runtime.settings, runtime.launcher
        paths = RouterPaths(runtime.settings, router_id)
        self._config = paths.radvd_config
        self._loaded = f"{self._config}.loaded"
        signature = Signature("radvd", f"-C {self._config} -p")
        self.daemon = Daemon(runtime.table, runtime.launcher, signature, paths.radvd_pid)

    def plan(self, name: str, adverts: tuple[RouterAdvertisement, ...]) -> list[Change]:
        if not adverts:
            present = os.path.exists(self._config) or os.path.exists(self.daemon.pid_file)
            return [Change("remove", "daemon", "radvd", self._remove)] if present else []
        text = config(adverts, self._settings)
        pid = self.daemon.pid()
        if pid is None or not runs_in(pid, name):
            return [Change("add", "daemon", "radvd", lambda: self._load(name, text, None))]
        if files.read(self._config) == text and files.read(self._loaded) == state_files.digest(text):
            return []
        return [Change("change", "daemon", "radvd", lambda: self._load(name, text, pid))]

    def forget(self) -> None:
        files.remove(self._loaded)

    def _load(self, name: str, text: str, pid: int | None) -> None:
        files.remove(self._loaded)
        if files.read(self._config) != text:
            # radvd refuses a config that its own user could write.
            state_files.write(self._config, text, 0o444, lambda: self._check(name))
        if pid is None:
            self._start(name)
        else:
            programs.until(lambda: handles(pid, signal.SIGHUP), 1)
            self.daemon.send(pid, signal.SIGHUP)
        state_files.write(self._loaded, state_files.digest(text))

    def _check(self, name: str) -> None:
        self._launcher.require(commands.CheckRadvdConfig(name), "radvd refused its new config")

    def _start(self, name: str) -> None:
        uid = accounts.user_id(self._settings.adverts.user)
        self.daemon.kill()
        state_files.make_directory(os.path.dirname(self.daemon.pid_file))
        self.daemon.start(commands.StartRadvd(name, uid))

    def _remove(self) -> None:
        # Asked politely, it would tell the guests that the router is gone, though other hosts may serve it.
        self.daemon.kill()
        files.remove(self._loaded)
        files.remove(self._config)


class RadvdDriver(DaemonDriver):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def _plan(self, name: NamespaceId, adverts: tuple[RouterAdvertisement, ...]) -> list[Change]:
        # `snat-` has the same router id, and no guests.
        if not name.is_qrouter:
            return []
        return guarded("radvd", lambda: Radvd(name.owner_id, self._runtime).plan(name, adverts))

    def plan(self, wanted: Namespace, primary: bool | None) -> list[Change]:
        return self._plan(wanted.name, wanted.adverts)

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        return self._plan(name, ())

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        return [Radvd(wanted.name.owner_id, self._runtime).daemon.pid()] if wanted.adverts else ()

    def leftovers(self) -> list[NamespaceId]:
        configs = state_files.listing(self._runtime.settings.adverts.confs_path)
        return NamespaceId.among(NamespaceId.qrouter(file.removesuffix(RADVD_SUFFIX)) for file in configs)

    def finish_release(self, name: NamespaceId) -> None:
        if name.is_qrouter:
            Radvd(name.owner_id, self._runtime).forget()
