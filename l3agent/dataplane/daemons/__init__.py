"""The supervisor of keepalived, conntrackd, radvd and haproxy.

The daemons outlive the agent. All that is known about them is read from their files and from /proc, so
starting, adopting and respawning are one path.
"""

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import paths, radvd, state_files
from l3agent.dataplane.daemons.ha_member import HaMember
from l3agent.dataplane.daemons.metadata import MetadataProxies
from l3agent.dataplane.daemons.planning import guarded
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.daemons.stock import StockProxy
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.state.daemons import RouterAdvertisement, Vrrp
from l3agent.state.names import NAMESPACE, owner_id
from l3agent.state.namespace import Namespace

__all__ = ["Daemons"]


def _faces_guests(name: str) -> bool:
    return name.startswith("qrouter-")


def _is_router_id(text: str) -> bool:
    return NAMESPACE.fullmatch(f"qrouter-{text}") is not None


class Daemons:
    """For one thread at a time."""

    def __init__(self, settings: DataplaneSettings) -> None:
        self._settings = settings
        self._runtime = Runtime(settings)
        self._later = self._runtime.later
        self._metadata = MetadataProxies(self._runtime)
        # The HA namespaces as last planned, so that the end of a drain need not wait for the next pass.
        self._ha: dict[str, Vrrp] = {}
        # With those, what a new keeper has to start again.
        self._adverts: dict[str, tuple[RouterAdvertisement, ...]] = {}

    def check(self) -> None:
        self._runtime.refuse_second_daemons()

    def plan(self, wanted: Namespace) -> list[Change]:
        """The last steps for a namespace: its links and addresses are in place when they run."""
        name = wanted.name
        if wanted.vrrp:
            self._ha[name] = wanted.vrrp
            changes = self._member(name).plan(name, wanted.vrrp)
        else:
            self._ha.pop(name, None)
            changes = self._member(name).plan_removal(name)
        return changes + self._plan_guest_services(name, wanted.adverts, wanted.metadata_proxy)

    def plan_removal(self, name: str) -> list[Change]:
        """For a namespace that is about to go, or has gone."""
        self._ha.pop(name, None)
        return self._member(name).plan_removal(name) + self._plan_guest_services(name, (), False)

    def leftovers(self) -> set[str]:
        """The namespaces that there are files or daemons for."""
        configs = state_files.listing(self._settings.adverts.confs_path)
        advertised = (file.removesuffix(paths.RADVD_SUFFIX) for file in configs)
        return {
            *self._metadata.members(),
            *self._members(),
            *(f"qrouter-{router_id}" for router_id in advertised if _is_router_id(router_id)),
        }

    def maintain(self) -> list[str]:
        """Respawn what belongs to no single namespace. Returns lines for the log."""
        return self._later.take_failures() + self._watch_keeper() + self._metadata.maintain()

    def _watch_keeper(self) -> list[str]:
        """The daemons go with the keeper's container, and must not wait for each router's next check."""
        news = self._runtime.keeper and self._runtime.keeper.news()
        if not news:
            return []
        lines = [news.text]
        if news.is_new and self._settings.metadata.respawn_at_once:
            for name in filter(netns.exists, {**self._ha, **self._adverts}):
                changes = self._member(name).plan(name, self._ha[name]) if name in self._ha else []
                if name in self._adverts:
                    changes += self._plan_adverts(name, self._adverts[name])
                for change in changes:
                    try:
                        change.run()
                    except DataplaneError as error:
                        lines.append(f"{name}: {error}")
        return lines

    def flush(self) -> None:
        """Wait for the delayed reloads."""
        self._later.wait()
        if failures := self._later.take_failures():
            raise DataplaneError("; ".join(failures))

    def set_drained(self, name: str, drained: bool) -> None:
        """A drained member leaves its VRRP group, until further notice and across restarts."""
        member = self._member(name)
        if member.namespace() != name:
            raise DataplaneError(f"{name} is not the namespace of an HA router on this host")
        if drained:
            member.drain(name)
            return
        member.undrain()
        if (vrrp := self._ha.get(name)) and netns.exists(name):
            for change in member.keepalived.plan(name, vrrp, drained=False):
                change.run()

    def drained(self) -> set[str]:
        return {name for name, member in self._members().items() if member.is_drained()}

    def release(self) -> list[str]:
        """Prepare for a stock agent that starts next. All daemons keep serving. Returns lines for the log."""
        if self._settings.keeper_path not in (None, self._settings.state_path):
            raise DataplaneError(
                "the stock agent cannot adopt daemons whose files are outside state_path: "
                "stop the keeper, unset [l3agent] keeper_path, and run this again"
            )
        self._later.wait()
        lines = self._later.take_failures()
        for name, member in self._members().items():
            try:
                lines += member.release(name)
            except DataplaneError as error:
                lines.append(f"{name}: {error}")
        return lines

    def released(self, name: str) -> bool:
        """Whether the stock agent's daemons do all that ours did in this namespace."""
        if not netns.exists(name):
            return True
        member = self._member(name)
        if member.namespace() == name:
            if not member.released():
                return False
            if not member.keepalived.is_primary(name):
                # The stock agent runs no proxy on a standby.
                return True
        proxy = StockProxy(owner_id(name), self._runtime)
        if name not in self._metadata.members() or proxy.serves(name):
            return True
        member.prompt_stock_monitor()
        return False

    def finish_release(self, name: str) -> None:
        """Drop what is still ours. The listener goes with the next reload: see `flush`."""
        member = self._member(name)
        if member.namespace() == name:
            member.forget()
        if _faces_guests(name):
            radvd.Radvd(owner_id(name), self._runtime).forget()
            self._metadata.leave(name)

    def close(self) -> None:
        """Finish the delayed reloads, and leave the daemons running."""
        self._later.wait()

    def _plan_guest_services(
        self, name: str, adverts: tuple[RouterAdvertisement, ...], proxy: bool
    ) -> list[Change]:
        if not _faces_guests(name):
            return []
        if adverts:
            self._adverts[name] = adverts
        else:
            self._adverts.pop(name, None)
        proxying = guarded("metadata proxy", lambda: self._metadata.plan(name, proxy))
        return self._plan_adverts(name, adverts) + proxying

    def _plan_adverts(self, name: str, adverts: tuple[RouterAdvertisement, ...]) -> list[Change]:
        return guarded("radvd", lambda: radvd.Radvd(owner_id(name), self._runtime).plan(name, adverts))

    def _member(self, name: str) -> HaMember:
        return HaMember(owner_id(name), self._runtime)

    def _members(self) -> dict[str, HaMember]:
        router_ids = {
            entry.partition(".")[0] for entry in state_files.listing(self._settings.vrrp.confs_path)
        }
        members = (
            self._member(f"qrouter-{router_id}") for router_id in router_ids if _is_router_id(router_id)
        )
        return {name: member for member in members if (name := member.namespace())}
