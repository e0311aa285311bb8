"""The end-to-end rows: DVR routers on a compute host, and a real Neutron server.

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
from lab.fabric import OUTSIDE, OUTSIDE_IPV4
from lab.hosts import Agent
from lab.waiting import wait_equal
from tests.fullstack.plugin_support.rows import Rows
from tools.benchmark import packets
from tools.benchmark.bench import Bench
from tools.benchmark.machine import EXTERNAL_VLAN, BenchHost
from tools.benchmark.replay import EXTERNAL

Row = dict[str, Any]

_HOST, _TENANT_VLAN = "cmp1", 10


def _address(port: Row) -> str:
    return str(next(iter(port["_addresses"].values())))


class _Cloud:
    """Written straight into the database: the API would take minutes."""

    def __init__(self, routers: int, spare_vms: int) -> None:
        engine, schema = sa.create_engine(config.DATABASE_URL), sa.MetaData()
        schema.reflect(engine)
        with Rows(engine, schema.tables, 0) as rows:
            for host in ("net1", _HOST):
                rows.host(host)
            self.external = rows.network(EXTERNAL, external=True)
            outside = rows.subnets(self.external)
            # The upstream router has the first address.
            rows.port(outside, "upstream")
            self.agent_gateway = rows.agent_gateway(_HOST, outside)
            for _ in range(routers):
                router = rows.router(["net1"])
                rows.gateway(router, outside)
                for cidr in ("10.2.0.0/16", "10.1.0.0/16"):
                    subnets = rows.subnets(rows.network(cidr))
                    self.interface = rows.interface(router, subnets)
                self.vm = rows.port(subnets, host=_HOST)
                self.floating_ip = rows.floating_ip(router, self.vm)
            self.spare_vms = [rows.port(subnets, host=_HOST) for _ in range(spare_vms)]
        self.router_ids = [router["id"] for router in rows.all["routers"]]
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


def _new_floating_ip(bench: Bench, host: BenchHost, cloud: _Cloud, vm: Row) -> float:
    floating_ip = bench.lab.api.floating_ip(cloud.external)
    associate = functools.partial(bench.lab.api.update, "floatingips", floating_ip["id"], port_id=vm["id"])
    with ThreadPoolExecutor(1) as pool:
        notified = pool.submit(_notified_at, associate)
        answered = packets.first_answer(floating_ip["floating_ip_address"], lambda: None)
    host.wait_programmed(cloud.router_ids[-1:], notified.result())
    wait_equal("ACTIVE", lambda: bench.lab.api.show("floatingips", floating_ip["id"])["status"], "its status")
    bench.lab.api.delete("floatingips", floating_ip["id"])
    host.wait_programmed(cloud.router_ids[-1:], answered)
    return (answered - notified.result()) * 1000


def real_server(bench: Bench, agent: Agent) -> None:
    lab, sizes = bench.lab, bench.sizes
    bench.stop_replay()
    if not lab.database.service.running:
        lab.database.start()
    if lab.server.running:
        lab.server.stop()
    lab.database.sql("drop database neutron; create database neutron", "mysql")
    lab.server.configure(
        "l3agent-router" if agent == "l3agent" else "router", {"DEFAULT": {"agent_down_time": 86400}}
    )
    if not lab.database.sql("show tables"):
        lab.database.migrate(lab.server.venv, lab.server.config_file)
    lab.server.start(wait=False)
    cloud = _Cloud(sizes.real_routers, 1)
    with bench.host(_HOST, agent) as host:
        lab.server.wait()
        host.start()
        host.wait_synced(cloud.router_ids)
        host.connect(
            {
                f"qr-{cloud.interface['id'][:11]}": _TENANT_VLAN,
                f"fg-{cloud.agent_gateway['id'][:11]}": EXTERNAL_VLAN,
            }
        )
        gateway, (spare,) = _address(cloud.interface), cloud.spare_vms
        guest = host.boot_guest(_TENANT_VLAN, cloud.vm["mac_address"], [_address(cloud.vm)], gateway)
        host.boot_guest(_TENANT_VLAN, spare["mac_address"], [_address(spare)], gateway)
        restarts = []
        for _ in range(sizes.rounds if agent == "l3agent" else 1):
            host.stop()
            host.start()
            restarts.append(host.wait_synced(cloud.router_ids) - host.started_at)
        host.wait_proxies(cloud.router_ids)
        seen = functools.partial(probes.tcp_source, guest, OUTSIDE, OUTSIDE_IPV4)
        wait_equal(cloud.floating_ip["floating_ip_address"], seen, "TCP through the floating IP", 60)
        bench.record("real_server.restart_s", agent, len(cloud.router_ids), restarts)
        samples = [_new_floating_ip(bench, host, cloud, spare) for _ in range(sizes.rounds + 2)]
        bench.record("real_server.floating_ip_ms", agent, len(cloud.router_ids), samples)
