"""The tests that run again in Debian 13: most unit tests, and those that drive daemons, nftables or sudo."""

from pathlib import Path

TESTS = Path(__file__).parent.parent
MODULES = [
    "unit/**/test_*.py",
    "functional/test_adverts.py",
    "functional/test_daemon_trial*.py",
    "functional/test_firewall.py",
    "functional/test_ha_*.py",
    "functional/test_keeper*.py",
    "functional/test_metadata*.py",
    "functional/test_nat.py",
    "functional/test_nftables.py",
    "functional/test_ops_trace.py",
    "functional/test_requirements.py",
    "functional/test_sudoers*.py",
    "functional/test_supervisor*.py",
    "functional/test_takeover.py",
    "functional/test_usage.py",
    "functional/test_vpn.py",
    "functional/test_wrappers*.py",
]
# They take minutes, and the other simulation tests run the same service.
SEEDED_HISTORIES = TESTS / "unit/simulation/test_histories.py"


def load_tests(loader, tests, pattern):
    for modules in MODULES:
        assert any(TESTS.glob(modules)), f"no test module matches {modules}"
    found = {path for modules in MODULES for path in TESTS.glob(modules)} - {SEEDED_HISTORIES}
    paths = sorted(path.relative_to(TESTS.parent) for path in found)
    return loader.loadTestsFromNames(".".join(path.with_suffix("").parts) for path in paths)
