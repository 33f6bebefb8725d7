"""A real kube-apiserver and etcd on loopback. There is no controller, operator or kubelet."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from tests.servers import await_port, await_true, free_ports, program


class Kubernetes:
    def __init__(self, folder, port, token):
        self.folder, self.port, self.authority = folder, port, folder / "certificates" / "apiserver.crt"
        self._command = [
            program("kubectl"),
            f"--server=https://127.0.0.1:{port}",
            f"--token={token}",
            "--namespace=afnplus",
        ]
        self._command += [
            f"--certificate-authority={self.authority}",
            f"--cache-dir={folder}/cache",
            "--kubeconfig=/dev/null",
        ]

    def run(self, *arguments, given=None):
        return subprocess.run([*self._command, *arguments], input=given, capture_output=True, text=True, timeout=120)

    def kubectl(self, *arguments, given=None):
        result = self.run(*arguments, given=given)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))


@contextmanager
def api_server(folder):
    (client, peer, port), token = free_ports(3), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    etcd = [program("etcd"), "--data-dir=etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    server = [program("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=certificates"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file=tokens", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"]
    server += [
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-account-issuer=tests",
    ]
    with (folder / "log").open("w") as log, ExitStack() as stack:
        for command, listening in ((etcd, client), (server, port)):
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
            await_port(listening, process)
        kubernetes = Kubernetes(folder, port, token)
        await_true(lambda: kubernetes.run("get", "--raw=/readyz").returncode == 0, pause=0.5)
        yield kubernetes
