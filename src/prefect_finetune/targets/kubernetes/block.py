"""The Kubernetes target."""

from functools import cached_property
from typing import Any

from pydantic import Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import TargetError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.base import Caution, FixedPriceTarget, Unknown, finding
from prefect_finetune.targets.container import container_environment
from prefect_finetune.targets.kubernetes import job_template
from prefect_finetune.targets.kubernetes.api import Kubernetes, require_extra, saved_cluster
from prefect_finetune.targets.kubernetes.job_template import GPU
from prefect_finetune.targets.kubernetes.pod import TOKEN_LABEL, KubernetesJob
from prefect_finetune.targets.pool import PoolTarget

_PERMISSIONS = [(verb, "batch", "jobs") for verb in ("create", "list", "delete")]
_PERMISSIONS += [("list", "", resource) for resource in ("pods", "events")]


def _gpus_of(node: dict[str, Any]) -> int:
    return int(node["status"].get("allocatable", {}).get(GPU, 0))


class KubernetesTarget(FixedPriceTarget, PoolTarget):
    """Train in pods on a Kubernetes cluster. They need only the store, which must be on S3."""

    _block_type_name = "Finetune Kubernetes Target"
    _block_type_slug = "finetune-kubernetes-target"
    backend = worker_type = "kubernetes"
    spans_nodes = True

    namespace: Text = Field(
        default="default", pattern="^[a-z0-9-]+$", description="Jobs are created in this namespace."
    )
    cluster_config: Text | None = Field(
        default=None,
        description="Use the kubernetes-cluster-config block of this name. The default is the pod's own account, or "
        "your kubeconfig.",
    )
    secret: Text | None = Field(
        default=None,
        description="The keys of this Secret become the pods' variables, such as AWS_ACCESS_KEY_ID for the store.",
    )
    service_account: Text | None = Field(
        default=None,
        description="Pods run under this service account, which can give them the store and a private image.",
    )
    gpu_label: str = Field(default=f"{GPU}.product", description="This node label names the model of GPU.")
    gpu_types: Names = Field(
        default_factory=list, description="List the values of that label for which an autoscaler would add a node."
    )
    node_selector: dict[str, str] = Field(
        default_factory=dict, description="Jobs run only on nodes that have these labels."
    )
    tolerations: list[dict[str, Any]] = Field(
        default_factory=list, description="Pods get these tolerations, besides the one for the GPU taint."
    )
    cpu: Text | None = Field(default=None, description="Each pod requests this many cores, such as 8.")
    memory: Text | None = Field(
        default=None, description="Each pod requests this much RAM and may use no more, such as 64Gi."
    )

    @cached_property
    def api(self) -> Kubernetes:
        return Kubernetes(self.cluster_config)

    def require_usable(self) -> None:
        require_extra()

    def _gpu_nodes(self) -> list[dict[str, Any]]:
        if not self.api.allows("list", "", "nodes", ""):
            return []
        selector = ",".join(f"{name}={value}" for name, value in self.node_selector.items())
        nodes = self.api.items("/api/v1/nodes", labelSelector=selector)
        return [node for node in nodes if _gpus_of(node)]

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        """One for each model of GPU, with the most that a node has. If none is known, the scheduler chooses."""
        if not compute.gpus:
            return [self._offer(self.name)]
        shapes: dict[str | None, dict[str, Any]] = {}
        for node in sorted(self._gpu_nodes(), key=_gpus_of):
            labels = node["metadata"].get("labels", {})
            gpu = labels.get(self.gpu_label)
            # Several pods can share a node, and none can span two.
            pods = shapes.get(gpu, {}).get("most_nodes", 0) + _gpus_of(node) // compute.gpus
            shapes[gpu] = {"gpus": _gpus_of(node), "most_nodes": pods, "gpu_memory_mib": labels.get(f"{GPU}.memory")}
        for gpu in self.gpu_types:  # a node that is yet to come may have more
            shapes[gpu] = shapes.get(gpu, {}) | {"gpus": None, "most_nodes": None}
        return [
            self._offer(gpu or self.name, gpu=gpu, placement={self.gpu_label: gpu} if gpu else {}, **shape)
            for gpu, shape in (shapes or {None: {}}).items()
        ]

    def container(self, request: Request, node: int, store: FinetuneStore) -> KubernetesJob:
        return KubernetesJob(self.api, self.namespace, request.node_token(node))

    def job_template(self) -> dict[str, Any]:
        require_extra()
        return job_template.new()

    def updated_template(self, template: dict[str, Any]) -> dict[str, Any] | None:
        variables = template.get("variables", {}).get("properties", {})
        return template if job_template.OWN_VARIABLES.keys() <= variables.keys() else None

    def job_variables(self, request: Request, node: int, store: FinetuneStore) -> dict[str, Any]:
        compute = request.compute
        # Anyone who can read a Job reads its variables, so they hold no key.
        own = store.access.for_another_machine({}).to_environment() | self.env
        variables = {
            "namespace": self.namespace,
            "image": self.image,
            "labels": {TOKEN_LABEL: request.node_token(node)},
            "gpus": compute.gpus or 0,
            "node_selector": self.node_selector | request.placement,
            "tolerations": [*self.tolerations, *([{"key": GPU, "operator": "Exists"}] if compute.gpus else [])],
            "shared_memory": f"{self.shared_memory_mib}Mi",
            "cpu_request": self.cpu,
            "memory_request": self.memory,
            "memory_limit": self.memory,
            "service_account_name": self.service_account,
            "env": container_environment(own),
            "env_from": [{"secretRef": {"name": self.secret}}] if self.secret else [],
        }
        if self.cluster_config:
            block_id = saved_cluster(self.cluster_config)._block_document_id
            variables["cluster_config"] = {"$ref": {"block_document_id": str(block_id)}}
        return {name: value for name, value in variables.items() if value is not None}

    def worker_environment(self) -> dict[str, str]:
        # The coordinator follows its pods. The worker's observer would mark an evicted job as crashed before it saves.
        return {"PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_ENABLED": "false"}

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        def permissions() -> str:
            lacking = [
                f"{verb} {resource}"
                for verb, group, resource in _PERMISSIONS
                if not self.api.allows(verb, group, resource, self.namespace)
            ]
            if lacking:
                raise TargetError(f"These credentials may not {', '.join(lacking)} in {self.namespace}. Grant that.")
            return f"may run Jobs in {self.namespace}"

        def store_from_a_job() -> str:
            if not store.bucket:
                raise TargetError(f"Pods cannot reach the folder {store.uri}. Use a store on S3.")
            if not (self.secret or self.service_account):
                raise Caution(
                    "Pods get no keys for the store. Set secret or service_account, unless nodes have a role."
                )
            return f"through the target's {'secret' if self.secret else 'service_account'}"

        def gpus() -> str:
            offers = self.offers(Compute(gpus=1), store)
            known = [offer.gpu or "GPUs of no label" for offer in offers if offer.gpu or offer.gpus]
            if known:
                return ", ".join(known)
            raise Unknown(f"No node that these credentials can list has {GPU}. For an autoscaler, set gpu_types.")

        found = [finding("permissions", permissions), finding("store from a job", store_from_a_job)]
        return [*found, *([finding("GPUs", gpus)] if thorough else []), *super().check(store, thorough)]
