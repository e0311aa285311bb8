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

DATABASE = "plugin_checks"


@functools.cache
def _child():
    shared_lab().database.sql(f"drop database if exists {DATABASE}; create database {DATABASE}", "mysql")
    ours, its = socket.socketpair()
    with its:
        process = subprocess.Popen(
            [NEUTRON_VENV / "bin/python", "-c", f"import {__name__} as support; support.serve()"],
            cwd=Path(__file__).parents[3],
            stdin=its,
            stdout=sys.__stderr__,
        )
    return process, Connection(ours.detach())


def serve():
    """In the child: run the tests that are named, until the parent ends."""
    from tests.fullstack.plugin_support.server import Server

    try:
        parent, server = Connection(0), Server(DATABASE)
        while True:
            parent.send(_run(server, *parent.recv()))
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    # The server's threads would hold up an ordinary exit.
    os._exit(0)


def _run(server, module, class_name, name):
    try:
        case = getattr(importlib.import_module(module), class_name)(name)
        server.reset()
        getattr(type(case), name).__wrapped__(case, server)
    except Exception:
        return "\n".join([*server.errors()[-30:], traceback.format_exc()])
    return None


def in_server(test):
    """The test is given a `Server` with an empty database."""

    @functools.wraps(test)
    def run_in_child(self):
        _, child = _child()
        child.send((test.__module__, type(self).__name__, test.__name__))
        if failure := child.recv():
            self.fail(failure)

    return run_in_child
