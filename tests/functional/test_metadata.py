"""A guest's request to a stand-in metadata address, through the redirect and the proxy."""

import contextlib
import json
from http.client import HTTPConnection

from l3agent.features.metadata.feature import MetadataSettings
from lab.waiting import wait_for
from tests.functional import handmade
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.ha import FAST, HaTestCase
from tests.functional.support.hosts import METADATA_IPV4, METADATA_IPV6

PROXY = {"enable_metadata_proxy": True}
# Link-local like the real address, so that a guest needs the advertised route to it.
LINK_LOCAL = "fe80::db8:fe"


def ask(guest, address):
    """The status, with the guest's address and the router's id as the backend saw them. None if no answer."""
    with contextlib.closing(HTTPConnection(address, 80, timeout=10)) as connection:
        try:
            with guest.entered():
                connection.connect()
        except OSError:
            return None
        connection.request("GET", "/", headers={"X-Neutron-Router-ID": "forged"})
        response = connection.getresponse()
        seen = dict(json.load(response)) if response.status == 200 else {}
        return response.status, seen.get("x-forwarded-for"), seen.get("x-neutron-router-id")


def start_backend(test, host):
    host.state_path.mkdir(exist_ok=True)
    test.addCleanup(handmade.Backend(host.settings.of(MetadataSettings).socket).stop)


class MetadataTest(CloudTestCase):
    def test_each_kind_of_router_serves_both_families(self):
        cloud = self.cloud
        host = cloud.host(DEFAULT=PROXY, **FAST)
        start_backend(self, host)
        guests = {}
        for distributed in (False, True):
            for ha in (False, True):
                network = cloud.network("10.1.1.0/24", "2001:db8:1::/64")
                router = cloud.router(None, network, hosts=[host], distributed=distributed, ha=ha)
                guests[router] = cloud.vm(network, host)
        host.apply()
        for router, guest in guests.items():
            for address, source in ((METADATA_IPV4, guest.ipv4), (METADATA_IPV6, guest.ipv6)):
                answer = wait_for(lambda vm=guest, to=address: ask(vm, to), "an answer", 30)
                self.assertEqual((200, source, router.id), answer)

    def test_the_rate_limit_needs_exactly_one_family(self):
        limits = {"rate_limit_enabled": True, "base_query_rate_limit": 2, "base_window_duration": 600}
        host = self.cloud.host(DEFAULT=PROXY, metadata_rate_limiting=limits)
        start_backend(self, host)
        network = self.cloud.network("10.1.1.0/24")
        self.cloud.router(None, network, hosts=[host])
        guest = self.cloud.vm(network)
        for versions, last in (("4", 429), ("4,6", 200)):
            host.configure({"metadata_rate_limiting": {"ip_versions": versions}})
            host.apply()
            wait_for(lambda: len(handmade.processes(f"haproxy -f {host.state_path}")) == 1, "the reload", 20)
            self.assertEqual([200, 200, last], [ask(guest, METADATA_IPV4)[0] for _ in range(3)])


class HaMetadataTest(HaTestCase):
    def test_link_local_requests_are_served_before_and_after_a_failover_with_no_agent(self):
        self.build({"l3agent": FAST["l3agent"] | {"metadata_ipv6_address": LINK_LOCAL}}, **PROXY)
        self.join()
        for host in (self.first, self.second):
            start_backend(self, host)
            host.stop()
        self.vm.sysctl({"net/ipv6/conf/eth0/accept_ra_rt_info_max_plen": 128})
        self.vm.ip("link set eth0 down", "link set eth0 up", "route replace default via 10.1.1.1")
        wait_for(lambda: self.vm.show(f"-6 route show {LINK_LOCAL}"), "the advertised route", 20)
        own = next(address for address in self.vm.addresses() if address.startswith("fe80:"))
        for fails_over in (False, True):
            if fails_over:
                self.fail_over(self.first, self.second)
            self.assertEqual((200, own, self.router.id), ask(self.vm, f"{LINK_LOCAL}%eth0"))
            self.assertEqual((200, self.vm.ipv4, self.router.id), ask(self.vm, METADATA_IPV4))
