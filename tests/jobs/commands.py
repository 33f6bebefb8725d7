"""Running the installed command as a user does."""

import os
import subprocess
import sys
from pathlib import Path

AFNPLUS = Path(sys.executable).with_name("afnplus")


def environment(**extra):
    """Without what the tests' own Ray, or a wrapper, has set: the job must see to its own privacy."""
    return {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_"))} | extra


def afnplus(*arguments, cwd=None, **variables):
    return subprocess.run(
        [AFNPLUS, *arguments], capture_output=True, text=True, cwd=cwd, env=environment(**variables), timeout=600
    )
