"""Asking Kubernetes what became of a Job and its pod. The stock worker only creates them."""

from typing import Any

from prefect.client.schemas.objects import FlowRun

from prefect_finetune.errors import Cancelled, FinetuneError, MachineLost, OutOfMemory, TargetError
from prefect_finetune.targets.allocation import Status
from prefect_finetune.targets.cluster.shell import cause_in
from prefect_finetune.targets.kubernetes.api import Kubernetes
from prefect_finetune.targets.pool import Container

TOKEN_LABEL = "prefect-finetune/token"
_CANNOT_START = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_SIGNALLED = (137, 143)


def _words(report: dict[str, Any]) -> str:
    return ": ".join(report[key].strip().rstrip(".") for key in ("reason", "message") if report.get(key))


def _why_ended(ending: dict[str, Any]) -> FinetuneError | None:
    if ending.get("reason") == "OOMKilled":
        return OutOfMemory("Kubernetes killed the container for using more memory than it may.")
    status = ending["exitCode"]
    if status in _SIGNALLED:
        return MachineLost(f"The container was ended by a signal (status {status}).")
    if status:
        cause = cause_in(ending.get("message", "")) or "Check that its image has this version of prefect-finetune."
        return TargetError(f"The container ended with status {status}. {cause}")
    return None


def pod_status(pod: dict[str, Any]) -> Status:
    status = pod["status"]
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    state: dict[str, Any] = next(
        (each["state"] for each in status.get("containerStatuses", []) if each["name"] == "prefect-job"), {}
    )
    ended = status["phase"] in ("Succeeded", "Failed")
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("status") == "True":
        return Status("stopped" if ended else "placed", MachineLost(f"The pod was evicted ({_words(disruption)})."))
    if ended and ("terminated" not in state or status.get("reason")):
        return Status("stopped", MachineLost(f"The pod's node ended it ({_words(status) or 'no reason given'})."))
    if ended:
        return Status("stopped", _why_ended(state["terminated"]))
    if not pod["spec"].get("nodeName"):
        cause = conditions.get("PodScheduled", {}).get("message", "").partition(" preemption:")[0].rstrip(".")
        return Status("waiting", detail=cause and f"Kubernetes has no node for the pod: {cause}")
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _CANNOT_START:
        remedy = "Check the target's image, secret and service_account."
        return Status("placed", TargetError(f"The container cannot start ({_words(waiting)}). {remedy}"))
    return Status("placed", detail=f"On the node {pod['spec']['nodeName']}")


class KubernetesJob(Container):
    def __init__(self, api: Kubernetes, namespace: str, token: str) -> None:
        self._api = api
        self._selector = f"{TOKEN_LABEL}={token}"
        self._jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self._core = f"/api/v1/namespaces/{namespace}"
        self._last: Status | None = None
        self._stopping = False

    def status(self, run: FlowRun) -> Status | None:
        pods = self._api.items(f"{self._core}/pods", labelSelector=self._selector)
        jobs = self._api.items(self._jobs, labelSelector=self._selector)  # second, so that a new pod's Job is seen
        if not jobs:
            if not (run.infrastructure_pid or pods or self._last):
                return None
            deleted = Cancelled("Someone deleted the Kubernetes Job. Run it again to resume.")
            return Status("placed" if pods else "stopped", None if self._stopping else deleted)
        self._last = pod_status(pods[0]) if pods else self._without_pod(jobs[0])
        return self._last

    def _without_pod(self, job: dict[str, Any]) -> Status:
        if job["status"].get("failed") or job["status"].get("succeeded"):
            return Status("stopped", (self._last and self._last.error) or MachineLost("The pod was deleted."))
        refusal = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        for event in self._api.items(f"{self._core}/events", fieldSelector=refusal)[:1]:
            return Status("waiting", detail=f"Kubernetes refuses the pod: {event['message'].rstrip('.')}")
        return self._last or Status("waiting")

    def stop(self, run: FlowRun) -> None:
        self._stopping = True
        for job in self._api.items(self._jobs, labelSelector=self._selector):
            self._api.call("DELETE", f"{self._jobs}/{job['metadata']['name']}", propagationPolicy="Background")
