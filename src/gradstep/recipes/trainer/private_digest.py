"""How a resumed private run knows its training images.

Their digest would confirm a guess at one of them, and a run's folder is made to be shared. So the
digest stays with the user who could read the images, in a folder that nobody else can open.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradstep.recipes.trainer import atomic


def keep(run: Path, settings: Mapping[str, Any], digest: str) -> None:
    file = _file(run, settings)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    atomic.write(file, digest.encode())


def kept(run: Path, settings: Mapping[str, Any]) -> str | None:
    """None if the run began in another folder, on another machine or under another user."""
    file = _file(run, settings)
    return file.read_text("ascii") if os.path.isfile(file) else None


def _file(run: Path, settings: Mapping[str, Any]) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = hashlib.sha256(json.dumps([str(run.resolve()), settings]).encode()).hexdigest()
    return Path(state, "gradstep", name)
