"""What the tests' servers have in common."""

import shutil
import socket
import time
from contextlib import ExitStack, suppress

import psutil
import pytest


def program(name):
    return shutil.which(name) or pytest.skip(f"needs `{name}` on the PATH; .ci/run installs it from conda-forge")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def await_true(condition, seconds=120, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def await_port(port, process, address="127.0.0.1"):
    def is_open():
        assert process.poll() is None, f"{process.args[0]} stopped"
        with socket.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    await_true(is_open)


def kill_tree(root):
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    root.wait()
