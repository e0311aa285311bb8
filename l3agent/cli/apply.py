"""`l3agent apply`: program this host once from saved replies."""

from l3agent.cli import plan
from l3agent.cli.main import TROUBLE

_DESCRIPTION = """Program this host once from saved replies. It needs no server or broker.

It refuses while either agent runs. What a missing file would have said is left as it is on the host."""


def main(argv: list[str]) -> int:
    return TROUBLE if plan.converge("apply", _DESCRIPTION, argv).failed else 0
