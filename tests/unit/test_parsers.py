"""Whatever comes in, a parser gives a value or our own error."""

import copy
import ipaddress
import json
from pathlib import Path

import fixtures
import msgspec
import testtools
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from l3agent.errors import MalformedInput, RefusedCall
from l3agent.features import registry
from l3agent.features.port_forwarding import PortForwarding
from l3agent.features.qos import QosPolicy
from l3agent.features.radvd.feature import RouterAdvertisement, RouterAdvertisements
from l3agent.model import parsing
from l3agent.model import router as neighbours
from l3agent.model.host import HostSettings
from l3agent.model.router import RouterInfo, parse_router
from l3agent.model.values import IP, Cidr, Mac
from l3agent.privsep import context
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.distributed import DistributedDvrComponent, table_index
from l3agent.routers.legacy import LegacyRouter
from l3agent.rpc.saved import SavedReplies, read_json

CAPTURE = Path(__file__).parents[1] / "captures/dvr-dual-stack/cmp1"
ROUTER = json.loads((CAPTURE / "sync_routers.json").read_text())[0]
SUBNET, PORTS = next(iter(json.loads((CAPTURE / "get_ports_by_subnet.json").read_text()).items()))
FORWARDING = {
    "versioned_object.name": "PortForwarding",
    "versioned_object.data": {
        "id": "1",
        "floatingip_id": "2",
        "protocol": "tcp",
        "internal_ip_address": "10.0.0.5",
        "external_port_range": "80:82",
        "internal_port_range": "8080:8082",
    },
}

NEAR_MISSES = [
    "",
    "::",
    "::/64",
    "0.0.0.0/0",
    "10.0.0.1",
    "10.0.0.1/33",
    "fe80::1%lo",
    "1.2.3.4\n",
    "\ud800",
    "\0",
    "٣",
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(NEAR_MISSES)
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)
)
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)


def paths(value, path=()):
    yield path
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield from paths(child, (*path, key))


def damaged(sample):
    """The sample with one part replaced or left out."""

    def damage(path, value, drop):
        root = parent = [copy.deepcopy(sample)]
        *way, last = (0, *path)
        for key in way:
            parent = parent[key]
        parent[last] = value
        if drop and path:
            del parent[last]
        return root[0]

    return st.builds(damage, st.sampled_from(list(paths(sample))), JSON, st.booleans())


class Accepting:
    def reconcile(self, jobs, dry_run):
        return []


class PropertyTest(testtools.TestCase):
    @seeded
    @given(damaged(ROUTER))
    def test_a_router_that_parses_gives_jobs_that_the_dataplane_accepts(self, raw):
        try:
            router = parse_router(raw)
        except MalformedInput as error:
            self.assertIn("router", str(error))
            return
        facts, host = RouterInfo(router, router.agent_gateway), HostSettings("cmp1", "dvr_snat")
        for component in (
            LegacyRouter(facts, host),
            CentralizedDvrComponent(facts, host),
            DistributedDvrComponent(facts, host, Cidr("169.254.64.0/31")),
        ):
            try:
                job = component.namespace()
            except MalformedInput:
                self.assertTrue(router.ha)
            else:
                self.assertEqual(
                    context.encode([]),
                    context.serve(Accepting(), "reconcile", context.encode(([job], False))),
                )

    @seeded
    @given(damaged(PORTS), damaged([FORWARDING]), JSON)
    def test_the_other_parsers(self, ports, forwardings, anything):
        for parse, kind in (
            (lambda: neighbours.parse_subnet_ports(ports, SUBNET), tuple),
            (lambda: parsing.parse_objects(forwardings, PortForwarding), tuple),
            (lambda: parsing.parse_objects([anything], QosPolicy), tuple),
            (lambda: parsing.parse(anything, neighbours.ArpUpdate, "ARP update"), neighbours.ArpUpdate),
        ):
            try:
                self.assertIsInstance(parse(), kind)
            except MalformedInput as error:
                self.assertTrue(str(error))

    @seeded
    @given(st.ip_addresses(), st.integers(0, 32))
    def test_addresses_agree_with_the_standard_library(self, address, length):
        network = ipaddress.ip_network((address, length), strict=False)
        cidr = Cidr(f"{address.exploded}/{length}")
        self.assertEqual(network, ipaddress.ip_network(cidr.network))
        self.assertTrue(cidr.holds(IP(str(network[-1]))))


