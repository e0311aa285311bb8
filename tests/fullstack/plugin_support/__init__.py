"""Runs tests inside a Neutron server that has the plugin.

Neutron configures the whole process that loads it, so that is a child process, shared by all tests.
"""

import functools
import importlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

from tests.fullstack.base import shared_lab

DATABASE = "plugin_checks"


@functools.cache
def _child():
    shared_lab().database.sql(f"drop database if exists {DATABASE}; create database {DATABASE}", "mysql")
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


@functools.cache
def _server():
    from tests.fullstack.plugin_support.server import Server

    return Server(DATABASE)


def _run(module, class_name, name):
    case = getattr(importlib.import_module(module), class_name)(name)
    _server().reset()
    try:
        getattr(type(case), name).__wrapped__(case, _server())
    except Exception:
        return "\n".join([*_server().errors()[-30:], traceback.format_exc()])
    return None


def in_server(test):
    """The test is given a `Server` with an empty database."""

    @functools.wraps(test)
    def run_in_child(self):
        if failure := _child().submit(_run, test.__module__, type(self).__name__, test.__name__).result():
            self.fail(failure)

    return run_in_child
