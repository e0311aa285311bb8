"""`l3agent demo`: a DVR router with real traffic, and nothing to set up."""

from l3agent.cli import output
from l3agent.cli.arguments import new_parser
from l3agent.cli.demo import sandbox

_DESCRIPTION = """Build a DVR router in throwaway namespaces, and show what depends on each component.

It needs no server, broker or Open vSwitch, and no root where user namespaces are allowed.
Exit status: 0 as expected, 1 a probe was wrong, 2 trouble."""


def _tell() -> int:
    from l3agent.cli.demo import story

    return story.tell()


def main(argv: list[str]) -> int:
    new_parser("demo", _DESCRIPTION, "l3agent demo", json=False, config=False).parse_args(argv)
    return sandbox.run(_tell)
