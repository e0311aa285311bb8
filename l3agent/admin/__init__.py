"""What operators see of the running agent, and ask of it on its control socket in lines of JSON."""

VERSION = 1
SOCKET = "l3agent.sock"
