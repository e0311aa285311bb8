"""The removal of one namespace, in two halves around the batch's port work."""

import functools
from collections.abc import Container

from l3agent.dataplane import fip_link
from l3agent.dataplane.change import Change
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.ports.driver import PortStep
from l3agent.state.names import is_port, owner_id


class NamespaceRemoval:
    """Devices go before the name does: any open socket would keep a namespace alive and answering."""

    def __init__(self, tools: Drivers, attempt: NamespacePass, departing: Container[str] = ()) -> None:
        """`departing` are the `fpr-` devices that a dry run counts as gone."""
        self._tools, self.attempt, self._departing = tools, attempt, departing

    def begin(self, host: Netlink) -> list[PortStep]:
        tools, name = self._tools, self.attempt.namespace
        present = links.Links()
        if netns.exists(name):
            with Netlink(name) as netlink:
                present = links.read_all(netlink)
        # A router that the service cannot parse keeps its last good state, and so its way out.
        self.attempt.in_use = any(
            device.startswith("fpr-") and device not in self._departing for device in present
        )
        if self.attempt.in_use:
            return []
        # keepalived resigns as it stops, so that a peer takes over at once.
        self.attempt.require(tools.daemons.plan_removal(name))
        if name.startswith("qrouter-"):
            fip_link.retire(self.attempt, owner_id(name))
        known = {*filter(is_port, present), *tools.plugged.get(name, ())}
        return tools.driver.review(host, name, (), present, known)

    def finish(self) -> None:
        name = self.attempt.namespace
        if self.attempt.in_use or self.attempt.failures:
            return
        if not self.attempt.dry_run:
            self._tools.forget(name)
        if netns.is_named(name):
            self.attempt.require([Change("remove", "namespace", name, functools.partial(netns.remove, name))])

    def close(self) -> None:
        pass