class ValueTest(testtools.TestCase):
    def test_stock_table_numbers(self):
        known = {"10.0.0.1/24": 167772161, "169.254.64.1/31": 2852012033, "2001:db8::1/64": 200624052}
        self.assertEqual(known, {text: table_index(Cidr(text)) for text in known})

    def test_link_local_address(self):
        self.assertEqual("fe80::f816:3eff:fe7f:a199", Mac("FA-16-3E-7F-A1-99").link_local)

    def test_limits(self):
        routes = [{"destination": "10.0.0.0/8", "nexthop": "10.0.0.1"}] * (parsing.MAX_PER_ROUTER + 1)
        error = self.assertRaises(MalformedInput, parse_router, ROUTER | {"routes": routes})
        self.assertIn("length <= 30000 - at `routes`", str(error))
        nested = []
        for _ in range(1000):
            nested = [nested]
        self.assertIn(
            "nested", str(self.assertRaises(MalformedInput, parsing.parse_objects, nested, QosPolicy))
        )


class PrivilegeTest(testtools.TestCase):
    def test_names_and_paths_that_are_not_ours_are_refused(self):
        namespace = LegacyRouter(RouterInfo(parse_router(ROUTER)), HostSettings("net1", "legacy")).namespace()
        adverts = RouterAdvertisements((RouterAdvertisement("qr-00000000-00", None, ()),))
        job = msgspec.msgpack.decode(context.encode(namespace.with_state(adverts)))
        for path, value in (
            (["name"], "../../proc/1/ns/net"),
            (["name"], f"qdhcp-{ROUTER['id']}"),
            (["name"], f"qrouter-{ROUTER['id']}\n"),
            (["ports", 0, "device"], "eth0"),
            (["sysctls", 0, 0], "kernel/modules_disabled"),
            (["sysctls", 0, 0], "net/ipv4/conf/all/../../../../kernel/panic"),
            (["layout", "addresses", 0, "cidr"], "10.0.0.1/24; flush ruleset"),
            (["states", 0, "each", 0, "device"], "qr-x {}; include"),
            (["states", 0, "type"], "Unheard"),
        ):
            bad = parent = copy.deepcopy(job)
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = value
            error = self.assertRaises(
                RefusedCall, context.serve, Accepting(), "reconcile", context.encode(([bad], False))
            )
            self.assertIn("device" if "each" in path else path[0], str(error))
        self.assertRaises(RefusedCall, context.serve, Accepting(), "__init__", context.encode(()))


class SavedFileTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = Path(self.useFixture(fixtures.TempDir()).path)
        self.path = self.directory / "sync_routers.json"

    def test_files_as_people_save_them(self):
        text = json.dumps([ROUTER], indent=1).replace("\n", "\r\n") + "\r\n "
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            self.path.write_bytes(text.encode(encoding))
            self.assertEqual([ROUTER], SavedReplies(self.directory, registry.snapshot_parts()).routers)

    def test_bad_files_name_the_cause(self):
        for content, cause in (
            (b"", "is not JSON"),
            (b'[{"id": "\xff"}]', "is not JSON"),
            (b"{}", "expected a list"),
            (b"[" * 33 + b"]" * 33, "nested deeper than 32"),
            (b"[" * 100_000, "nested deeper"),
        ):
            self.path.write_bytes(content)
            self.assertIn(cause, str(self.assertRaises(MalformedInput, SavedReplies, self.directory, [])))
        with self.path.open("wb") as sparse:
            sparse.truncate(parsing.MAX_FILE_BYTES + 1)
        self.assertIn("at most 256 MiB", str(self.assertRaises(MalformedInput, read_json, self.path)))

    def test_nesting_up_to_the_limit_is_read(self):
        self.path.write_text(text := "[" * 32 + "]" * 32)
        self.assertEqual(json.loads(text), read_json(self.path))

    def test_a_later_format_is_refused(self):
        self.path.write_text("[]")
        (self.directory / "snapshot.json").write_text('{"format": 2}')
        self.assertIn(
            "format 1 only", str(self.assertRaises(MalformedInput, SavedReplies, self.directory, []))
        )
