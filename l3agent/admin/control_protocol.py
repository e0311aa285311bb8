"""What the two ends of the control socket share: one JSON line each way, with a version in the request."""

VERSION = 1
SOCKET = "l3agent.sock"
