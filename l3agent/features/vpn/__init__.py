"""`vpnaas`. docs/reference/vpn.md tells what it does."""
