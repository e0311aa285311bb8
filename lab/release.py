"""Which release of Neutron the lab runs, and from which virtual environments."""

import os
import sys
from pathlib import Path

# Unset: the Neutron that is installed beside the lab. Otherwise one that tools/install-neutron has made.
RELEASE = os.environ.get("LAB_NEUTRON")

# The lab's own.
VENV = Path(sys.prefix)
# The server's, the OVS agent's and the stock L3 agent's.
NEUTRON_VENV = Path(__file__).resolve().parents[1] / f".tox/neutron-{RELEASE}" if RELEASE else VENV
# Where l3agent cannot share Neutron's libraries, it runs from another environment, and there is no plugin.
HAS_PLUGIN = (NEUTRON_VENV / "bin/l3agent").exists()
L3AGENT_VENV = NEUTRON_VENV if HAS_PLUGIN else VENV
# Each host has its own, which comes before the machine's programs.
HOSTS_OWN_PROGRAMS = "/run/bin"


def search_path(venv: Path) -> dict[str, str]:
    """The environment in which an agent finds its privileged helpers by name."""
    return {"PATH": f"{venv / 'bin'}:{HOSTS_OWN_PROGRAMS}:{os.environ.get('PATH', os.defpath)}"}
