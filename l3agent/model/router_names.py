"""How an operator names a router."""

from collections.abc import Mapping

from l3agent.errors import L3AgentError


def find_router(names: Mapping[str, str | None], text: str, if_none: str, remedy: str | None = None) -> str:
    """The id of the one router that has this id, this name or this start of an id."""
    if text in names:
        return text
    # Tenants choose names, so a name must not hide the router whose id it resembles.
    found = sorted(id_ for id_, name in names.items() if text and (name == text or id_.startswith(text)))
    if not found:
        raise L3AgentError(f"{if_none} {text!r}", remedy)
    if len(found) > 1:
        shown = ", ".join(found[:5]) + (", ..." if len(found) > 5 else "")
        raise L3AgentError(f"{text!r} fits {len(found)} routers ({shown})", "give an id")
    return found[0]
