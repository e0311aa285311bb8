"""The removal of one namespace."""

import functools
from collections.abc import Container

from l3agent.dataplane import fip_link
from l3agent.dataplane.change import Change
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.scheduling import Steps
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.names import is_port


def remove(
    drivers: Drivers, host: Netlink, attempt: NamespacePass, name: NamespaceId, departing: Container[str] = ()
) -> Steps:
    """Devices go before the name does: any open socket would keep a namespace alive and answering.

    `departing` are the `fpr-` devices that a dry run counts as gone.
    """
    present = links.Links()
    if netns.exists(name):
        with Netlink.open(name) as netlink:
            present = links.read_all(netlink)
    # A router that the service cannot parse keeps its last good state, and so its way out.
    attempt.in_use = any(device.startswith("fpr-") and device not in departing for device in present)
    if attempt.in_use:
        return
    # keepalived resigns as it stops, so that a peer takes over at once.
    yield from attempt.aside(drivers.daemon_pool, attempt.require, drivers.daemons.plan_removal(name))
    if name.is_qrouter:
        with drivers.fip_lock.shared():
            fip_link.retire(attempt, name.owner_id)
    known = {*filter(is_port, present), *drivers.plugged.get(name, ())}
    if steps := drivers.interfaces.review(host, name, (), present, known):
        yield from attempt.plug(drivers.plugger, steps)
    if attempt.failures:
        return
    if not attempt.dry_run:
        drivers.forget(name)
    if netns.is_named(name):
        attempt.require([Change("remove", "namespace", name, functools.partial(netns.remove, name))])
