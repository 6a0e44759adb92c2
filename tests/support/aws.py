"""AWS for the tests: moto, behind a front that runs ECS tasks, injects faults, and adds prices and quotas."""

import json
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from urllib.parse import parse_qs

import boto3
import httpx

from tests.support.containers import Container
from tests.support.http import Handler, serving
from tests.support.iam import needs_of, s3_needs
from tests.support.servers import moto_server

# Made up, and round, so that sums can be checked by eye.
PRICES = {"g5.xlarge": 1.0, "g5.12xlarge": 6.0, "p4d.24xlarge": 36.0}
NO_CAPACITY = "We currently do not have sufficient g5.12xlarge capacity. Launching EC2 instance failed."


def price_list_entry(instance_type, dollars, **attributes):
    rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{dollars:.10f}"}}
    return json.dumps(
        {
            "product": {
                "productFamily": "Compute Instance",
                "attributes": {"instanceType": instance_type} | attributes,
            },
            "terms": {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}},
        }
    )


@dataclass
class Task:
    """`fate` is "run", "provisioning" for ever, "no capacity", or a reason to stop with no container."""

    request: dict
    record: dict
    fate: str
    container: Container | None = None
    stop_reason: str | None = None
    stop_asked_at: float | None = None
    sends_events: bool = True
    has_notice: bool = False
    reported: str | None = None
    created: float = field(default_factory=time.monotonic)

    @property
    def override(self):
        return self.request["overrides"]["containerOverrides"][0]

    @property
    def environment(self):
        return {entry["name"]: entry["value"] for entry in self.override["environment"]}

    @property
    def state(self):
        asked = {"stopCode": "UserInitiated", "stoppedReason": self.stop_reason} if self.stop_reason else {}
        desired = {"desiredStatus": "STOPPED" if asked else "RUNNING", "containers": []}
        stopped = {"lastStatus": "STOPPED", "desiredStatus": "STOPPED", "containers": []}
        if self.container and self.container.status is None:
            return desired | {"lastStatus": "RUNNING"}
        if self.container:
            ended = {"stopCode": "EssentialContainerExited", "stoppedReason": "Essential container in task exited"}
            return stopped | ended | asked | {"containers": [{"name": "prefect", "exitCode": self.container.status}]}
        if self.fate in ("run", "provisioning", "no capacity"):
            return stopped | asked if asked else desired | {"lastStatus": "PROVISIONING"}
        return stopped | {"stopCode": "TaskFailedToStart", "stoppedReason": self.fate}

    @property
    def alive(self):
        return self.state["lastStatus"] != "STOPPED"


