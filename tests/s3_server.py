"""A real S3 server, SeaweedFS, on loopback."""

import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import s3fs

BUCKET = "bucket"
PORTS = [f"{part}.port{suffix}" for part in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]


@contextmanager
def s3_server(weed, folder):
    """Gives the environment that reaches it. With credentials and a region, clients ask no metadata address."""
    # Jobs get no more than the one bucket.
    actions = {"admin": ["Admin"], "jobs": [f"{action}:{BUCKET}" for action in ("Read", "Write", "List")]}
    keys = {name: {"accessKey": secrets.token_hex(10), "secretKey": secrets.token_hex(20)} for name in actions}
    identities = [{"name": name, "credentials": [keys[name]], "actions": actions[name]} for name in actions]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in PORTS}
    command = [weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
    command += ["-s3", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
    command += ["-volume.max=32", *(f"-{name}={port}" for name, port in ports.items())]

    def environment(name):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": keys[name]["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys[name]["secretKey"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            _await_port(ports["s3.port"], server)
            client(environment("admin")).mkdir(BUCKET)
            yield environment("jobs")
        finally:
            server.kill()


def client(environment):
    return s3fs.S3FileSystem(
        key=environment["AWS_ACCESS_KEY_ID"],
        secret=environment["AWS_SECRET_ACCESS_KEY"],
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        client_kwargs={"region_name": environment["AWS_DEFAULT_REGION"]},
        use_listings_cache=False,
    )


def _await_port(port, server):
    deadline = time.monotonic() + 90
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert server.poll() is None, "SeaweedFS stopped"
        assert time.monotonic() < deadline, "SeaweedFS did not start"
        time.sleep(0.2)
