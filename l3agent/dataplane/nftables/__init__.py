"""NAT, filtering and rate limits: one nftables table per namespace, and the connections that it tracks."""

from l3agent.dataplane.nftables.driver import Netfilter

__all__ = ["Netfilter"]