class Cloud:
    def __init__(self, folder, moto):
        self.folder = folder
        self.moto = moto
        self.tasks, self.refused, self.fates = [], [], []
        self.refuses = lambda request: None
        self.before_start = lambda: None
        self.task_role = {}
        self.quota = 1000
        self.queue = None
        self.requests = []
        self._lock = threading.Lock()

    def client(self, service):
        return boto3.Session().client(service, endpoint_url=self.moto)

    @cached_property
    def vpc(self):
        return self.client("ec2").describe_vpcs()["Vpcs"][0]["VpcId"]

    @property
    def needs(self):
        """The permissions that the requests so far have needed."""
        return {need for request in self.requests for need in needs_of(*request, self.vpc)}

    def make_cluster(self, name, providers=(), instance_type="g5.12xlarge"):
        ecs, ec2 = self.client("ecs"), self.client("ec2")
        ecs.create_cluster(clusterName=name, capacityProviders=list(providers))
        machines = ec2.run_instances(ImageId="ami-12c6146b", InstanceType=instance_type, MinCount=2, MaxCount=2)
        for machine in machines["Instances"]:
            identity = json.dumps({"instanceId": machine["InstanceId"]})
            ecs.register_container_instance(cluster=name, instanceIdentityDocument=identity)
        self.queue = self.client("sqs").create_queue(QueueName=name)["QueueUrl"]
        return [machine["InstanceId"] for machine in machines["Instances"]]

    def prepare_for_deletion(self):
        """moto's CloudFormation cannot delete route tables, and ignores a repository's EmptyOnDelete."""
        ec2, ecr = self.client("ec2"), self.client("ecr")
        for name in (repository["repositoryName"] for repository in ecr.describe_repositories()["repositories"]):
            ecr.batch_delete_image(repositoryName=name, imageIds=ecr.list_images(repositoryName=name)["imageIds"])
        for table in ec2.describe_route_tables()["RouteTables"]:
            if not any(link["Main"] for link in table["Associations"]):
                for link in table["Associations"]:
                    ec2.disassociate_route_table(AssociationId=link["RouteTableAssociationId"])
                ec2.delete_route_table(RouteTableId=table["RouteTableId"])

    def task_named(self, name):
        return next((task for task in self.tasks if task.record["taskArn"].endswith(name)), None)

    def answer(self, operation, request, forward):
        if operation == "GetProducts":
            (name,) = (term["Value"] for term in request["Filters"] if term["Field"] == "instanceType")
            return {"PriceList": [price_list_entry(name, PRICES[name])] if name in PRICES else []}
        if operation == "GetServiceQuota":
            return {"Quota": {"QuotaName": f"Quota {request['QuotaCode']}", "Value": self.quota}}
        if operation == "DescribeCapacityProviders":
            group = f"arn:aws:autoscaling:::autoScalingGroup:1:autoScalingGroupName/{request['capacityProviders'][0]}"
            return {"capacityProviders": [{"autoScalingGroupProvider": {"autoScalingGroupArn": group}}]}
        if operation == "DescribeContainerInstances" and (first := request["containerInstances"][0]).startswith(
            "machine/"
        ):
            task = self.tasks[int(first.partition("/")[2])]
            return {"containerInstances": [{"status": "DRAINING" if task.has_notice else "ACTIVE"}]}
        if operation == "RunTask":
            assert len(json.dumps(request["overrides"])) <= 8192, "ECS's limit"
            if reason := self.refuses(request):
                self.refused.append(request)
                return {"tasks": [], "failures": [{"reason": reason}]}
            answer = forward()
            record = answer["tasks"][0] | {
                "createdAt": time.time(),
                "containerInstanceArn": f"machine/{len(self.tasks)}",
            }
            for entry in request.get("capacityProviderStrategy", []):
                record["capacityProviderName"] = entry["capacityProvider"]
            self.tasks.append(Task(request, record, self.fates.pop(0) if self.fates else "run"))
            return answer
        if operation == "StopTask" and (task := self.task_named(request["task"])):
            with self._lock:
                task.stop_reason, task.stop_asked_at = request.get("reason", "stopped"), time.monotonic()
                if task.container:
                    task.container.process.terminate()
            return {"task": task.record | task.state}
        if operation == "DescribeTasks":
            return {
                "tasks": [task.record | task.state for task in filter(None, map(self.task_named, request["tasks"]))]
            }
        return None

    def scaling_activities(self, group):
        """Auto Scaling's answer, which is XML."""
        failed = [t for t in self.tasks if t.fate == "no capacity" and t.record["capacityProviderName"] == group]
        fields = {"StatusCode": "Failed", "StatusMessage": NO_CAPACITY, "Cause": "An alarm."}
        fields["StartTime"] = datetime.now(UTC).isoformat()
        member = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        activities = f"<Activities><member>{member}</member></Activities>" if failed else "<Activities/>"
        return f"<R><DescribeScalingActivitiesResult>{activities}</DescribeScalingActivitiesResult></R>".encode()

    def _secrets(self, task):
        definition = self.client("ecs").describe_task_definition(taskDefinition=task.request["taskDefinition"])
        return {
            secret["name"]: self.client("ssm").get_parameter(
                Name=secret["valueFrom"].partition(":parameter")[2], WithDecryption=True
            )["Parameter"]["Value"]
            for secret in definition["taskDefinition"]["containerDefinitions"][0].get("secrets", [])
        }

    def reconcile(self):
        """The agent: start what was placed, and tell moto and the event queue what changed."""
        for task in list(self.tasks):
            with self._lock:
                if task.fate == "run" and not task.container and not task.stop_reason:
                    self.before_start()
                    task.container = Container(
                        self.folder, task.override["command"], self.task_role | self._secrets(task) | task.environment
                    )
            state = task.state
            if state["lastStatus"] == task.reported:
                continue
            task.reported, names = state["lastStatus"], {k: task.record[k] for k in ("taskArn", "clusterArn")}
            if task.reported == "STOPPED":
                self.client("ecs").stop_task(cluster=names["clusterArn"], task=names["taskArn"])
            if task.sends_events:
                event = {"id": str(uuid.uuid4()), "detail-type": "ECS Task State Change", "detail": names | state}
                self.client("sqs").send_message(QueueUrl=self.queue, MessageBody=json.dumps(event))

    def reset(self):
        for task in self.tasks:
            task.stop_reason = task.stop_reason or "the test is over"
            if task.container:
                task.container.kill()
        while any(task.reported != "STOPPED" for task in self.tasks):
            time.sleep(0.1)
        self.tasks, self.refused, self.fates, self.quota = [], [], [], 1000
        self.refuses, self.before_start = lambda request: None, lambda: None


