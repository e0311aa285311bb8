"""What runs inside the Neutron server. The only package that imports `neutron`."""

import importlib.metadata
import logging

from packaging.version import Version

_OLDEST = {"neutron": 26, "SQLAlchemy": 2}


def _check_versions() -> None:
    """Here, because the modules cannot be imported beside older ones."""
    for name, oldest in _OLDEST.items():
        found = importlib.metadata.version(name)
        if Version(found).major < oldest:
            message = (
                f"l3agent's plugin and schedulers need {name} {oldest} or later, and this is {found}: "
                "use the stock ones in service_plugins and router_scheduler_driver"
            )
            logging.getLogger(__name__).critical(message)
            # Neutron's loader would turn any other exception into tracebacks and "Class not found".
            raise SystemExit(message)


_check_versions()
