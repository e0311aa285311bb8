"""keepalived's config and scripts.

The instance, its primary address and the check have the stock agent's names, so that keepalived keeps
its state when it is reloaded from one agent's config to the other's.
"""

import re
import sys
from collections.abc import Iterable

from l3agent.dataplane.daemons.daemon import SHELL
from l3agent.errors import DataplaneError
from l3agent.features.ha.feature import VrrpSettings
from l3agent.state.network import MAIN_TABLE, Address, Route, Vrrp

HEADER = "# Written by l3agent, format 1."
NOTIFY_SCRIPT = "l3agent-notify.sh"
# keepalived runs no program from a directory of the agent's user, so a shell reads the scripts. 2.3 refuses
# /bin/sh where /bin is a link, and /usr/bin/sh is missing where it is not. env is in one place on all hosts.
RUN_SCRIPT = f"/usr/bin/env {SHELL}"
_PASSWORD_LENGTH = 8
_RESYNC_DELAY = 3
# keepalived 2.2 has a small buffer for a route's next hops. The notify script sets wider routes.
_MAX_HOPS = {4: 5, 6: 2}
# Whether a gateway answers ARP or NDP on a device. The ping only makes the kernel ask.
ANSWERS_FUNCTION = """answers() {
    ip neighbour flush to $1 dev $2
    ping -n -c 1 -w 1 -I $2 $1 >/dev/null 2>&1 &
    for pause in 0.003 0.01 0.02 0.05 0.1 0.2 0.3; do
        sleep $pause
        [ -z "$(ip neighbour show to $1 dev $2 nud reachable)" ] || return 0
    done
    return 1
}"""


def check_script_name(vr_id: int) -> str:
    return f"ha_check_script_{vr_id}.sh"


def _block(title: str, lines: list[str]) -> list[str]:
    return [f"{title} {{", *(f"    {line}" for line in lines), "}"] if lines else []


def _address(address: Address) -> str:
    return f"{address.cidr} dev {address.device} no_track"


def _in_order(routes: Iterable[Route]) -> list[Route]:
    """On-link routes first: the others may need them to reach their next hop."""
    return sorted(routes, key=lambda route: (any(hop.via for hop in route.hops), str(route)))


def _is_wide(route: Route) -> bool:
    return len(route.hops) > _MAX_HOPS[route.destination.version]


def _next_hops(route: Route) -> str:
    return " ".join(f"nexthop via {hop.via} dev {hop.device}" for hop in route.hops)


def _route(route: Route) -> str:
    options = "no_track protocol static" + ("" if route.table == MAIN_TABLE else f" table {route.table}")
    options += f" src {route.source}" if route.source else ""
    if len(route.hops) > 1:
        return f"{route.destination} {options} {_next_hops(route)}"
    [hop] = route.hops
    if hop.via is None:
        scope = " scope link" if route.destination.version == 4 else ""
        return f"{route.destination} dev {hop.device}{scope} {options}"
    # The stock agent names no device for an extra route. A reload deletes a route that is put differently.
    device = f" dev {hop.device}" if route.destination.length == 0 or hop.via.is_link_local_v6 else ""
    return f"{route.destination} via {hop.via}{device} {options}"


def password(settings: VrrpSettings) -> str:
    """What keepalived makes of the password in a stock member's config."""
    # For it, `!` and `#` begin a comment.
    words = re.split("[!#]", settings.auth_password or "")[0].split()
    found = words[0].encode()[:_PASSWORD_LENGTH].decode(errors="replace") if words else ""
    if not found.isprintable() or "\ufffd" in found:
        raise DataplaneError("keepalived cannot use ha_vrrp_auth_password", "use printable ASCII")
    return found


def _timing_and_authentication(settings: VrrpSettings) -> list[str]:
    if settings.fast_advert_int:
        # Version 3 has no authentication.
        return ["version 3", f"advert_int {settings.interval:.2f}"]
    lines = [f"advert_int {settings.advert_int}"]
    if secret := password(settings):
        lines += _block("authentication", [f"auth_type {settings.auth_type}", f"auth_pass {secret}"])
    return lines


def config(vrrp: Vrrp, settings: VrrpSettings, directory: str) -> str:
    check = f"ha_health_check_{vrrp.vr_id}"
    checked = settings.health_check_interval > 0
    routes = _in_order(vrrp.routes)
    instance = [
        "state BACKUP",
        f"interface {vrrp.device}",
        f"virtual_router_id {vrrp.vr_id}",
        f"priority {vrrp.priority}",
        "nopreempt",
        "garp_master_delay 60",
        # The default is five of each. Every router on the network gets each, and the agent repeats them.
        "garp_master_repeat 1",
        "garp_lower_prio_repeat 1",
        # The loser of a split brain speaks once more, so that the survivor announces its addresses again.
        "higher_prio_send_advert true",
        *_timing_and_authentication(settings),
        *_block("virtual_ipaddress", [f"{vrrp.primary_address} dev {vrrp.device}"]),
        # The order stays: the first address of a subnet is the source of what the router itself sends.
        *_block("virtual_ipaddress_excluded", [_address(address) for address in vrrp.addresses]),
        *_block("virtual_routes", [_route(route) for route in routes if not _is_wide(route)]),
        *_block("track_script", [check] if checked else []),
        f'notify "{RUN_SCRIPT} {directory}/{NOTIFY_SCRIPT}"',
    ]
    script = [
        f'script "{RUN_SCRIPT} {directory}/{check_script_name(vrrp.vr_id)}"',
        f"interval {settings.health_check_interval}",
        "fall 2",
        "rise 2",
    ]
    # Without dynamic_interfaces, a reload that names a device which has just gone ends keepalived.
    general = ["router_id neutron", "script_user root", "enable_script_security", "dynamic_interfaces"]
    # A busy host must not make a primary miss three intervals.
    general.append("vrrp_priority -20")
    lines = [
        HEADER,
        *_block("global_defs", general),
        *_block(f"vrrp_script {check}", script if checked else []),
        *_block(f"vrrp_instance VR_{vrrp.vr_id}", instance),
    ]
    return "\n".join(lines) + "\n"


