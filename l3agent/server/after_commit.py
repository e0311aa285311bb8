"""Holds a message back until its transaction has been committed. An agent would fetch before that."""

import functools
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from neutron_lib.db import api as db_api
from oslo_log import log

from l3agent.server import tables as t

LOG = log.getLogger(__name__)

_WAITING = "l3agent messages"


def _send_waiting(session: Any) -> None:
    if not session.in_nested_transaction():
        waiting, session.info[_WAITING] = session.info[_WAITING], []
        for send in waiting:
            try:
                send()
            except Exception:
                # The change is made, and its request must not fail now.
                LOG.exception("An L3 agent was not notified")


def _drop_waiting(session: Any, transaction: Any) -> None:
    if transaction.parent is None:
        session.info[_WAITING].clear()


def after_commit(context: t.Context, send: Callable[[], object]) -> None:
    """`send` must not use the database. It is not called if the transaction is rolled back."""
    if not db_api.is_session_active(context.session):
        send()
        return
    session = context.session
    if _WAITING not in session.info:
        session.info[_WAITING] = []
        sa.event.listen(session, "after_commit", _send_waiting)
        sa.event.listen(session, "after_transaction_end", _drop_waiting)
    session.info[_WAITING].append(send)


class ClientAfterCommit:
    """An RPC client whose casts wait for the commit."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def prepare(self, **target: object) -> "ClientAfterCommit":
        return ClientAfterCommit(self._client.prepare(**target))

    def cast(self, context: t.Context, method: str, **arguments: object) -> None:
        after_commit(context, functools.partial(self._client.cast, context, method, **arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)
