"""Calls to the Kubernetes API, with the credentials that the stock worker would use."""

from functools import cached_property
from http import HTTPStatus
from importlib.util import find_spec
from typing import Any, cast

from prefect.utilities.asyncutils import run_coro_as_sync

from prefect_finetune.blocks.documents import find
from prefect_finetune.errors import TargetError

_SECONDS = 20


def require_extra() -> None:
    if not find_spec("prefect_kubernetes"):
        raise TargetError("A Kubernetes target needs its extra: pip install 'prefect-finetune[kubernetes]'.")


def saved_cluster(name: str) -> Any:
    from prefect_kubernetes import KubernetesClusterConfig

    if block := find(KubernetesClusterConfig, name):
        return block
    raise TargetError(f'cluster_config: no kubernetes-cluster-config block is named "{name}". Save it first.')


class Kubernetes:
    def __init__(self, cluster_config: str | None) -> None:
        require_extra()
        self._cluster_config = cluster_config

    @cached_property
    def _configuration(self) -> Any:
        from kubernetes_asyncio import client, config

        made = client.Configuration()
        try:
            if self._cluster_config:
                block = saved_cluster(self._cluster_config)
                run_coro_as_sync(config.load_kube_config_from_dict(block.config, block.context_name, made))
                return made
            try:
                config.load_incluster_config(made)
            except config.ConfigException:
                run_coro_as_sync(config.load_kube_config(client_configuration=made))
        except (config.ConfigException, OSError) as error:
            raise TargetError(
                f"No Kubernetes cluster is configured ({error}). Set KUBECONFIG or cluster_config."
            ) from None
        return made

    def _request(
        self, method: str, path: str, body: dict[str, Any] | None, query: dict[str, str]
    ) -> tuple[int, dict[str, Any]]:
        from aiohttp import ClientError
        from kubernetes_asyncio.client import ApiClient

        configuration = self._configuration

        async def ask() -> tuple[int, dict[str, Any]]:
            async with ApiClient(configuration) as client:
                response = await client.call_api(
                    path,
                    method,
                    query_params=list(query.items()),
                    body=body,
                    auth_settings=["BearerToken"],
                    _preload_content=False,
                    _request_timeout=_SECONDS,
                )
                return response.status, await response.json()

        try:
            return cast("tuple[int, dict[str, Any]]", run_coro_as_sync(ask()))
        except (ClientError, TimeoutError) as error:
            raise TargetError(f"Kubernetes at {configuration.host} did not answer: {error or 'timed out'}.") from None

    def call(self, method: str, path: str, body: dict[str, Any] | None = None, **query: str) -> dict[str, Any]:
        status, answer = self._request(method, path, body, query)
        # A login expires, on EKS after 15 minutes. One that failed is taken for an anonymous user's.
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            vars(self).pop("_configuration", None)
            status, answer = self._request(method, path, body, query)
        if status >= HTTPStatus.BAD_REQUEST:
            raise TargetError(f"Kubernetes refused: {answer.get('message')}.")
        return answer

    def items(self, path: str, **query: str) -> list[dict[str, Any]]:
        return list(self.call("GET", path, None, **query)["items"])

    def allows(self, verb: str, group: str, resource: str, namespace: str) -> bool:
        asked = {"verb": verb, "group": group, "resource": resource, "namespace": namespace}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(self.call("POST", path, {"spec": {"resourceAttributes": asked}})["status"]["allowed"])
