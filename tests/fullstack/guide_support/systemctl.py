#!/usr/bin/python3
"""Stands in for `systemctl` on a host of the lab, which has no systemd.

It knows a unit's ExecStart, User and Type, as of the last `daemon-reload`, and ends only the main process.
"""

import json
import os
import pwd
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

UNITS, STATE, LOG = Path("/etc/systemd/system"), Path("/run/units"), "/var/log/units.log"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def load(unit):
    files = [UNITS / f"{unit}.service", *sorted((UNITS / f"{unit}.service.d").glob("*.conf"))]
    lines = (line for file in files for line in file.read_text().splitlines())
    settings = dict(line.split("=", 1) for line in lines if "=" in line)
    (STATE / f"{unit}.json").write_text(json.dumps(settings))


def main_process(unit):
    pid = file.read_text() if (file := STATE / f"{unit}.pid").exists() else "none"
    return int(pid) if Path("/proc", pid).exists() else None


def start(unit):
    if main_process(unit):
        return
    if not (STATE / f"{unit}.json").exists():
        load(unit)
    settings = json.loads((STATE / f"{unit}.json").read_text())
    user, address = pwd.getpwnam(settings["User"]), f"{unit}-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices, open(LOG, "ab") as log:
        notices.bind(f"\0{address}")
        notices.settimeout(1)
        process = subprocess.Popen(
            shlex.split(settings["ExecStart"]),
            env={"PATH": PATH, "HOME": user.pw_dir, "NOTIFY_SOCKET": f"@{address}"},
            cwd=settings.get("WorkingDirectory", "/"),
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=[],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        (STATE / f"{unit}.pid").write_text(str(process.pid))
        while settings.get("Type") == "notify":
            try:
                if b"READY=1" in notices.recv(4096):
                    break
            except TimeoutError:
                if process.poll() is not None:
                    sys.exit(f"Job for {unit}.service failed. See {LOG}.")


def stop(unit):
    if pid := main_process(unit):
        os.kill(pid, signal.SIGTERM)
    while main_process(unit):
        time.sleep(0.05)


def main(words):
    STATE.mkdir(exist_ok=True)
    match words:
        case ["daemon-reload"]:
            for file in STATE.glob("*.json"):
                load(file.stem)
        case ["start", unit] | ["enable", "--now", unit]:
            start(unit)
        case ["stop", unit] | ["disable", "--now", unit]:
            stop(unit)
        case ["restart", unit]:
            stop(unit)
            start(unit)
        case _:
            sys.exit(f"the lab's systemctl cannot do that: {shlex.join(words)}")


if __name__ == "__main__":
    main(sys.argv[1:])
