"""What Neutron has accepted, and a router does without."""

from l3agent.model.values import Value


class Resource(Value, frozen=True):
    # Such as "route" or "port forwarding".
    kind: str
    # Neutron's. A route has none, and goes by its destination and next hop.
    id: str
    # The id of the resource that has the status for it, such as a forwarding's floating IP.
    parent_id: str | None = None

    def left_out(self, reason: str) -> "LeftOut":
        return LeftOut(self.kind, self.id, reason, self.parent_id)


class LeftOut(Value, frozen=True):
    """It is no failure: the rest of the router works, and trying again would not help."""

    kind: str
    id: str
    reason: str
    parent_id: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.id}: {self.reason}"
