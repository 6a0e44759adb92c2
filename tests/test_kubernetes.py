"""Runs through the stock Kubernetes worker, on a real API server, scheduler and job controller."""

import asyncio
import json
import uuid

import kubernetes_validate
import pytest
from kubernetes_asyncio.client import ApiClient
from prefect.client.schemas.objects import FlowRun
from prefect_kubernetes import KubernetesWorker

from prefect_finetune.blocks import FinetuneStore, KubernetesTarget
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.plans import Offer
from prefect_finetune.targets.kubernetes.api import Kubernetes
from tests.support.contract import TargetContract, assert_trained_as_one_process, flashcards, own_work, wait_for_steps
from tests.support.drills import attempts_of
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.kubernetes import IMAGE, JOBS, PODS, Cluster
from tests.support.processes import params, wait_for
from tests.support.site import Site

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]
KEYS = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret"}
TARGET = {"image": IMAGE, "secret": "store", "silence_seconds": 40, "work_pool": "finetune-k8s", "price_per_hour": 3}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kubernetes")).up() as cluster:
        cluster.add_node("plain")
        cluster.add_node("large", 2, "NVIDIA-A100-SXM4-40GB", 40960)
        cluster.add_node("small", 1, "NVIDIA-L4", 23034)
        cluster.create("/api/v1/namespaces/default/secrets", "store", stringData=KEYS)
        yield cluster


@pytest.fixture(scope="module")
def site(tmp_path_factory, cluster, s3_url):
    settings = {"KUBECONFIG": cluster.kubeconfig(), "AWS_ENDPOINT_URL_S3": s3_url, EMULATE_GPUS: "true"}
    site = Site(tmp_path_factory.mktemp("site"), **settings, **{STORE: f"s3://tests/{uuid.uuid4().hex}"})
    with site.up():
        site.add_target("kubernetes", "k8s", **TARGET)
        site.wait_for_worker("finetune-k8s")
        yield site


@pytest.fixture
def assert_idle(cluster):
    def check():
        assert [name for name, (_, container) in cluster.started.items() if container.status is None] == []
        wait_for(lambda: not (cluster.items(PODS) or cluster.items(JOBS)), "an empty namespace", 30)

    return check


@pytest.fixture
def work(tmp_path, tiny_lm):
    return own_work(flashcards(tmp_path), tiny_lm, target="k8s")


def newest_pod(cluster):
    return list(cluster.started.values())[-1][0]


class TestKubernetes(TargetContract):
    backends = ("kubernetes",)

    @pytest.fixture
    def target(self):
        return {"target": "k8s", "nodes": 2, "gpus": 1}


