"""Chooses fbgemm's CUDA or CPU build when the package is built.

torchrec requires `fbgemm-gpu`, which does not import without an NVIDIA driver. `fbgemm-gpu-cpu` does,
but pip would unpack the other over it. So without a driver, a wheel with no code takes the name
`fbgemm-gpu` and depends on the CPU build.
"""

import os
from ctypes.util import find_library
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from zipfile import ZipFile, ZipInfo

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = self.config["fbgemm-version"]
        device = os.environ.get("AFNPLUS_DEVICE") or ("cuda" if find_library("nvidia-ml") else "cpu")
        if device not in ("cpu", "cuda"):
            raise ValueError(f"AFNPLUS_DEVICE is {device!r}; it must be cpu or cuda.")
        fbgemm = f"=={version}" if device == "cuda" else f" @ {_write_stand_in(version).as_uri()}"
        metadata["dependencies"] = [*self.config["dependencies"], f"fbgemm-gpu{fbgemm}"]


def _write_stand_in(version: str) -> Path:
    """In the user's cache, since a built wheel refers to it after the build's folder has gone."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "afnplus").absolute()
    name = f"fbgemm_gpu-{version}+cpu"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: fbgemm-gpu\nVersion: {version}+cpu\n"
        f"Requires-Dist: fbgemm-gpu-cpu=={version}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: afnplus\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "".join(f"{name}.dist-info/{file},,\n" for file in ("METADATA", "WHEEL", "RECORD")),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, delete=False) as partial, ZipFile(partial, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(ZipInfo(f"{name}.dist-info/{file}"), text)
    return Path(partial.name).replace(folder / f"{name}-py3-none-any.whl")
