"""The shared haproxies, with requests sent straight to their port."""

import collections
import contextlib
import os
import socket
import subprocess
import threading

from l3agent import files
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.features.metadata import haproxy
from l3agent.features.metadata.feature import MetadataSettings
from tests.functional import handmade
from tests.functional.handmade import GUEST_V4, GUEST_V6, ROUTER_V6, eventually, fetch


class MetadataProxyTest(handmade.SupervisorTestCase):
    def serve(self, *routers, flush=True):
        self.apply(*(router.wanted(metadata_proxy=True) for router in routers), flush=flush)
        return routers[0]

    def wait_for_one_process(self):
        """An old process may accept a connection or two before it has seen its signal."""
        count = self.haproxy_processes
        return eventually(lambda: len(pids := self.running("haproxy")) == count and pids, "the old to end")

    @contextlib.contextmanager
    def no_request_fails(self, router):
        outcomes, stop = collections.Counter(), threading.Event()

        def ask():
            for _ in range(100_000):
                if stop.is_set():
                    return
                try:
                    outcomes[router.served_as()] += 1
                except Exception as error:
                    outcomes[repr(error)] += 1

        def make_progress():
            before = outcomes.total()
            eventually(lambda: outcomes.total() > before + 10, "requests")

        threads = [threading.Thread(target=ask) for _ in range(3)]
        for thread in threads:
            thread.start()
        try:
            make_progress()
            yield
            make_progress()
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        self.assertEqual({router.id: outcomes.total()}, outcomes)

    def start_stock_proxy(self, router):
        config = f"{self.path}/ns-metadata-proxy/{router.id}.conf"
        os.makedirs(self.settings.external_pids, exist_ok=True)
        files.write(
            config,
            f"""global
                daemon
                pidfile {self.settings.external_pids}/{router.id}.pid.haproxy
                maxconn 64
            listen listener
                mode http
                timeout client 30s
                timeout connect 30s
                timeout server 30s
                bind :::9697
                http-request set-header X-Neutron-Router-ID {router.id}
                server metadata {self.settings.of(MetadataSettings).socket}\n""",
        )
        with netns.entered(router.name):
            subprocess.run(["haproxy", "-f", config], check=True)
        eventually(
            lambda: files.read(f"{self.settings.external_pids}/{router.id}.pid.haproxy"), "its pid file"
        )
        count = self.haproxy_processes
        return eventually(
            lambda: len(pids := handmade.processes(config)) == count and pids, "the stock proxy"
        )

    def test_routers_with_the_same_addresses_share_a_process_and_keep_their_ids(self):
        self.restart(metadata_proxy_user="nobody", metadata_proxy_group="65534")
        routers = [self.router() for _ in range(3)]
        self.serve(*routers)
        self.assertEqual([router.id for router in routers], [router.served_as() for router in routers])
        [pid] = self.wait_for_one_process()
        self.assertIn("Uid:\t65534\t65534", files.read(f"/proc/{pid}/status"))
        self.restart()
        self.assertEqual([], self.plan(routers[0].wanted(metadata_proxy=True)))
        self.assertEqual({router.name for router in routers}, self.daemons.leftovers())

    def test_a_guest_cannot_forge_headers(self):
        router = self.serve(self.router())
        names = ["X-Forwarded-For", "X-Neutron-Router-ID", "X-Neutron-Network-ID"]
        spellings = [form for name in names for form in (name, name, name.lower(), name.replace("-", "_"))]
        forged = [*((name, "forged") for name in spellings), ("Connection", ", ".join(names))]
        for address, source in ((handmade.ROUTER_V4, GUEST_V4), (ROUTER_V6, GUEST_V6)):
            _, seen = fetch(router.guest, address, headers=forged, source=source)
            self.assertEqual(
                [("x-forwarded-for", source), ("x-neutron-router-id", router.id)],
                [header for header in seen if header[0].startswith("x")],
            )

    def test_reloads_drop_no_request(self):
        router, other = self.serve(self.router()), self.router()
        with router.connect() as slow, router.connect() as silent, self.no_request_fails(router):
            slow.sendall(b"GET /hold HTTP/1.0\r\n\r\n")
            eventually(lambda: self.backend.held, "the slow request")
            for _ in range(3):
                self.serve(other)
                self.remove(other.name)
            self.backend.gate.set()
            silent.sendall(b"GET / HTTP/1.0\r\n\r\n")
            self.assertIn(b" 200 ", slow.recv(100))
            self.assertIn(b" 200 ", silent.recv(100))
        self.wait_for_one_process()
        self.assertIsNone(other.served_as())

    def test_a_namespace_deleted_by_hand_does_not_keep_out_a_new_router(self):
        steady, deleted, new = self.router(), self.router(), self.router()
        self.serve(steady, deleted)
        with self.no_request_fails(steady):
            deleted.delete_by_hand()
            self.serve(new)
            self.assertEqual(new.id, new.served_as())
            deleted.build()
            self.serve(deleted)
            self.assertEqual(deleted.id, deleted.served_as())

    def test_a_namespace_that_goes_while_haproxy_starts_is_no_failure(self):
        self.restart(metadata_shards=1)
        leaving, new = self.serve(self.router()), self.router()
        start = haproxy._start_haproxy

        def start_too_late(*arguments):
            if netns.exists(leaving.name):
                leaving.delete_by_hand()
            return start(*arguments)

        self.patch(haproxy, "_start_haproxy", start_too_late)
        self.serve(new)
        self.assertEqual(new.id, new.served_as())

    def test_a_namespace_made_anew_between_reloads_gets_a_new_listener(self):
        steady, rebuilt = self.router(), self.router()
        self.serve(steady, rebuilt)
        rebuilt.delete_by_hand()
        rebuilt.build()
        with self.no_request_fails(steady):
            self.serve(rebuilt)
        self.assertEqual(rebuilt.id, rebuilt.served_as())

    def test_a_port_that_is_taken_fails_only_its_router(self):
        steady, blocked, new = self.serve(self.router()), self.router(), self.router()
        with netns.entered(blocked.name):
            squatter = socket.create_server(("", 9697))
        with squatter, self.no_request_fails(steady):
            error = self.assertRaises(DataplaneError, self.serve, blocked, new)
            self.assertIn("Address already in use", str(error))
            self.assertEqual(new.id, new.served_as())
        # The next pass reports the failure as this router's, and tries again.
        self.assertRaises(DataplaneError, self.serve, blocked)
        self.daemons.flush()
        self.assertEqual(blocked.id, blocked.served_as())
        self.assertEqual([], self.plan(blocked.wanted(metadata_proxy=True)))

    def test_a_later_reload_does_not_hide_that_a_port_is_taken(self):
        self.restart(metadata_shards=1)
        blocked, new = self.router(), self.router()
        with netns.entered(blocked.name):
            self.enterContext(socket.create_server(("", 9697)))
        self.serve(blocked, flush=False)
        eventually(lambda: self.daemons.caught_up() and not self.daemons.metadata.state.is_busy, "the write")
        self.assertIn("Address already in use", str(self.assertRaises(DataplaneError, self.serve, new)))
        self.assertEqual(new.id, new.served_as())

    def test_a_refused_config_leaves_the_old_process_serving(self):
        router = self.serve(self.router())
        self.restart(timeout_client=-1)
        self.assertIn("timeout", str(self.assertRaises(DataplaneError, self.serve, router)))
        self.assertEqual(router.id, router.served_as())

    def test_a_flood_does_not_starve_another_router(self):
        flooded, quiet = self.router(), self.router()
        self.serve(flooded, quiet)
        self.wait_for_one_process()
        for _ in range(haproxy.CONNECTIONS * 2 + 20):
            self.enterContext(flooded.connect()).sendall(b"GET /hold HTTP/1.0\r\n\r\n")
        eventually(lambda: len(self.backend.held) >= haproxy.REQUESTS_AT_BACKEND, "the flood")
        self.assertEqual(quiet.id, quiet.served_as())
        self.assertEqual(haproxy.REQUESTS_AT_BACKEND, len(self.backend.held))

    def test_rate_limits_count_per_router_and_guest(self):
        routers = [self.router(), self.router()]
        for version, base, burst in ((4, 3, 100), (4, 100, 3), (6, 3, 100)):
            self.restart(
                rate_limit_enabled=True,
                ip_versions=[str(version)],
                base_window_duration=600,
                base_query_rate_limit=base,
                burst_window_duration=300,
                burst_query_rate_limit=burst,
            )
            self.serve(*routers)
            self.wait_for_one_process()
            target = {"address": ROUTER_V6, "source": GUEST_V6} if version == 6 else {}
            for router in routers:
                self.assertEqual([200] * 3 + [429] * 2, [fetch(router.guest, **target)[0] for _ in range(5)])
                self.assertEqual(200, fetch(router.guest, source="10.0.0.6")[0])

    def test_a_dead_shard_is_respawned(self):
        router, dead = self.serve(self.router()), self.running("haproxy")
        handmade.kill(dead)
        eventually(lambda: self.running("haproxy") - dead, "a new haproxy")
        eventually(router.served_as, "the new haproxy")

    def test_a_lost_control_socket_or_record_costs_no_request(self):
        router, other = self.serve(self.router()), self.router()
        with self.no_request_fails(router):
            os.unlink(f"{self.path}/l3agent/metadata/0.sock")
            self.serve(other)
            files.write(f"{self.path}/l3agent/metadata/0.json", "{broken")
            self.restart()
            self.serve(router, other)
        self.wait_for_one_process()

    def test_the_number_of_shards_can_change(self):
        routers = [self.router("qrouter", f"0000000{n}-0000-4000-8000-000000000000") for n in (0, 1, 2, 4, 8)]
        self.serve(*routers)
        for shards in (2, 1):
            with self.no_request_fails(routers[0]):
                self.restart(metadata_shards=shards)
                self.serve(*routers)
            eventually(lambda n=shards: len(self.running("haproxy")) == n, f"{shards} processes")
            self.assertEqual([router.id for router in routers], [router.served_as() for router in routers])

    def test_takeover_and_hand_back_drop_no_request(self):
        router = self.router()
        stock = self.start_stock_proxy(router)
        with self.no_request_fails(router):
            self.serve(router)
            eventually(lambda: not stock & self.running("haproxy"), "the stock proxy to end")
            self.restart()
            self.daemons.release()
            self.assertFalse(self.daemons.released(router.name))
            stock = self.start_stock_proxy(router)
            self.assertTrue(self.daemons.released(router.name))
            self.daemons.finish_release(router.name)
            self.daemons.flush()
            eventually(lambda: self.running("haproxy") == stock, "our proxy to end")
        self.assertEqual([], os.listdir(f"{self.path}/l3agent/metadata"))
