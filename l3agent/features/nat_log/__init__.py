"""`snat_log`. docs/reference/nat-log.md tells what it does."""
