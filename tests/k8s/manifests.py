import subprocess
from functools import cache
from pathlib import Path

import yaml

from tests.servers import program

ROOT = Path(__file__).parents[2]
OVERLAYS = sorted(path.name for path in (ROOT / "k8s" / "overlays").iterdir())


@cache
def built(overlay):
    return subprocess.check_output([program("kustomize"), "build", ROOT / "k8s" / "overlays" / overlay], text=True)


def manifest(kind, name, overlay="cpu"):
    [found] = (
        one for one in yaml.safe_load_all(built(overlay)) if (one["kind"], one["metadata"]["name"]) == (kind, name)
    )
    return found
