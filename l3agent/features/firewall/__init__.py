"""`fwaas_v2` and its log. docs/reference/firewall.md tells what they do."""
