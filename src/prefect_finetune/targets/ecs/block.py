"""The ECS target."""

from functools import cached_property
from typing import Any

from prefect_aws import AwsCredentials
from pydantic import Field, field_validator, model_validator

from prefect_finetune.blocks.documents import find, without_empty_blocks
from prefect_finetune.blocks.store import FinetuneStore, aws_access
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.launch.cuda import is_before_turing
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.allocation import Allocation, Request
from prefect_finetune.targets.base import finding
from prefect_finetune.targets.container import container_environment
from prefect_finetune.targets.ecs import checks, job_template, network
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.capacity import Capacity, require_room, scaling_offers, standing_offers
from prefect_finetune.targets.ecs.catalog import Catalog
from prefect_finetune.targets.ecs.task import EcsTask
from prefect_finetune.targets.pool import PoolAllocation, PoolTarget

_OBSERVER = "PREFECT_INTEGRATIONS_AWS_ECS_OBSERVER_SQS_QUEUE"
_TRACKER_VARIABLES = {"mlflow": {"MLFLOW_TRACKING_URI"}, "wandb": {"WANDB_API_KEY", "WANDB_MODE"}}


class EcsTarget(PoolTarget):
    """Train as a task on an ECS cluster with EC2 capacity. `prefect-finetune aws up` makes one."""

    _block_type_name = "Finetune ECS Target"
    _block_type_slug = "finetune-ecs-target"
    backend = worker_type = "ecs"
    spans_nodes = True

    cluster: str = Field(description="Jobs run on the cluster with this name or ARN.")
    credentials: AwsCredentials | None = Field(
        default=None,
        description="Use the saved AWS credentials block of this name. The default is the machine's own credentials.",
    )
    capacity: list[Capacity] = Field(
        default_factory=list,
        description="List the capacity providers, each with provider, instance_type and optionally spot, limit and "
        "zones. Without any, jobs use the instances that are registered with the cluster.",
    )
    task_role_arn: str | None = Field(
        default=None, description="The container has this role, which needs access to the store."
    )
    execution_role_arn: str | None = Field(default=None, description="ECS pulls the image with this role.")
    secrets: dict[str, str] = Field(
        default_factory=dict,
        description="Give the container secret variables such as WANDB_API_KEY, each as the ARN of an SSM "
        "parameter or a Secrets Manager secret that the execution role can read.",
    )
    log_group: str | None = Field(default=None, description="The containers' output goes to this CloudWatch log group.")
    event_queue: str | None = Field(
        default=None, description="The worker reads the cluster's task events from this SQS queue."
    )
    vpc_id: str | None = Field(
        default=None,
        description="Each job of several nodes gets a security group of its own in this VPC, whose "
        "subnets must reach S3 without a public address. Otherwise jobs use the hosts' network.",
    )

    @model_validator(mode="before")
    @classmethod
    def _as_the_form_means_it(cls, values: Any) -> Any:
        return without_empty_blocks(values, "credentials")

    @field_validator("secrets")
    @classmethod
    def _none_for_the_api(cls, secrets: dict[str, str]) -> dict[str, str]:
        """A saved block may name the Prefect API's key, which no task needs."""
        return {name: arn for name, arn in secrets.items() if not name.startswith("PREFECT_")}

    @property
    def rents_machines(self) -> bool:
        return True

    def _isolates(self, compute: Compute) -> bool:
        return bool(self.vpc_id and compute.nodes > 1)

    def _family(self, nodes: int) -> str:
        return f"{self.pool}-nodes" if nodes > 1 else self.pool

    @cached_property
    def aws(self) -> Aws:
        return Aws(aws_access(self.credentials or AwsCredentials()))

    @classmethod
    def resolve_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = values.get("credentials")
        if not isinstance(name, str):
            return values
        credentials = find(AwsCredentials, name)
        if credentials is None:
            raise InputError(f'credentials: no aws-credentials block is named "{name}". Save it first.')
        return values | {"credentials": credentials}

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        catalog = Catalog(self.aws, store.opened)
        if offers := scaling_offers(catalog, self.capacity) or standing_offers(catalog, self.cluster):
            place = {"cloud": "aws", "region": self.aws.region}
            return [self._for_image(offer).model_copy(update=place) for offer in offers]
        raise TargetError(
            f"The cluster {self.cluster} has no EC2 instance. Start one, or if it scales from zero, list its "
            f'providers: `prefect-finetune target add ecs {self.name} -p \'capacity=[{{"provider": NAME, '
            '"instance_type": TYPE}]\'`.'
        )

    def _for_image(self, offer: Offer) -> Offer:
        if checks.is_our_image(self.image) and is_before_turing(offer.gpu or ""):
            return offer.model_copy(update={"obstacle": f"the image's build of torch does not support the {offer.gpu}"})
        return offer

    def require_fit(self, execution: Execution) -> None:
        super().require_fit(execution)
        given = {*self.env, *self.secrets, *(["MLFLOW_TRACKING_URI"] if execution.tracking.mlflow_uri else [])}
        for tracker in _TRACKER_VARIABLES.keys() & set(execution.tracking.track or ()):
            if self._isolates(execution.compute):
                raise InputError(f"track: a job of several nodes reaches only S3 here, not {tracker}. Use tensorboard.")
            needed = _TRACKER_VARIABLES[tracker]
            if checks.is_our_image(self.image) and not given & needed:
                raise InputError(f"track: {tracker} needs {min(needed)} in the target's secrets or env. Add it.")

    def start(self, request: Request, store: FinetuneStore) -> Allocation:
        if provider := request.placement.get("provider"):
            require_room(self.aws, self.cluster, self.capacity, provider, request.compute.nodes)
        if not self._isolates(request.compute):
            return super().start(request, store)
        request = request.placed(**network.create_group(self.aws, str(self.vpc_id), request.token))
        allocation = _IsolatedAllocation(self, request, store)
        allocation.submit(request)
        return allocation

    def container(self, request: Request, node: int, store: FinetuneStore) -> EcsTask:
        return EcsTask(self.aws, self.cluster, request.node_token(node))

    def job_template(self) -> dict[str, Any]:
        return job_template.new()

    def updated_template(self, template: dict[str, Any]) -> dict[str, Any] | None:
        return job_template.updated(template)

    def job_variables(self, request: Request, node: int, store: FinetuneStore) -> dict[str, Any]:
        environment = store.access.to_environment() | {"AWS_DEFAULT_REGION": self.aws.region} | self.env
        variables = job_template.request(request.compute, request.offer) | {
            "cluster": self.cluster,
            "image": self.image,
            "family": self._family(request.compute.nodes),
            "started_by": request.node_token(node),
            "shared_memory": self.shared_memory_mib,
            "task_role_arn": self.task_role_arn,
            "execution_role_arn": self.execution_role_arn,
            "env": container_environment(environment) | dict.fromkeys(self.secrets),
            "secrets": [{"name": name, "valueFrom": arn} for name, arn in self.secrets.items()],
        }
        if self.log_group:
            variables["configure_cloudwatch_logs"] = True
            variables["cloudwatch_logs_options"] = {"awslogs-group": self.log_group, "awslogs-stream-prefix": "job"}
        if self.credentials:
            variables["aws_credentials"] = {"$ref": {"block_document_id": str(self.credentials._block_document_id)}}
        return {name: value for name, value in variables.items() if value is not None}

    def worker_environment(self) -> dict[str, str]:
        # The worker's crash detection takes no credentials block, only the environment.
        environment = {"AWS_DEFAULT_REGION": self.aws.region}
        if self.credentials and self.credentials.profile_name:
            environment["AWS_PROFILE"] = self.credentials.profile_name
        return environment | ({f"{_OBSERVER}_NAME": self.event_queue} if self.event_queue else {})

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        aws = self.aws
        queue = self.event_queue
        found = [finding("credentials", lambda: checks.identity(aws))]
        if found[0].status == "failed":
            if thorough:
                return found
            raise TargetError(found[0].message)  # a plan could not even list the machines
        named = {
            "store from a job": lambda: checks.store_from_a_task(aws, store.uri, store.access),
            "cluster": lambda: checks.cluster(aws, self.cluster, self.capacity),
            "image": lambda: checks.image(aws, self.image),
            "permission to stop": lambda: checks.supervision(aws, self.cluster),
        }
        if thorough:
            families = [self._family(1), self._family(2)]
            roles = [role for role in (self.task_role_arn, self.execution_role_arn) if role]
            named["permission to start"] = lambda: checks.launching(aws, self.cluster, families, roles)
            if store.bucket:
                named["job's permissions"] = lambda: checks.job_role(aws, self.task_role_arn, store.uri)
            if self.capacity:
                named["quotas"] = lambda: checks.quotas(aws, self.capacity)
            if queue:
                named["event queue"] = lambda: checks.event_queue(aws, queue)
        return [*found, *(finding(name, check) for name, check in named.items()), *super().check(store, thorough)]


class _IsolatedAllocation(PoolAllocation):
    """Tasks that have a security group of their own."""

    def __init__(self, target: EcsTarget, request: Request, store: FinetuneStore) -> None:
        super().__init__(target, request, store)
        self._aws = target.aws
        self._group = request.placement["security_group"]

    def release(self) -> bool:
        has_ended = super().release()
        if has_ended:
            network.delete_group(self._aws, self._group)
        return has_ended
