"""A real Kubernetes control plane on loopback, and a stand-in for the kubelets that runs each pod as a process."""

import base64
import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.support.clusters import program
from tests.support.containers import Container
from tests.support.processes import free_ports, running, wait_for

PODS, JOBS = "/api/v1/namespaces/default/pods", "/apis/batch/v1/namespaces/default/jobs"
IMAGE = "trainer:1"


class Cluster:
    def __init__(self, folder):
        self.folder, self.ports = folder, free_ports(3)
        self.url = f"https://127.0.0.1:{self.ports[2]}"
        self.client = httpx.Client(
            base_url=self.url, headers={"Authorization": "Bearer admin"}, verify=False, trust_env=False
        )
        self.started = {}
        """Each pod that has run, as it was then, with its container."""
        self._signalled, self._stopping = set(), threading.Event()

    def kubeconfig(self, user="admin", login=None):
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "insecure-skip-tls-verify": True}}],
            "users": [{"name": user, "user": login or {"token": user}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        }
        (file := self.folder / f"{user}.json").write_text(json.dumps(config))
        return file

    def create(self, path, name, labels=None, **parts):
        self.client.post(path, json={"metadata": {"name": name, "labels": labels}, **parts}).raise_for_status()

    def add_node(self, name, gpus=0, gpu=None, memory_mib=None):
        room = {"cpu": "32", "memory": "128Gi", "pods": "10", "nvidia.com/gpu": str(gpus)}
        labels = {"nvidia.com/gpu.product": gpu, "nvidia.com/gpu.memory": str(memory_mib)} if gpus else {}
        taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}] if gpus else []
        self.create("/api/v1/nodes", name, labels, spec={"taints": taints}, status={"capacity": room})

    def items(self, path):
        return self.client.get(path).raise_for_status().json()["items"]

    def evict(self, pod):
        self.create(f"{PODS}/{pod}/eviction", pod, apiVersion="policy/v1", kind="Eviction")

    def _report(self, name, phase, **state):
        container = {
            "name": "prefect-job",
            "image": IMAGE,
            "imageID": "",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
        patch = {"status": {"phase": phase, "containerStatuses": [container]}}
        self.client.patch(f"{PODS}/{name}/status", json=patch, headers={"Content-Type": "application/merge-patch+json"})

    def _start(self, name, pod):
        (container,) = pod["spec"]["containers"]
        if container["image"] != IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{container["image"]}"'}
            return self._report(name, "Pending", waiting=waiting)
        environment = {}
        for source in container.get("envFrom", []):
            secret = self.client.get(f"/api/v1/namespaces/default/secrets/{source['secretRef']['name']}").json()
            environment |= {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        environment |= {each["name"]: each.get("value", "") for each in container["env"]}
        self.started[name] = pod, Container(self.folder, container["args"], environment)
        return self._report(name, "Running", running={})

    def _tend(self, pod):
        name, leaving = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        _, container = self.started.get(name, (None, None))
        if not (container or leaving):
            self._start(name, pod)
        elif container and container.status is None:
            if leaving and name not in self._signalled:
                self._signalled.add(name)
                container.process.terminate()
        elif container and pod["status"]["phase"] == "Running":
            ending = {"exitCode": container.status, "message": container.output[-2000:] if container.status else ""}
            self._report(name, "Failed" if container.status else "Succeeded", terminated=ending)
        elif leaving:
            self.client.delete(f"{PODS}/{name}", params={"gracePeriodSeconds": 0})

    def _kubelet(self):
        while not self._stopping.wait(0.5):
            for pod in self.items(PODS):
                if pod["spec"].get("nodeName"):
                    self._tend(pod)

    def _is_ready(self):
        with suppress(httpx.HTTPError):
            return self.client.get("/api/v1/namespaces/default").is_success

    @contextmanager
    def up(self):
        folder, (etcd, peer) = self.folder, (f"http://127.0.0.1:{port}" for port in self.ports[:2])
        (folder / "tokens").write_text("admin,admin,1,system:masters\nnobody,nobody,2\n")
        subprocess.run(
            [program("ssh-keygen"), "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", folder / "key"], check=True
        )
        client = {"kubeconfig": self.kubeconfig(), "leader-elect": "false", "secure-port": 0}
        programs = {
            "etcd": {"data-dir": folder / "etcd", "listen-client-urls": etcd, "advertise-client-urls": etcd}
            | {"listen-peer-urls": peer, "unsafe-no-fsync": "true"},
            "kube-apiserver": {"etcd-servers": etcd, "cert-dir": folder, "secure-port": self.ports[2]}
            | {"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none"}
            | {"token-auth-file": folder / "tokens", "authorization-mode": "RBAC", "service-account-issuer": self.url}
            | {"service-account-key-file": folder / "key", "service-account-signing-key-file": folder / "key"}
            | {"disable-admission-plugins": "ServiceAccount,TaintNodesByCondition"},
            "kube-scheduler": client,
            "kube-controller-manager": client | {"controllers": "job,garbagecollector,resourcequota"},
        }
        with ExitStack() as stack:
            for name, options in programs.items():
                start = [program(name), *(f"--{option}={value}" for option, value in options.items())]
                stack.enter_context(running(start, folder / f"{name}.log"))
                if name == "kube-apiserver":
                    wait_for(self._is_ready, "the API server", 120)
            (kubelet := threading.Thread(target=self._kubelet)).start()
            try:
                yield self
            finally:
                self._stopping.set()
                kubelet.join()
                for _, container in self.started.values():
                    container.kill()
