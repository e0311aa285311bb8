"""What the lab needs for the firewall and the VPN."""

from pathlib import Path

from lab.config import OTHER_PLUGINS, Config
from lab.namespaces import Netns

QUEUES = ("q-firewall-plugin", "ipsec_driver")
STRONGSWAN_DRIVER = "neutron_vpnaas.services.vpn.device_drivers.strongswan_ipsec.StrongSwanDriver"

_PLUGINS = "random nonce openssl kdf hmac xcbc socket-default vici stroke kernel-netlink"
_PROVIDERS = [
    "FIREWALL_V2:fwaas_db:neutron_fwaas.services.firewall.service_drivers.agents.agents.FirewallAgentDriver:default",
    "VPN:strongswan:neutron_vpnaas.services.vpn.service_drivers.ipsec.IPsecVPNDriver:default",
]
# The stock agent's scopes let in only what it has marked, and it does not know strongSwan's device.
_STOCK_MARK = """
table ip lab {
  chain marking {
    type filter hook prerouting priority -140
    iifname "ipsec0" meta mark set 0x4000000
  }
}
"""
# The stock agent's wrapper takes seconds to import Neutron for each of its many `ipsec` commands. This makes
# the same mounts.
_ROOT_HELPER = """\
[[ $5 == */neutron-vpn-netns-wrapper ]] || exec "$@"
# The agent initiates right after it starts charon, and counts on that delay.
[[ $8 != *,up-nb,* ]] || sleep 2
IFS=, read -ra mounts <<<"${6#--mount_paths=}"
IFS=, read -ra command <<<"${8#--cmd=}"
exec ip netns exec "$4" bash -c '
  for mount in "$1" "$2"; do [ ! -d "${mount#*:}" ] || mount -n --bind "${mount#*:}" "${mount%:*}"; done
  exec "${@:3}"' _ "${mounts[@]}" "${command[@]}"
"""


def server(plugin: str) -> Config:
    return {
        "DEFAULT": {"service_plugins": f"{plugin},{OTHER_PLUGINS},firewall_v2,vpnaas,log"},
        "service_providers": {"service_provider": _PROVIDERS},
    }


def userspace_esp(directory: Path) -> Path:
    """A `default_config_area` for a kernel without ESP."""
    area = directory / "strongswan.d"
    (area / "charon").mkdir(parents=True, exist_ok=True)
    priorities = dict.fromkeys(_PLUGINS.split(), 1) | {"kernel-libipsec": 2}
    text = "".join(f"{name} {{\n  load = {priority}\n}}\n" for name, priority in priorities.items())
    (area / "charon/plugins.conf").write_text(text)
    return area


def agent(directory: Path, extensions: str, verdicts: str | None = None) -> Config:
    """For the stock agent and l3agent alike."""
    (root_helper := directory / "root-helper").write_text(_ROOT_HELPER)
    return {
        "agent": {"extensions": extensions, "root_helper": f"bash {root_helper}"},
        "fwaas": {"enabled": True, "driver": "iptables_v2"},
        "network_log": {"local_output_log_base": "/var/log/firewall.log"},
        "vpnagent": {"vpn_device_driver": STRONGSWAN_DRIVER},
        "strongswan": {"default_config_area": userspace_esp(directory)},
        "l3agent": {"firewall_verdicts": verdicts} if verdicts else {},
    }


def admit_userspace_esp(stock_router: Netns) -> None:
    stock_router.run("nft", "--file", "-", stdin=_STOCK_MARK)
