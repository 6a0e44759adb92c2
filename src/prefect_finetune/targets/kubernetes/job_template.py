"""The stock Kubernetes worker, taught to ask for GPUs."""

from copy import deepcopy
from typing import Any

from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS

GPU = "nvidia.com/gpu"

OWN_VARIABLES: dict[str, dict[str, Any]] = {
    "gpus": {"description": "The container's GPUs.", "type": "integer", "default": 0},
    "node_selector": {"description": "The labels that the pod's node must have.", "type": "object", "default": {}},
    "tolerations": {"description": "The taints that the pod puts up with.", "type": "array", "default": []},
    "env_from": {"description": "References to the container's secrets.", "type": "array", "default": []},
    "shared_memory": {"description": "The size of /dev/shm.", "type": "string", "default": "8192Mi"},
}


def new() -> dict[str, Any]:
    from prefect_kubernetes import KubernetesWorker

    template: dict[str, Any] = KubernetesWorker.get_default_base_job_template()
    variables = template["variables"]["properties"]
    variables |= deepcopy(OWN_VARIABLES)
    variables["finished_job_ttl"]["default"] = 3600  # for a Job whose coordinator did not live to delete it
    # An autoscaler would otherwise evict a job only to pack its nodes more tightly.
    keep = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    variables["annotations"]["default"] = keep

    pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
    pod |= {
        "nodeSelector": "{{ node_selector }}",
        "tolerations": "{{ tolerations }}",
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "{{ shared_memory }}"}}],
        "terminationGracePeriodSeconds": LONGEST_STOP_SECONDS,
        "shareProcessNamespace": True,  # so that the pod's first process reaps the engine's orphans
    }
    container = pod["containers"][0]
    container["resources"]["limits"][GPU] = "{{ gpus }}"
    container |= {
        "envFrom": "{{ env_from }}",
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return template
