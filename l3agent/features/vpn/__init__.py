"""`vpnaas`. docs/vpn.md tells what it does."""
