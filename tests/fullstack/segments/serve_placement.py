"""Serve Placement on SQLite, without Keystone. Arguments: a directory and a port."""

import os
import sys
from pathlib import Path

import waitress
from placement import wsgi

directory, port = Path(sys.argv[1]), int(sys.argv[2])
del sys.argv[1:]
(directory / "placement.conf").write_text(
    "[DEFAULT]\nuse_stderr = true\ndefault_log_levels = placement=WARN\n[api]\nauth_strategy = noauth2\n"
    f"[placement_database]\nconnection = sqlite:///{directory}/placement.db\n"
    "sync_on_startup = true\nsqlite_synchronous = false\n"
)
os.environ["OS_PLACEMENT_CONFIG_DIR"] = str(directory)
# One thread, as SQLite takes one writer.
waitress.serve(wsgi.init_application(), host="127.0.0.1", port=port, threads=1)
