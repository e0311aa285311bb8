"""The command line of the privileged process, which a sudoers line or a rootwrap filter must allow."""

from collections.abc import Sequence

from l3agent.config import flags as command_line
from l3agent.errors import RefusedCall

PROGRAM = "l3agent-privsep-helper"
# Only a word of the line, which installed sudoers files hold: nothing imports it.
CONTEXT = "l3agent.dataplane.privileged.CONTEXT"
# sudo-rs has no patterns, so no word of the line may vary. This one names no file: it says that the socket's
# path comes on standard input. It has the form of privsep's own paths, so lines that expect one allow it too.
SOCKET_ON_STDIN = "/tmp/tmp_l3agent/privsep.sock"

ENDING = ["--privsep_context", CONTEXT, "--privsep_sock_path", SOCKET_ON_STDIN]


def arguments(flags: Sequence[str]) -> list[str]:
    """For an agent that has these flags."""
    return [*command_line.of_config(flags), *ENDING]


def config_flags(words: Sequence[str]) -> list[str]:
    """The config's flags on a helper's line. Nothing may follow, so a line that ends in * still pins them."""
    config = list(words[: -len(ENDING)])
    if list(words[-len(ENDING) :]) != ENDING or command_line.split(config) != (config, []):
        raise RefusedCall(f"{PROGRAM} takes only the config's flags, and then {' '.join(ENDING)}")
    return config
