"""What a job comes to: a namespace's update, its removal, or both if it was built for another purpose."""

import contextlib
import functools
from collections.abc import Container

from l3agent.dataplane import fip_link
from l3agent.dataplane.change import Change
from l3agent.dataplane.driver import Host
from l3agent.dataplane.engine import Task
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import NamespacePass, Steps, awaiting, waiting_for
from l3agent.dataplane.namespace_update import NamespaceUpdate
from l3agent.model.components import NamespaceId
from l3agent.state.namespace import Absent
from l3agent.state.network import is_port


def remove(
    host: Host, outside: Netlink, work: NamespacePass, name: NamespaceId, departing: Container[str] = ()
) -> Steps:
    """Remove a namespace with its daemons and ports.

    Devices go before the name does: any open socket would keep a namespace alive and answering.

    `departing` are the `fpr-` devices that a dry run counts as gone.
    """
    present = links.Links()
    if netns.exists(name):
        with Netlink.open(name) as netlink:
            present = links.read_all(netlink)
    # A router that the service cannot parse keeps its last good state, and so its way out.
    work.in_use = any(device.startswith("fpr-") and device not in departing for device in present)
    if work.in_use:
        return
    # keepalived resigns as it stops, so that a peer takes over at once.
    daemons = [change for driver in host.drivers for change in driver.plan_removal(name)]
    yield from work.in_thread(host.runtime.pool, work.require, daemons)
    if name.is_qrouter:
        with host.fip_lock.shared():
            fip_link.retire(work, name.owner_id)
    known = {*filter(is_port, present), *host.plugged.get(name, ())}
    if steps := host.interfaces.review(outside, name, (), present, known):
        yield from work.plug(host.plugger, steps)
    if work.failures:
        return
    if not work.dry_run:
        yield from awaiting(host.forget(name))
    if netns.is_named(name):
        work.require([Change("remove", "namespace", name, functools.partial(netns.remove, name))])


def run_pass(host: Host, task: Task) -> Steps:
    """The steps of one job."""
    work, job = task.work, task.job
    with Netlink(netns.HOST) as outside:
        if isinstance(job, Absent):
            if job.name.is_fip:
                yield from waiting_for(other.done for name, other in task.batch.items() if not name.is_fip)
            yield from remove(host, outside, work, job.name, job.presumed_gone if work.dry_run else ())
            return
        with contextlib.closing(NamespaceUpdate(host, work, job)) as update:
            if not update.open():
                yield from remove(host, outside, work, job.name)
            task.cleared.set_result(None)
            # When a router changes its type, ports and daemons pass from one of its namespaces to the other.
            both = (NamespaceId.qrouter(job.name.owner_id), NamespaceId.snat(job.name.owner_id))
            yield from waiting_for(task.batch[name].cleared for name in both if name in task.batch)
            if not work.broken:
                yield from update.run(outside, task.fip)
