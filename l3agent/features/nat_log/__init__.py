"""`snat_log`. docs/traffic.md tells what it does."""
