"""The end-to-end rows: a real Neutron server, with a DVR router on one host and legacy routers on another.

l3agent has the server plugin, and the stock agent the stock server.
"""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kombu
import sqlalchemy as sa

from lab import config, probes
from lab.api import Api
from lab.fabric import OUTSIDE, OUTSIDE_IPV4
from lab.hosts import Agent
from lab.namespaces import Netns
from lab.waiting import wait_equal
from tests.fullstack.plugin_support.rows import Rows
from tools.benchmark import packets
from tools.benchmark.bench import Bench
from tools.benchmark.machine import EXTERNAL_VLAN, BenchHost
from tools.benchmark.replay import EXTERNAL

Row = dict[str, Any]

_HOST, _NETWORK_HOST, _TENANT_VLAN = "cmp1", "net3", 10


def _address(port: Row) -> str:
    return str(next(iter(port["_addresses"].values())))


class _Routers:
    """Shaped like the scripted ones. Traffic goes through the last, which has a spare VM."""

    def __init__(self, rows: Rows, outside: list[Row], count: int, *, distributed: bool) -> None:
        self.ids = []
        for _ in range(count):
            router = rows.router(["net1" if distributed else _NETWORK_HOST], distributed=distributed)
            rows.gateway(router, outside)
            for cidr in ("10.2.0.0/16", "10.1.0.0/16"):
                subnets = rows.subnets(rows.network(cidr))
                self.interface = rows.interface(router, subnets)
            self.vm = rows.port(subnets, host=_HOST)
            self.floating_ip = rows.floating_ip(router, self.vm)
            self.ids.append(router["id"])
        self.spare_vm = rows.port(subnets, host=_HOST)
        self.outer_device = f"qg-{router['gw_port_id'][:11]}"
        if distributed:
            self.outer_device = f"fg-{rows.agent_gateway(_HOST, outside)['id'][:11]}"

    def connect(self, host: BenchHost) -> Netns:
        host.connect({f"qr-{self.interface['id'][:11]}": _TENANT_VLAN, self.outer_device: EXTERNAL_VLAN})
        guest, _ = (
            host.boot_guest(_TENANT_VLAN, vm["mac_address"], [_address(vm)], _address(self.interface))
            for vm in (self.vm, self.spare_vm)
        )
        return guest

    def check(self, host: BenchHost, guest: Netns) -> None:
        host.wait_proxies(self.ids)
        seen = functools.partial(probes.tcp_source, guest, OUTSIDE, OUTSIDE_IPV4)
        wait_equal(self.floating_ip["floating_ip_address"], seen, "TCP through the floating IP", 60)


class _Cloud:
    """Written straight into the database: the API would take minutes."""

    def __init__(self, legacy_routers: int) -> None:
        engine, schema = sa.create_engine(config.DATABASE_URL), sa.MetaData()
        schema.reflect(engine)
        with Rows(engine, schema.tables, 0) as rows:
            for host in ("net1", _NETWORK_HOST, _HOST):
                rows.host(host)
            self.external = rows.network(EXTERNAL, external=True)
            outside = rows.subnets(self.external)
            # The upstream router has the first address.
            rows.port(outside, "upstream")
            self.legacy = _Routers(rows, outside, legacy_routers, distributed=False)
            self.distributed = _Routers(rows, outside, 1, distributed=True)
        engine.dispose()


def _notified_at(action: Callable[[], object]) -> float:
    """When the broker passes on the first notification to the host that `action` causes."""
    times: list[float] = []
    with kombu.Connection(config.TRANSPORT_URL.replace("rabbit:", "amqp:")) as connection:
        exchange = kombu.Exchange("neutron", no_declare=True)
        queue = kombu.Queue("benchmark", exchange, f"l3_agent.{_HOST}", exclusive=True, durable=False)
        with (
            connection.Consumer(queue, on_message=lambda _: times.append(time.time()), no_ack=True),
            ThreadPoolExecutor(1) as pool,
        ):
            done = pool.submit(action)
            try:
                connection.drain_events(timeout=60)
            except TimeoutError:
                done.result()
                raise
    return times[0]


def _new_floating_ip(api: Api, host: BenchHost, cloud: _Cloud) -> float:
    routers, floating_ip = cloud.distributed, api.floating_ip(cloud.external)
    update = functools.partial(api.update, "floatingips", floating_ip["id"], port_id=routers.spare_vm["id"])
    with ThreadPoolExecutor(1) as pool:
        notified = pool.submit(_notified_at, update)
        answered = packets.first_answer(floating_ip["floating_ip_address"], lambda: None)
    host.wait_programmed(routers.ids, notified.result())
    wait_equal("ACTIVE", lambda: api.show("floatingips", floating_ip["id"])["status"], "its status")
    # The next one is for the same VM.
    deleted = time.time()
    api.delete("floatingips", floating_ip["id"])
    host.wait_programmed(routers.ids, deleted)
    return (answered - notified.result()) * 1000


def real_server(bench: Bench, agent: Agent) -> None:
    sizes = bench.sizes
    # The hosts have no OVS agents to keep their rows alive. The pool has its default size.
    extra = {"DEFAULT": {"agent_down_time": 86400, "executor_thread_pool_size": 64}}
    bench.start_server("l3agent-router" if agent == "l3agent" else "router", extra)
    cloud = _Cloud(sizes.real_routers)
    with bench.host(_HOST, agent) as host:
        host.start()
        host.wait_synced(cloud.distributed.ids)
        cloud.distributed.check(host, cloud.distributed.connect(host))
        samples = [_new_floating_ip(bench.lab.api, host, cloud) for _ in range(min(sizes.samples, 5))]
        bench.record("real_server.floating_ip_ms", agent, 1, samples)
    with bench.host(_NETWORK_HOST, agent) as host:
        host.start()
        host.wait_synced(cloud.legacy.ids)
        guest, restarts = cloud.legacy.connect(host), []
        cloud.legacy.check(host, guest)
        for _ in range(1 if agent == "stock" else sizes.restarts[agent]):
            host.stop()
            host.start()
            restarts.append(host.wait_synced(cloud.legacy.ids) - host.started_at)
        cloud.legacy.check(host, guest)
        bench.record("real_server.restart_s", agent, sizes.real_routers, restarts)
