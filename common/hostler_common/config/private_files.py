"""Files that only the router's user may read, replaced in one step."""

import json
import os
import re
import tempfile
from pathlib import Path

from hostler_common.config.settings import Config


def state_dir(config: Config) -> Path:
    """Returns this node's own folder in `cluster.store_dir`, which several nodes may share."""
    return config.cluster.store_dir / f"node-{re.sub(':', '_', config.cluster.node_id)}"


def write_private(path: Path, data: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise


def write_private_json(path: Path, value: object) -> None:
    """Makes its folder too."""
    make_private_dir(path.parent)
    write_private(path, json.dumps(value).encode())


def make_private_dir(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
