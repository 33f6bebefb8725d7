"""How much of the machine's memory this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a line's controllers: where its groups lie, and the file of the limit. Version 2 names no controller.
LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def memory_limit() -> int:
    """The least of the machine's, and of the limits of its container or any other control group around it."""
    limits = [psutil.virtual_memory().total]
    for _, controllers, group in (line.split(":", 2) for line in OWN_GROUPS.read_text().splitlines()):
        if controllers in LIMITS:
            mount, name = LIMITS[controllers]
            for around in (own := Path(group.lstrip("/")), *own.parents):
                # A container sees its own group as the root, and "max" is no limit.
                with suppress(OSError, ValueError):
                    limits.append(int((GROUPS / mount / around / name).read_text()))
    return min(limits)
