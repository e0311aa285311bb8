"""Wrappers that behave as Kolla's: each starts its program in a detached side container."""

import os
import shutil
from pathlib import Path

FOREGROUND = {"keepalived": "-n -l -D", "radvd": "-n", "haproxy": "-Ws"}

_WRAPPER = """#!/bin/sh
export NETNS=$(ip netns identify) COMMAND="{binary} {flags} $*"
[ {program} != radvd ] || NETNS=qrouter-$(echo "$*" | grep -Eo '\\w{{8}}(-\\w{{4}}){{3}}-\\w{{12}}' | head -1)
[ -n "$NETNS" ] || {{ echo "not in a named namespace" >&2; exit 125; }}
export NAME={engine}/{program}-$NETNS
if ! mkdir $NAME 2>/dev/null; then
    [ {program} = haproxy ] || {{ echo "The container name $NAME is already in use" >&2; exit 125; }}
    NAME=$(mktemp -d $NAME-XXXXXX)
fi
setsid --fork nsenter --net=/proc/1/ns/net {engine}/container </dev/null >>{engine}/log 2>&1
"""
# It starts late, all in it ends with its first process, and its name is freed a little later still.
_CONTAINER = """#!/bin/sh
INSIDE=$NAME sh -c 'sleep 0.1; exec ip netns exec $NETNS $COMMAND'
kill -9 $(grep -lszx INSIDE=$NAME /proc/[0-9]*/environ | cut -d/ -f3) 2>/dev/null
sleep 0.2
rmdir $NAME
"""


def install(directory, engine, locate=Path):
    """Put the wrappers in `directory`. `engine` gets the containers' names and their log.

    `locate` says where this process finds a path of the host that is to run them.
    """
    scripts = {locate(f"{engine}/container"): _CONTAINER}
    for program, flags in FOREGROUND.items():
        binary = shutil.which(program, path="/usr/sbin:/usr/bin")
        scripts[locate(f"{directory}/{program}")] = _WRAPPER.format(
            binary=binary, flags=flags, program=program, engine=engine
        )
    for path, text in scripts.items():
        os.makedirs(path.parent, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


def containers(engine):
    """The programs that have one, once for each."""
    return sorted(entry.name.partition("-")[0] for entry in Path(engine).iterdir() if entry.is_dir())
