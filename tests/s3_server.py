"""A real S3 server, SeaweedFS, on loopback."""

import json
import secrets
import subprocess

import s3fs

from tests.servers import await_port, free_ports

BUCKET = "bucket"
PORTS = [f"{part}.port{suffix}" for part in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
# Jobs get no more than the one bucket, and a team no more than one prefix in it.
TEAM = f"{BUCKET}/team"
ACTIONS = {"admin": ["Admin"]} | {
    name: [f"{action}:{scope}" for action in ("Read", "Write", "List")]
    for name, scope in {"jobs": BUCKET, "team": f"{TEAM}/*"}.items()
}


class S3Server:
    def __init__(self, weed, folder, address="127.0.0.1"):
        self._address = address
        self._folder, self._ports = folder, dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self._keys = {
            name: {"accessKey": secrets.token_hex(10), "secretKey": secrets.token_hex(20)} for name in ACTIONS
        }
        identities = [{"name": name, "credentials": [self._keys[name]], "actions": ACTIONS[name]} for name in ACTIONS]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self._command = [weed, "server", f"-ip={address}", f"-ip.bind={address}", "-dir=.", "-master.telemetry=false"]
        self._command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        self._command += ["-volume.max=32", *(f"-{name}={port}" for name, port in self._ports.items())]

    def __enter__(self):
        self.start()
        client(self.environment("admin")).mkdir(BUCKET)
        # A new server holds up one of its first writes for many seconds.
        for attempt in range(10):
            client(self.environment()).pipe(f"{BUCKET}/ready", bytes([attempt]))
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        await_port(self._ports["s3.port"], self._process, self._address)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def environment(self, name="jobs"):
        """With credentials and a region, clients ask no metadata address."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self._address}:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": self._keys[name]["accessKey"],
            "AWS_SECRET_ACCESS_KEY": self._keys[name]["secretKey"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def options(environment):
    return {
        "key": environment["AWS_ACCESS_KEY_ID"],
        "secret": environment["AWS_SECRET_ACCESS_KEY"],
        "endpoint_url": environment["AWS_ENDPOINT_URL"],
        "client_kwargs": {"region_name": environment["AWS_DEFAULT_REGION"]},
        "use_listings_cache": False,
    }


def client(environment):
    return s3fs.S3FileSystem(**options(environment))
