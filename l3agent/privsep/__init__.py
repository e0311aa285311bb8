"""The way from the unprivileged service to the dataplane, over oslo.privsep."""
