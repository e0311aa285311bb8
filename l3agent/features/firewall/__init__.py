"""`fwaas_v2` and its log. docs/firewall.md tells what they do."""
