"""Where the daemons' files are. Those of a router have the stock agent's names."""

import os

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons.keepalived_config import IPSEC_HOOK, NOTIFY_SCRIPT

RADVD_SUFFIX = ".radvd.conf"


class RouterPaths:
    def __init__(self, settings: DataplaneSettings, router_id: str) -> None:
        self.ha = f"{os.path.abspath(settings.vrrp.confs_path)}/{router_id}"
        self.keepalived_config = f"{self.ha}/keepalived.conf"
        self.keepalived_pid = f"{self.ha}.pid.keepalived"
        self.vrrp_pid = f"{self.keepalived_pid}-vrrp"
        self.notify_script = f"{self.ha}/{NOTIFY_SCRIPT}"
        self.conntrackd_config = f"{self.ha}/conntrackd.conf"
        self.radvd_config = f"{os.path.abspath(settings.adverts.confs_path)}/{router_id}{RADVD_SUFFIX}"
        self.radvd_pid = f"{os.path.abspath(settings.external_pids)}/{router_id}.pid.radvd"
        self.ipsec = f"{os.path.abspath(settings.ipsec.confs_path)}/{router_id}"
        self.ipsec_script = f"{self.ipsec}/l3agent.sh"
        self.ipsec_hook = f"{self.ha}/{IPSEC_HOOK}"


def shards(settings: DataplaneSettings) -> str:
    return os.path.abspath(f"{settings.own_path}/metadata")


class ShardPaths:
    def __init__(self, settings: DataplaneSettings, shard: str) -> None:
        self.directory = shards(settings)
        self.config, self.pid, self.socket, self.record = (
            f"{self.directory}/{shard}.{suffix}" for suffix in ("cfg", "pid", "sock", "json")
        )
        # haproxy is given the socket relative to its directory, because a socket's path has a low limit.
        self.socket_name = os.path.basename(self.socket)


def draft(path: str) -> str:
    """Where a new config waits while it is checked."""
    return f"{path}.draft"
