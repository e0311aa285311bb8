"""Notifications about other routers, from a process that spends as little as it can on each."""

import contextlib
import json
import multiprocessing
import random
import time
import uuid
from collections.abc import Iterator
from multiprocessing.synchronize import Event

import amqp

from lab import config
from lab.waiting import LabError

PER_SECOND = 500
_LONGEST_RUN = 300


def _send(host: str, router_ids: list[str], stop: Event) -> None:
    chance, sent = random.Random(0), 0
    with amqp.Connection(config.CONTROL_ADDRESS) as connection:
        channel, began = connection.channel(), time.monotonic()
        while sent < PER_SECOND * _LONGEST_RUN and not stop.is_set():
            cast = {
                "method": "routers_updated",
                "version": "1.1",
                "args": {"routers": [chance.choice(router_ids)]},
            }
            body = {
                "oslo.version": "2.0",
                "oslo.message": json.dumps(cast | {"_unique_id": uuid.uuid4().hex}),
            }
            message = amqp.Message(
                json.dumps(body), content_type="application/json", content_encoding="utf-8"
            )
            channel.basic_publish(message, "neutron", f"l3_agent.{host}")
            sent += 1
            time.sleep(max(began + sent / PER_SECOND - time.monotonic(), 0))
        if time.monotonic() - began > sent / PER_SECOND + 1:
            raise LabError("the notifications fell behind")


@contextlib.contextmanager
def about(host: str, router_ids: list[str]) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    sender = context.Process(target=_send, args=(host, router_ids, stop := context.Event()))
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()
    if sender.exitcode:
        raise LabError("the notifications were not sent as planned")
