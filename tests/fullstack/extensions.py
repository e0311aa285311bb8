"""Each agent extension on a DVR router, driven through the REST API."""

import functools

from lab import probes
from lab.fabric import OUTSIDE_IPV4
from lab.waiting import wait_equal
from tests.fullstack.tenants import (
    UPSTREAM,
    wait_paths,
)


class Extensions:
    """Tests for a scenario whose `dvr` is a dual-stack tenant in the external network's IPv6 scope."""

    def test_conntrack_helper(self):
        tftp = functools.partial(probes.tftp_answered, self.dvr.inner, self.lab.outside, OUTSIDE_IPV4)
        self.assertFalse(tftp())
        collection = f"routers/{self.dvr.id}/conntrack_helpers"
        helper = self.api.create(collection, protocol="udp", port=69, helper="tftp")
        wait_equal(True, tftp, "TFTP to work", timeout=60)
        self.api.delete(collection, helper["id"])
        wait_equal(False, tftp, "TFTP to fail", timeout=60)

    def test_ndp_proxy(self):
        tenant, outside = self.dvr, self.lab.outside

        def wait_reachable(inner, public):
            def probe(vm):
                outside.ip(f"neighbour flush to {vm.ipv6}")
                return probes.ping(outside, vm.ipv6, timeout=2)

            paths = {
                "inner": (lambda: probe(tenant.inner), inner),
                "public": (lambda: probe(tenant.public), public),
            }
            wait_paths(paths, "the published addresses alone to answer")

        # Upstream has no route to the tenant, and takes its addresses for neighbours.
        on_link = "2001:db8:2::/56 dev ext"
        outside.ip(f"route add {on_link}")
        self.addCleanup(outside.ip, f"route delete {on_link}")
        self.api.update("routers", tenant.id, enable_ndp_proxy=True)
        self.addCleanup(self.api.update, "routers", tenant.id, enable_ndp_proxy=False)
        proxy = self.api.create("ndp_proxies", router_id=tenant.id, port_id=tenant.inner.id)
        wait_reachable(inner=True, public=False)
        self.api.delete("ndp_proxies", proxy["id"])
        wait_reachable(inner=False, public=False)

    def test_port_forwarding(self):
        tenant = self.dvr
        single = tenant.forward("tcp", "2222", "22")
        tenant.forward("udp", "3000:3003", "9000:9003")
        address = tenant.forwarding_ip["floating_ip_address"]

        def path(probe, port, target_port, seen=UPSTREAM):
            return functools.partial(probe, self.lab.outside, tenant.inner, address, port, target_port), seen

        ranged = {offset: path(probes.udp_source, 3000 + offset, 9000 + offset) for offset in range(4)}
        wait_paths({"tcp": path(probes.tcp_source, 2222, 22), **ranged}, "the ports to be forwarded")
        wait_equal(
            "ACTIVE", lambda: self.api.show("floatingips", tenant.forwarding_ip["id"])["status"], "status"
        )
        self.api.update(*single, external_port_range="2223", internal_port_range="23")
        moved = {"old": path(probes.tcp_source, 2222, 22, None), "new": path(probes.tcp_source, 2223, 23)}
        wait_paths(moved, "the forwarding to change")
        self.api.delete(*single)
        wait_paths({"tcp": path(probes.tcp_source, 2223, 23, None), **ranged}, "the forwarding to end")

    def test_rate_limits_of_floating_ip_and_gateway(self):
        tenant, outside = self.dvr, self.lab.outside
        flows = {
            "floating IP out": (tenant.public, outside, OUTSIDE_IPV4),
            "floating IP in": (outside, tenant.public, tenant.address),
            "gateway out": (tenant.inner, outside, OUTSIDE_IPV4),
        }

        def wait_rates(*limits):
            def wrong():
                # The quiet that ends each burst lets the bucket fill for the next.
                pairs = zip(flows.items(), limits, strict=True)
                return [name for (name, flow), kbps in pairs if not probes.holds_to_rate(*flow, kbps, 1)]

            wait_equal([], wrong, f"limits of {limits} kbit/s", timeout=90)

        def attach(policy_id):
            self.api.update("floatingips", tenant.floating_ip["id"], qos_policy_id=policy_id)
            gateway = {"network_id": tenant.external["id"], "qos_policy_id": policy_id}
            self.api.update("routers", tenant.id, external_gateway_info=gateway)

        policy = self.api.create("qos/policies", name="limits")
        rules = f"qos/policies/{policy['id']}/bandwidth_limit_rules"
        egress = self.api.create(rules, direction="egress", max_kbps=1000)
        self.api.create(rules, direction="ingress", max_kbps=2000)
        attach(policy["id"])
        wait_rates(1000, 2000, 1000)
        self.api.update(rules, egress["id"], max_kbps=500)
        wait_rates(500, 2000, 500)
        attach(None)
        wait_rates(None, None, None)
