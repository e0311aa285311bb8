"""The hosts of one router, as `check --cloud` reaches them through the broker."""

import concurrent.futures
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from l3agent.admin.check import legs
from l3agent.admin.check.legs import Unasked
from l3agent.admin.check.report import Role
from l3agent.cli.cloud import Cloud, NoAnswer
from l3agent.cli.schedule import Resource
from l3agent.model.parsing import parse
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding

T = TypeVar("T")
# A host that lets the first question pass is asked no other, so a silent one costs little time.
_FIRST_SECONDS, _SECONDS = 4, 20
_SILENT = "start l3agent there, or test that host by hand"
_BINDINGS = "run `l3agent bindings --audit`"


def _standby(host: str, role: Role) -> Finding:
    if role.fitness == "fit":
        return Finding("standby", "ok", f"the standby on {host} has passed its last self-test", hosts=(host,))
    fitness = "unfit" if role.fitness == "unfit" else "not known to be fit"
    why = f"is {fitness}: {role.fitness_reason}" if role.state == "standby" else f"is {role.state}"
    remedy = "mend that before a failover or a drain" if role.fitness == "unfit" else None
    return Finding("standby", "warning", f"the member on {host} {why}", remedy, hosts=(host,))


class CloudHosts:
    """Implements `legs.Hosts`."""

    def __init__(self, cloud: Cloud, router: Resource | None) -> None:
        self._cloud, self._router = cloud, router
        self._roles: dict[str, Role | Unasked] = {}
        self._lock = threading.Lock()
        self._gateway: tuple[list[str], list[Finding]] | None = None

    def _call(self, host: str, command: str, answer: type[T], timeout: float, **arguments: Any) -> T:
        try:
            found: T = parse(
                self._cloud.ask(host, command, timeout, **arguments), answer, f"the answer of {host}"
            )
        except NoAnswer as error:
            raise Unasked(error.cause, _SILENT) from None
        return found

    def _role(self, host: str) -> Role | Unasked:
        if host not in self._roles and self._router:
            try:
                self._roles[host] = self._call(host, "role", Role, _FIRST_SECONDS, router=self._router.id)
            except Unasked as error:
                self._roles[host] = error
        return self._roles.get(host, Role("absent"))

    def ask(self, host: str, command: str, answer: type[T], **arguments: Any) -> T:
        if isinstance(role := self._role(host), Unasked):
            raise role
        return self._call(host, command, answer, _SECONDS, **arguments)

    def gateway(self) -> tuple[list[str], list[Finding]]:
        """The server learns of a failover late, so each member is asked for its role."""
        with self._lock:
            if self._gateway is None:
                members = sorted(
                    agent.host for agent in self._cloud.network.routers_hosting_l3_agents(self._router)
                )
                with concurrent.futures.ThreadPoolExecutor() as pool:
                    roles = dict(zip(members, pool.map(self._role, members), strict=True))
                active = [
                    host for host, role in roles.items() if isinstance(role, Role) and role.state == "active"
                ]
                self._gateway = active, list(self._of_members(roles, active))
            return self._gateway

    def _of_members(self, roles: dict[str, Role | Unasked], active: list[str]) -> Iterator[Finding]:
        if len(active) > 1:
            text = f"the members on {' and '.join(active)} are both active"
            yield Finding(
                "vrrp",
                "error",
                text,
                "mend the HA network between the hosts, or drain one",
                hosts=tuple(active),
            )
        unknown = False
        for host, role in roles.items():
            if isinstance(role, Role) and role.state == "unknown":
                role = Unasked(
                    f"the agent on {host} has yet to learn its state", "see `l3agent status` there"
                )
            if isinstance(role, Unasked):
                unknown = True
                if active:
                    yield Finding(
                        "standby", "warning", f"a standby was not asked: {role.cause}", hosts=(host,)
                    )
                else:
                    yield legs.unasked(host, role, "the router's gateway")
            elif active and host not in active:
                yield _standby(host, role)
        if not (active or unknown):
            states = "; ".join(
                f"on {host} it is {role.state}" for host, role in roles.items() if isinstance(role, Role)
            )
            text = f"no host serves the router's gateway: {states or 'it is scheduled to none'}"
            yield Finding("path", "error", text, _BINDINGS, hosts=tuple(roles))

    def l2_agent(self, host: str) -> tuple[IP | None, list[Finding]]:
        for agent in self._cloud.network.agents(agent_type="Open vSwitch agent", host=host):
            endpoint, text = (
                agent.configuration.get("tunneling_ip"),
                f"Neutron has the L2 agent on {host} as dead",
            )
            dead = Finding("L2 agent", "warning", text, "start it, and read its log", hosts=(host,))
            address = parse(endpoint, IP, f"the tunnel address of {host}") if endpoint else None
            return address, [] if agent.is_alive else [dead]
        return None, []
