"""The driver for keepalived and conntrackd."""

from collections.abc import Iterable

from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import state_files
from l3agent.dataplane.daemons.driver import DaemonDriver
from l3agent.dataplane.daemons.ha_member import HaMember
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.daemons import Vrrp
from l3agent.state.namespace import Namespace


class HaDriver(DaemonDriver):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # As last planned, so that the end of a drain need not wait for the next pass.
        self._planned: dict[NamespaceId, Vrrp] = {}

    def member(self, name: NamespaceId) -> HaMember:
        return HaMember(name.owner_id, self._runtime)

    def plan(self, wanted: Namespace, primary: bool | None) -> list[Change]:
        if not wanted.vrrp:
            return self.plan_removal(wanted.name)
        self._planned[wanted.name] = wanted.vrrp
        return self.member(wanted.name).plan(wanted.name, wanted.vrrp)

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        self._planned.pop(name, None)
        return self.member(name).plan_removal(name)

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        return self.member(wanted.name).pids() if wanted.vrrp else ()

    def leftovers(self) -> list[NamespaceId]:
        entries = state_files.listing(self._runtime.settings.vrrp.confs_path)
        routers = NamespaceId.among({NamespaceId.qrouter(entry.partition(".")[0]) for entry in entries})
        return [name for router in routers if (name := self.member(router).namespace())]

    def set_drained(self, name: NamespaceId, drained: bool) -> None:
        """A drained member leaves its VRRP group, until further notice and across restarts."""
        member = self.member(name)
        if member.namespace() != name:
            raise DataplaneError(f"{name} is not the namespace of an HA router on this host")
        if drained:
            return member.drain(name)
        member.undrain()
        if (vrrp := self._planned.get(name)) and netns.exists(name):
            for change in member.keepalived.plan(name, vrrp, drained=False):
                change.run()

    def drained(self) -> set[NamespaceId]:
        return {name for name in self.leftovers() if self.member(name).is_drained()}

    def release(self) -> list[str]:
        lines = []
        for name in self.leftovers():
            try:
                lines += self.member(name).release(name)
            except DataplaneError as error:
                lines.append(f"{name}: {error}")
        return lines

    def finish_release(self, name: NamespaceId) -> None:
        if (member := self.member(name)).namespace() == name:
            member.forget()
