"""Serve Neutron's WSGI application. A script for the server's own Python; takes Neutron's flags."""

import importlib.metadata
import os

# Neutron comes first, as older releases patch the standard library for eventlet.
if importlib.metadata.version("neutron").startswith("24."):
    from neutron.cmd.eventlet.server import main_api_eventlet

    application = main_api_eventlet()
else:
    from neutron.wsgi import api

    application = api.application

import waitress


def as_administrator(environ, start_response):  # type: ignore[no-untyped-def]
    """Stand in for Keystone's middleware. Setting binding:profile takes the service role."""
    environ.setdefault("HTTP_X_ROLES", "admin,service,member,reader")
    return application(environ, start_response)


waitress.serve(as_administrator, host="127.0.0.1", port=int(os.environ["API_PORT"]), threads=4)
