import gzip
import json
import shutil
import subprocess
import sys

import pytest

from pipeline.daily.kubernetes import OVERRIDES, OWNER, SCHEDULED
from pipeline.errors import Rejected
from tests.jobs.commands import environment
from tests.k8s.api_server import api_server
from tests.k8s.manifests import OVERLAYS, ROOT, built, manifest
from tests.servers import await_true
from tests.support import settings

APPLY = "apply", "--server-side", "--validate=strict", "--filename=-"
FAILURE = "Job entrypoint command failed with exit code {}, last available logs: exit code 3"


@pytest.fixture(scope="module")
def cluster(kuberay_crds, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.kubectl(*APPLY, given=gzip.decompress((kuberay_crds / "ray.io_rayjobs.yaml.gz").read_bytes()).decode())
        await_true(lambda: cluster.run("get", "rayjobs").returncode == 0)
        cluster.kubectl(*APPLY, given=built("cpu"))
        (account := cluster.folder / "account").mkdir()
        (account / "token").write_text(cluster.kubectl("create", "token", "afnplus-launcher"))
        (account / "namespace").write_text("afnplus")
        shutil.copy(cluster.authority, account / "ca.crt")
        yield cluster


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_overlay_passes_strict_validation(cluster, overlay):
    result = cluster.run(*APPLY, "--dry-run=server", given=built(overlay))
    assert (result.returncode, result.stderr) == (0, "")
    assert (
        "replicaz"
        in cluster.run(*APPLY, "--dry-run=server", given=built(overlay).replace(" replicas:", " replicaz:")).stderr
    )


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.parametrize("job", ["fit", "retrain"])
def test_what_the_api_server_does_not_check(overlay, job):
    spec, files = (
        manifest("RayJob", f"afnplus-{job}", overlay)["spec"],
        manifest("ConfigMap", "afnplus-overrides", overlay)["data"],
    )
    lines = [line for word in spec["entrypoint"].split()[3:] for line in files[word.split("/")[-1]].splitlines()]
    wanted = settings(*(line for line in lines if not line.startswith("#")), job=job).cluster
    [group] = spec["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert group["replicas"] * int(limits.get("nvidia.com/gpu", 0)) == wanted.workers * wanted.gpus
    assert (spec["shutdownAfterJobFinishes"], spec["rayClusterSpec"]["authOptions"]) == (True, {"mode": "token"})
    assert len({line.strip(" -") for line in built(overlay).splitlines() if "image:" in line}) == 1


def test_the_launcher_may_do_no_more_than_it_needs(cluster):
    def may(*action):
        return (
            cluster.run("auth", "can-i", *action, "--as=system:serviceaccount:afnplus:afnplus-launcher").returncode == 0
        )

    assert may("create", "rayjobs")
    assert not any([may("get", "secrets"), may("create", "pods"), may("create", "rayjobs", "--namespace=default")])


class Day:
    """A Job as the CronJob's controller makes it. The test plays the kubelet and KubeRay's operator."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        cluster.kubectl("create", "job", name, "--from=cronjob/afnplus-retrain")
        cluster.kubectl(
            "annotate", f"job/{name}", f"{SCHEDULED}=2026-03-08T23:50:00Z", f"{OVERRIDES}=checks.enabled=false"
        )
        self.job = cluster.get(f"job/{name}")

    def start_pod(self):
        [container] = self.job["spec"]["template"]["spec"]["containers"]
        _, *arguments = (word.replace("$(JOB_NAME)", self.name) for word in container["command"])
        pod = subprocess.Popen(
            [sys.executable, *arguments, f"--account={self.cluster.folder}/account", "--poll-seconds=0.1"],
            env=environment(KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=str(self.cluster.port)),
            stdout=subprocess.PIPE,
            text=True,
        )
        return pod, pod.stdout.readline().split()[2].rstrip(":")

    def rayjobs(self):
        return self.cluster.get("rayjobs", f"--selector={OWNER}={self.job['metadata']['uid']}")["items"]

    def end(self, rayjob, code):
        status = {"jobDeploymentStatus": "Failed", "jobStatus": "FAILED", "message": FAILURE.format(code)}
        status = status if code else {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}
        self.cluster.kubectl(
            "patch", rayjob, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        )


def test_a_failed_day_is_retried_with_the_same_date_until_it_succeeds(cluster):
    day = Day(cluster, "retried")
    for code, expected in [(2, 1), (0, 0)]:
        pod, rayjob = day.start_pod()
        assert pod.poll() is None
        day.end(rayjob, code)
        assert pod.wait(30) == expected
    template = cluster.get("rayjob/afnplus-retrain")["spec"]
    expected = template | {
        "suspend": False,
        "entrypoint": f"{template['entrypoint']} date=2026-03-07 checks.enabled=false",
    }
    assert [rayjob["spec"] for rayjob in day.rayjobs()] == [expected] * 2
    assert all(len(rayjob["metadata"]["name"]) <= 47 for rayjob in day.rayjobs())


def test_a_rejection_is_not_retried_and_a_new_pod_waits_for_the_rayjob_of_a_dead_one(cluster):
    day = Day(cluster, "rejected")
    dead, rayjob = day.start_pod()
    dead.kill()
    pod, adopted = day.start_pod()
    day.end(rayjob, Rejected.EXIT_CODE)
    rule = day.job["spec"]["podFailurePolicy"]["rules"][0]
    assert (adopted, rule["action"], rule["onExitCodes"]["values"]) == (rayjob, "FailJob", [pod.wait(30)])


def test_a_launcher_that_is_told_to_stop_takes_its_rayjob_along(cluster):
    day = Day(cluster, "stopped")
    pod, _ = day.start_pod()
    pod.terminate()
    assert pod.wait(30) == 1
    assert not day.rayjobs()


def test_only_a_daily_attempt_has_a_deadline_and_the_image_finds_gkes_driver():
    deadlines = [
        manifest("RayJob", f"afnplus-{job}")["spec"].get("activeDeadlineSeconds") for job in ("fit", "retrain")
    ]
    assert deadlines == [None, 6 * 3600]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "k8s" / "Dockerfile").read_text()
