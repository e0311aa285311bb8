"""Start Nova and Placement on the lab's controller, and build routed networks for them."""

import itertools
import json
import shutil
import sys
import uuid
from pathlib import Path

import requests

from l3agent.segments.model import published_name
from lab import config
from lab.api import L3_AGENT, OVS_AGENT
from lab.waiting import DEADLINE, LabError, wait_for

NOVA_PORT = 8774
PLACEMENT_PORT = 8778
NOVA_URL = f"http://127.0.0.1:{NOVA_PORT}"
PLACEMENT_URL = f"http://127.0.0.1:{PLACEMENT_PORT}"
PHYSICAL_NETWORKS = ("public", "rack1", "rack2", "rack3", "rack4", "edge1", "edge2", "edge3")

_vlans = itertools.count(100)


def _client(url):
    return {"auth_type": "admin_token", "token": "admin", "endpoint": url}


def neutron_config(scheduler="SegmentScheduler"):
    return {
        "DEFAULT": {
            "router_scheduler_driver": f"l3agent.server.segment_scheduler.{scheduler}",
            "send_events_interval": 1,
        },
        "ml2_type_vlan": {"network_vlan_ranges": ",".join(PHYSICAL_NETWORKS)},
        "nova": _client(f"{NOVA_URL}/v2.1"),
        "placement": _client(PLACEMENT_URL),
    }


def call(method, url, body=None, headers=None):
    with requests.Session() as session:
        session.trust_env = False
        reply = session.request(method, url, json=body, headers=headers, timeout=DEADLINE)
    if not reply.ok:
        raise LabError(f"{method} {url}: {reply.status_code} {reply.text[-3000:]}")
    return reply.json() if reply.content else None


def register_agent(lab, host, agent_type, zone="nova", **configurations):
    """Give Neutron the record of a live agent, for a host that only has to be chosen. Returns its id."""
    id = str(uuid.uuid4())
    topic = "l3_agent" if agent_type == L3_AGENT else "N/A"
    lab.database.sql(
        "insert into agents (id, agent_type, `binary`, topic, host, availability_zone, admin_state_up,"
        " created_at, started_at, heartbeat_timestamp, configurations) values"
        f" ('{id}', '{agent_type}', 'none', '{topic}', '{host}', '{zone}', 1, utc_timestamp(),"
        f" utc_timestamp(), utc_timestamp() + interval 1 day, '{json.dumps(configurations)}')"
    )
    return id


def register_switch(lab, host, physical_networks):
    mappings = {name: f"br-{name}" for name in physical_networks}
    return register_agent(lab, host, OVS_AGENT, bridge_mappings=mappings, tunnel_types=[])


class RoutedNetwork:
    """A network with a segment, VLAN or flat, on each of `physical_networks`."""

    def __init__(self, api, physical_networks, flat=False, **fields):
        self.api = api
        self._flat = flat
        first, *others = physical_networks
        provider = {f"provider:{key}": value for key, value in self._provider(first).items()}
        self.id = api.create("networks", **provider, **fields)["id"]
        self.segments = {first: api.find("segments", network_id=self.id)[0]["id"]}
        for name in others:
            self.segments[name] = self.add_segment(name)

    def _provider(self, physical_network):
        kind = (
            {"network_type": "flat"}
            if self._flat
            else {"network_type": "vlan", "segmentation_id": next(_vlans)}
        )
        return {"physical_network": physical_network, **kind}

    def add_segment(self, physical_network):
        return self.api.create("segments", network_id=self.id, **self._provider(physical_network))["id"]

    def subnet(self, segment, cidr, **fields):
        """`segment` is a physical network's name or a segment's id."""
        # With gateways, Neutron rewrites the routes of all the network's subnets for each new one.
        defaults = {"enable_dhcp": False, "gateway_ip": None, "ip_version": 6 if ":" in cidr else 4}
        segment_id = self.segments.get(segment, segment)
        return self.api.create(
            "subnets", network_id=self.id, segment_id=segment_id, cidr=cidr, **defaults | fields
        )

    def port(self, *addresses, host=None, **fields):
        if addresses:
            fields["fixed_ips"] = [{"ip_address": address} for address in addresses]
        if host:
            fields["binding:host_id"] = host
        return self.api.create("ports", network_id=self.id, **fields)


