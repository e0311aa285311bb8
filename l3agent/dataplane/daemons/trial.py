"""The throwaway namespace in which a daemon is tried."""

from l3agent.dataplane.linux import addresses, links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.model.components import NamespaceId
from l3agent.model.values import Cidr
from l3agent.state.namespace import carry_out
from l3agent.state.network import TRIAL_PREFIX, Address

TIMEOUT = 20
# The two ends of one veth pair, so nothing leaves the namespace.
NEAR, FAR = "ha-00000000-00", "qr-00000000-00"
ADDRESS = Address(NEAR, Cidr("192.0.2.1/24"))


def name_of(number: int) -> NamespaceId:
    return NamespaceId.qrouter(f"{TRIAL_PREFIX}{number:012}")


def build(name: NamespaceId) -> None:
    netns.create(name)
    with Netlink.open(name) as netlink:
        netlink.write.link("add", ifname=NEAR, kind="veth", peer={"ifname": FAR})
        for link in (devices := links.read_all(netlink)).values():
            links.update(netlink, link, state="up")
        carry_out(addresses.plan(netlink, devices, (), [ADDRESS]))
