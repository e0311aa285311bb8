"""Serve Neutron's WSGI application. A script for the server's own Python; takes Neutron's flags."""

import os

import waitress
from neutron.wsgi.api import application


def as_administrator(environ, start_response):  # type: ignore[no-untyped-def]
    """Stand in for Keystone's middleware. Setting binding:profile takes the service role."""
    environ.setdefault("HTTP_X_ROLES", "admin,service,member,reader")
    return application(environ, start_response)


waitress.serve(as_administrator, host="127.0.0.1", port=int(os.environ["API_PORT"]), threads=4)
