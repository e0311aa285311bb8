"""Runs tests inside a Neutron server that has the plugin.

Neutron configures the whole process that loads it, so that is a child process, shared by all tests. It is
of the release that the lab runs.
"""

import functools
import importlib
import os
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from lab.release import NEUTRON_VENV
from tests.fullstack.base import shared_lab

PLUGIN = "l3agent-router"


def _database(plugin):
    return f"checks_{plugin.replace('-', '_')}"


@functools.cache
def _child(plugin):
    database = _database(plugin)
    shared_lab().database.sql(f"drop database if exists {database}; create database {database}", "mysql")
    ours, its = socket.socketpair()
    with its:
        process = subprocess.Popen(
            [NEUTRON_VENV / "bin/python", "-c", f"import {__name__} as support; support.serve({plugin!r})"],
            cwd=Path(__file__).parents[3],
            stdin=its,
            stdout=sys.__stderr__,
        )
    return process, Connection(ours.detach())


def serve(plugin):
    """In the child: run the tests that are named, until the parent ends."""
    from tests.fullstack.plugin_support.server import Server

    try:
        parent, server = Connection(0), Server(_database(plugin), plugin)
        while True:
            parent.send(_run(server, *parent.recv()))
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    # The server's threads would hold up an ordinary exit.
    os._exit(0)


def _run(server, module, class_name, name):
    """The failure and the result."""
    try:
        case = getattr(importlib.import_module(module), class_name)(name)
        server.reset()
        method = getattr(type(case), name)
        return None, getattr(method, "__wrapped__", method)(case, server)
    except Exception:
        return "\n".join([*server.errors()[-30:], traceback.format_exc()]), None


def call_in_server(case, name, plugin=PLUGIN):
    """Run a test case's method, which is given a `Server` with this L3 plugin and an empty database."""
    _, child = _child(plugin)
    child.send((type(case).__module__, type(case).__name__, name))
    failure, result = child.recv()
    if failure:
        case.fail(failure)
    return result


def in_server(test):
    return functools.wraps(test)(lambda self: call_in_server(self, test.__name__))
