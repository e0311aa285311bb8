"""NAT, filtering and rate limits: each namespace's nftables tables, and the connections that it tracks."""