def role_function(vrrp: Vrrp) -> str:
    """Sets `role`. It looks for the primary address's route, which takes no other process."""
    network = int.from_bytes(vrrp.primary_address.network.ip.packed, sys.byteorder)
    return f"""read_role() {{
    role=backup
    while read -r device network gateway _; do
        case "$device $network $gateway" in "{vrrp.device} {network:08X} 00000000") role=primary; break; esac
    done </proc/net/route
}}"""


def check_script(vrrp: Vrrp) -> str:
    lines = ["#!/bin/sh", HEADER, role_function(vrrp), "read_role", "[ $role = primary ] || exit 0"]
    if vrrp.checks_by_arp:
        lines += [ANSWERS_FUNCTION, *(f"answers {g.cidr.ip} {g.device} || exit 1" for g in vrrp.gateways)]
    for gateway in () if vrrp.checks_by_arp else vrrp.gateways:
        zone = f"%{gateway.device}" if gateway.cidr.ip.is_link_local_v6 else ""
        lines.append(f"ping -n -c 1 -w 1 {gateway.cidr.ip}{zone} >/dev/null || exit 1")
    return "\n".join(lines) + "\n"


def _batch(lines: Iterable[str]) -> str:
    return "ip -force -batch - <<END\n" + "".join(f"{line}\n" for line in lines) + "END"


def _route_command(route: Route) -> str:
    hop = route.hops[0]
    via = f"via {hop.via} " if hop.via else ""
    way = _next_hops(route) if len(route.hops) > 1 else f"{via}dev {hop.device}"
    source = f"src {route.source} " if route.source else ""
    return f"route replace {route.destination} table {route.table} protocol static {source}{way}"


def notify_script(vrrp: Vrrp, directory: str) -> str:
    """What follows a transition, with or without an agent. Given `routes`, a primary sets only those.

    It repeats keepalived's work, which has gaps: keepalived may not have loaded the latest config, skips wide
    routes, and leaves behind the addresses of a device that was plugged again. 2.3 removes no static route.
    """
    additions = (
        f"address replace {address}{' nodad' if address.cidr.version == 6 else ''}"
        for address in vrrp.addresses
    )
    routes = _in_order(vrrp.routes)
    removals = [
        *(f"address flush dev {name}" for name in sorted({one.device for one in vrrp.addresses})),
        *(f"route delete {one.destination} table {one.table} protocol static" for one in routes),
    ]
    return f"""#!/bin/sh
{HEADER}
cd {directory} || exit 0
{role_function(vrrp)}
set_routes() {{
{_batch(map(_route_command, routes))}
}}
become_primary() {{
{_batch([*additions, *map(_route_command, routes)])}
}}
become_backup() {{
{_batch(removals)}
}}
if [ "$1" = routes ] && read_role && [ $role = primary ]; then
    set_routes
    read_role
    [ $role = backup ] || exit 0
fi
# Runs may overtake each other and the next transition, so ask the kernel, before and after.
state=
while read_role; [ $role != "$state" ]; do
    state=$role
    become_$state
done
[ "$1" != routes ] || exit 0
# The stock agent reads this file when it takes the host back.
[ -L state ] || printf %s $state >state
tell_conntrackd() {{
    for step; do conntrackd -C {directory}/conntrackd.conf $step; done
}}
cache=
if [ -S conntrackd.ctl ]; then
    cache=external
    while read -r option _; do [ "$option" != DisableExternalCache ] || cache=none; done <conntrackd.conf
fi
case $cache-$state in
external-primary) tell_conntrackd -c -f -R -B ;;
external-backup) tell_conntrackd -t -n ;;
none-backup) tell_conntrackd -n ;;
esac
# Other features leave their own scripts here.
for hook in l3agent-*.sh; do [ $hook = {NOTIFY_SCRIPT} ] || {SHELL} $hook $state; done
if [ $cache-$state = none-primary ]; then
    # This reads the host's whole connection table, which must not hold up the promotion of other routers.
    sleep $(({_RESYNC_DELAY} + $$ % {_RESYNC_DELAY}))
    read_role
    [ $role = backup ] || tell_conntrackd -R -B
fi
"""