@contextmanager
def aws(folder):
    with moto_server(folder) as moto:
        cloud, done = Cloud(folder, moto), threading.Event()
        # Or each look at a task would move it a step towards STOPPED.
        frozen = {"model_name": "ecs::task", "transition": {"progression": "manual", "times": 10**9}}
        httpx.post(f"{moto}/moto-api/state-manager/set-transition", json=frozen, trust_env=False).raise_for_status()

        class Front(Handler):
            def answer(self):
                body, operation = self.body(), self.headers.get("X-Amz-Target", "").rpartition(".")[2]
                cloud.requests.append((self.headers, body))
                if body.startswith(b"Action=DeleteStack"):
                    cloud.prepare_for_deletion()
                if body.startswith(b"Action=DescribeScalingActivities"):
                    return self.reply(cloud.scaling_activities(*parse_qs(body.decode())["AutoScalingGroupName"]))
                if operation == "StopTask" and not cloud.task_named(json.loads(body)["task"]):
                    # moto would answer 500, which botocore retries for a minute.
                    error = {"__type": "InvalidParameterException", "message": "The referenced task was not found."}
                    return self.reply(error, 400)
                own = operation and cloud.answer(
                    operation, json.loads(body), lambda: json.loads(self.forward(moto, body)[0])
                )
                return self.reply(own) if own else self.reply(*self.forward(moto, body))

        def keep_tending():
            while not done.wait(0.2):
                cloud.reconcile()

        threading.Thread(target=keep_tending, daemon=True).start()
        with serving(Front) as cloud.url:
            try:
                yield cloud
            finally:
                cloud.reset()
                done.set()


class Outage:
    """A front for an S3 server that can answer 503 instead, and notes the permissions that its calls need."""

    def __init__(self, url):
        self.on, self.refusals, self.needs = False, [], set()
        outage = self

        class Front(Handler):
            def answer(self):
                body = self.body()
                outage.needs.update(s3_needs(self.command, self.path, body))
                if not outage.on:
                    return self.reply(*self.forward(url, body))
                outage.refusals.append(f"{self.path} {body[:500]}")  # a deletion names its keys in its body
                return self.reply(b"<Error><Code>SlowDown</Code><Message>Reduce your rate.</Message></Error>", 503)

        self.serving = lambda: serving(Front)

    @contextmanager
    def under_way(self):
        self.on = True
        try:
            yield
        finally:
            self.on = False
