"""Which components a stock reply stands for, and the numbers that they are given."""

import uuid

import testtools

from l3agent.agent.tracker import LinkPairs
from l3agent.model.components import QUERIED_TYPES
from l3agent.model.host import HostSettings
from l3agent.model.router import parse_router
from l3agent.model.values import Cidr
from l3agent.routers.component import component_here

ID = str(uuid.uuid4())
PORT = {"id": ID, "network_id": ID, "mac_address": "fa:16:3e:00:00:01", "fixed_ips": []}
HERE, AWAY = ({"gw_port": PORT, "gw_port_host": host} for host in ("here", "away"))
DVR, MEMBER = {"distributed": True}, {"ha": True, "_ha_interface": PORT}


class PlacementTest(testtools.TestCase):
    def test_components_by_mode(self):
        for fields, mode, expected in (
            ({}, "legacy", ["legacy"]),
            ({}, "dvr_snat", ["legacy"]),
            ({}, "dvr", []),
            ({"admin_state_up": False}, "legacy", []),
            (MEMBER, "legacy", ["legacy"]),
            ({"ha": True}, "dvr_snat", []),
            (DVR | HERE, "legacy", []),
            (DVR | HERE, "dvr", ["distributed"]),
            (DVR | HERE, "dvr_no_external", ["distributed"]),
            (DVR | HERE, "dvr_snat", ["centralized", "distributed"]),
            (DVR | AWAY, "dvr_snat", ["distributed"]),
            (DVR | MEMBER, "dvr_snat", ["centralized", "distributed"]),
            (DVR | MEMBER | AWAY, "dvr_snat", ["centralized", "distributed"]),
            (DVR | HERE | {"ha": True}, "dvr_snat", ["distributed"]),
        ):
            kinds = [
                component_here(parse_router({"id": ID} | fields), side, HostSettings("here", mode))
                for side in QUERIED_TYPES
            ]
            self.assertEqual(expected, list(filter(None, kinds)), (fields, mode))


class LinkPairTest(testtools.TestCase):
    def test_many_routers_get_distinct_pairs_and_keep_those_found_in_the_kernel(self):
        pairs, ids = LinkPairs(), [str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))) for n in range(3000)]
        pairs.adopt(
            {f"fpr-{ids[-1][:10]}": Cidr("169.254.64.6/31"), f"fpr-{ids[-2][:10]}": Cidr("10.0.0.0/31")}
        )
        given = [pairs.of(router_id) for router_id in ids]
        self.assertEqual((3000, "169.254.64.6/31"), (len(set(given)), given[-1]))
        self.assertTrue(all(Cidr("169.254.64.0/18").holds(pair.ip) for pair in given))
        self.assertEqual([True, False], [pairs.release(ids[0]) for _ in range(2)])
