"""The long-lived parts of the dataplane, which every job shares."""

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons import Daemons
from l3agent.dataplane.linux.announcer import Announcer
from l3agent.dataplane.linux.ha_watch import HaWatch
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.sysctls import KeptSysctls
from l3agent.dataplane.nftables import Netfilter
from l3agent.dataplane.ports.driver import InterfaceDriver
from l3agent.dataplane.ports.linuxbridge import LinuxBridge
from l3agent.state.network import ProxiedAddress


def _driver(settings: DataplaneSettings) -> InterfaceDriver:
    if settings.interface_driver == "linuxbridge":
        return LinuxBridge()
    from l3agent.dataplane.ports.openvswitch import OpenVswitch

    return OpenVswitch(settings.ovs)


class Drivers:
    def __init__(self, settings: DataplaneSettings) -> None:
        self.driver = _driver(settings)
        self.netfilter = Netfilter()
        self.daemons = Daemons(settings)
        self.ha_watch = HaWatch()
        self.announcer = Announcer(self.driver.is_wired)
        self._sysctls = KeptSysctls()
        # By namespace. Both only make things prompt: a sweep, or the next ARP request, does the rest.
        self.plugged: dict[str, frozenset[str]] = {}
        self.announced: dict[str, frozenset[ProxiedAddress]] = {}

    def netlink(self, namespace: str) -> Netlink:
        return Netlink(namespace, self._sysctls.of(namespace))

    def forget(self, namespace: str) -> None:
        self._sysctls.forget(namespace)
        self.announcer.retain(namespace, ())
        self.ha_watch.forget(namespace)
        self.netfilter.forget(namespace)
        self.plugged.pop(namespace, None)
        self.announced.pop(namespace, None)

    def close(self) -> None:
        self._sysctls.close()
        self.announcer.close()
        self.ha_watch.close()
        self.daemons.close()
        self.netfilter.close()
        self.driver.close()