class Stack:
    def __init__(self, lab):
        self.lab = lab
        self.directory = lab.directory / "nova"
        self.nova_conf = self.directory / "nova.conf"
        self.clouds_yaml = self.directory / "clouds.yaml"
        self.nova_service = lab.control.service("nova")
        self.placement_service = lab.control.service("placement")

    def start(self, cache_seconds=60, neutron_url=config.API_URL, placement_url=PLACEMENT_URL):
        """Start afresh, without waiting. The URLs are those that Nova uses."""
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir()
        self._configure(cache_seconds, neutron_url, placement_url)
        python, here = [sys.executable, "-P"], Path(__file__).parent
        self.placement_service.start([*python, here / "serve_placement.py", self.directory, PLACEMENT_PORT])
        self.nova_service.start([*python, here / "serve_nova.py", self.nova_conf, NOVA_PORT])

    def wait(self):
        listens = self.lab.control.listens
        wait_for(lambda: self.placement_service.check() and listens(PLACEMENT_PORT), "Placement")
        wait_for(lambda: self.nova_service.check() and listens(NOVA_PORT), "Nova")

    def stop(self):
        for service in (self.nova_service, self.placement_service):
            if service.running:
                service.kill()

    def _configure(self, cache_seconds, neutron_url, placement_url):
        def database(name):
            return {"connection": f"sqlite:///{self.directory}/{name}.db", "sqlite_synchronous": False}

        settings = {
            "DEFAULT": {"transport_url": "fake:/", "state_path": self.directory, "service_down_time": 86400},
            "api": {"max_limit": 3},
            "api_database": database("api"),
            "database": database("cell"),
            "oslo_concurrency": {"lock_path": self.directory},
            "oslo_messaging_notifications": {"driver": "noop"},
            "neutron": {**_client(neutron_url), "endpoint_override": neutron_url, "http_retries": 0},
            "placement": {**_client(placement_url), "endpoint_override": placement_url},
            "service_user": {**_client(neutron_url), "token": "service", "send_service_user_token": True},
            "scheduler": {"query_placement_for_routed_network_aggregates": True, "max_attempts": 100},
            "l3agent_segments": {"cache_seconds": cache_seconds},
        }
        with config.write(self.nova_conf, settings).open("a") as file:
            file.write(
                "[filter_scheduler]\n"
                "available_filters = nova.scheduler.filters.all_filters\n"
                "available_filters = l3agent.segments.nova.RoutedNetworkFilter\n"
                "enabled_filters = ComputeFilter,RoutedNetworkFilter\n"
            )
        cloud = {
            "auth_type": "admin_token",
            "auth": {"endpoint": config.API_URL, "token": "admin"},
            "network_endpoint_override": config.API_URL,
            "compute_endpoint_override": f"{NOVA_URL}/v2.1",
            "placement_endpoint_override": PLACEMENT_URL,
        }
        self.clouds_yaml.write_text(json.dumps({"clouds": {"lab": cloud}}))

    def ask(self, action, **arguments):
        """Run one of serve_nova's actions."""
        return call("POST", f"{NOVA_URL}/test/{action}", arguments)

    def nova(self, method, path, body=None):
        return call(method, f"{NOVA_URL}/v2.1{path}", body, {"OpenStack-API-Version": "compute 2.53"})

    def placement(self, method, path, body=None):
        headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.18"}
        return call(method, PLACEMENT_URL + path, body, headers)

    def aggregate(self, segment_id):
        aggregates = self.nova("GET", "/os-aggregates")["aggregates"]
        return next((each for each in aggregates if each["name"] == published_name(segment_id)), None)

    def aggregates_of(self, provider):
        return self.placement("GET", f"/resource_providers/{provider}/aggregates")["aggregates"]

    def set_aggregates(self, provider, uuids):
        self.placement("PUT", f"/resource_providers/{provider}/aggregates", list(uuids))

    def inventory(self, segment_id):
        """The total and the reserved count of addresses, or None."""
        if self.placement("GET", f"/resource_providers?uuid={segment_id}")["resource_providers"]:
            inventories = self.placement("GET", f"/resource_providers/{segment_id}/inventories")[
                "inventories"
            ]
            if addresses := inventories.get("IPV4_ADDRESS"):
                return addresses["total"], addresses["reserved"]
        return None

    def wait_published(self, *segment_ids):
        """The inventory is the last thing that Neutron publishes."""
        for id in segment_ids:
            wait_for(lambda id=id: self.inventory(id), f"Neutron to publish segment {id}")
