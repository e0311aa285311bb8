"""`l3agent plan`: show what `apply` would change."""

from l3agent.cli import saved
from l3agent.cli.main import TROUBLE

_DESCRIPTION = (
    "Show what `apply` would change, and change nothing.\nExit status: 0 same, 1 differs, 2 trouble."
)


def main(argv: list[str]) -> int:
    report = saved.converge("plan", _DESCRIPTION, argv)
    return TROUBLE if report.failed else int(report.differs)
