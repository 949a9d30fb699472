"""A Ray on this machine alone."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from gradstep.extras import require

# Ray reads these when it is imported.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps 127.0.0.1 as the address
    "RAY_ENABLE_AUTO_CONNECT": "0",
}


@contextmanager
def local_ray(**options: Any) -> Iterator[Any]:
    """Starts a Ray that stays on loopback, yields the `ray` module, and stops it again.

    A plain `ray.init()` listens on every interface, finds its address through a public one, and
    asks cloud providers' metadata services. `options` go to `ray.init`, such as `num_cpus`.
    """
    home = _private_home().name
    with _environment(**_SETTINGS, HOME=home, PYTHONUSERBASE=site.getuserbase()):
        ray = require("ray", "ray")
        if require("ray._private.ray_constants", "ray").ENABLE_RAY_CLUSTER or ray.is_initialized():
            raise RuntimeError(
                "Ray was imported or started before gs.local_ray(), so it would not stay on this "
                "machine. Use the module that `with gs.local_ray() as ray:` gives, or set "
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before the import."
            )
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
                **options,
            )
            yield ray
        finally:
            ray.shutdown()


@cache
def _private_home() -> tempfile.TemporaryDirectory[str]:
    """One for the whole process, because Ray remembers the token that it writes there."""
    home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
    # Where Ray finds this file, it does not ask which cloud it is in.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