@pytest.mark.slow
def test_an_evicted_job_on_two_gpus_resumes(site, cluster, assert_idle, work, tmp_path):
    work |= {"gpus": 2, "gpu_type": "A100", "max_steps": 150}
    run_id = site.start("finetune/instruct", **work)
    wait_for_steps(site, run_id)

    pod = newest_pod(cluster)
    cluster.evict(pod["metadata"]["name"])

    result = site.result(run_id)
    evicted, completed = attempts_of(site, run_id)
    assert evicted["ended"] == "MachineLost"
    assert completed["ended"] == "Completed"
    assert "evicted (EvictionByEvictionAPI" in evicted["reason"]
    assert "Resuming from step" in site.logs(run_id)
    assert_trained_as_one_process(site, result, work, tmp_path)
    assert_idle()

    (container,) = pod["spec"]["containers"]
    assert pod["spec"]["nodeName"] == "large"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert pod["spec"]["volumes"] == [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}]
    assert container["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]
    assert "testsecret" not in json.dumps(pod)
    assert not {"PREFECT_API_URL", "PREFECT_API_KEY"} & {each["name"] for each in container["env"]}


def test_cheapest_falls_through_a_pod_that_no_node_takes(site, cluster, assert_idle, work):
    cheap = {"price_per_hour": 1, "gpu_types": ["NVIDIA-L4"], "memory": "1Ti", "capacity_seconds": 8}
    site.add_target("kubernetes", "cheap", **TARGET | cheap)
    run_id = site.start("finetune/instruct", **work | {"target": "cheapest", "gpus": 1, "gpu_type": "L4"})

    site.result(run_id)

    refused, completed = attempts_of(site, run_id)
    assert [each["machine"] for each in (refused, completed)] == ["cheap: NVIDIA-L4", "k8s: NVIDIA-L4"]
    assert "Kubernetes has no node for the pod: 0/3 nodes are available" in refused["reason"]
    assert "Insufficient memory" in refused["reason"]
    assert newest_pod(cluster)["spec"]["nodeName"] == "small"
    assert_idle()


@pytest.mark.slow
def test_a_missing_image_a_quota_and_a_deleted_job_are_explained(site, cluster, assert_idle, work):
    site.add_target("kubernetes", "broken", **TARGET | {"image": "absent:1", "capacity_seconds": 8})
    broken = params(work | {"target": "broken", "gpus": 1})
    assert 'ImagePullBackOff: Back-off pulling image "absent:1"' in site.cli("run", "instruct", *broken).err

    quotas = "/api/v1/namespaces/default/resourcequotas"
    cluster.create(quotas, "gpus", spec={"hard": {"requests.nvidia.com/gpu": "0"}})
    wait_for(lambda: cluster.items(quotas)[0]["status"], "the quota")
    assert "exceeded quota: gpus" in site.cli("run", "instruct", *broken).err
    cluster.client.delete(f"{quotas}/gpus")
    assert_idle()

    wait_for_steps(site, run_id := site.start("finetune/instruct", **work | {"gpus": 0, "max_steps": 10**6}))
    assert newest_pod(cluster)["spec"]["nodeName"] == "plain"
    cluster.client.delete(JOBS, params={"propagationPolicy": "Background"})
    state = site.finished(run_id).state
    assert state.is_cancelled()
    assert state.message == "Someone deleted the Kubernetes Job. Run it again to resume."
    assert_idle()


def test_the_check_names_the_gpus_and_what_credentials_lack(site, cluster):
    def found(**changes):
        done = site.cli("target", "check", "k8s", "--json", **changes)
        return {each["check"]: each["message"] for each in json.loads(done.out)["findings"]}

    assert found()["GPUs"] == "NVIDIA-L4, NVIDIA-A100-SXM4-40GB"
    assert "may not create jobs, list jobs" in found(KUBECONFIG=cluster.kubeconfig("nobody"))["permissions"]


def test_a_login_that_has_expired_is_made_again(cluster, tmp_path, monkeypatch):
    """As on EKS, a program gives the token. Its first is one that the server no longer takes."""
    version = "client.authentication.k8s.io/v1beta1"
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "%s"}})
    script = f"token=expired; [ -s {tmp_path}/logins ] && token=admin; echo >> {tmp_path}/logins"
    login = {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", f"{script}; printf '{answer}' $token"]}}
    file = cluster.kubeconfig("eks", login)
    monkeypatch.setattr("kubernetes_asyncio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(file))
    api = Kubernetes(None)

    assert [len(api.items("/api/v1/nodes")) for _ in range(3)] == [3] * 3
    assert (tmp_path / "logins").read_text() == "\n\n"


def test_the_job_that_is_sent_fits_kubernetess_schema(api):
    """An API server drops a field that it does not know, such as a misspelt one, without a word."""
    fields = {"cpu": "8", "memory": "64Gi", "service_account": "jobs", "node_selector": {"pool": "gpus"}}
    target = KubernetesTarget(**TARGET | fields)
    offer = Offer(instance="large", placement={target.gpu_label: "NVIDIA-L4"})
    store = FinetuneStore.at("s3://tests")
    variables = target.job_variables(target.request("token", store, compute=Compute(gpus=2), offer=offer), 0, store)
    made = KubernetesWorker.job_configuration.from_template_and_values(target.job_template(), variables)
    configuration = asyncio.run(made)
    configuration.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="run-job-1"))

    assert "nvidia.com/gpu" in json.dumps(configuration.job_manifest)
    sent = ApiClient.sanitize_for_serialization(object.__new__(ApiClient), configuration.job_manifest)
    for name in ("completions", "parallelism"):  # a Job's fields, which Prefect's worker insists on having in the pod
        del sent["spec"]["template"]["spec"][name]
    kubernetes_validate.validate(sent, kubernetes_validate.utils.latest_version(), strict=True)
