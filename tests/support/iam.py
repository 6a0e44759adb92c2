"""Requests to AWS as IAM sees them, and the verdict of iam-simulate, which evaluates policies offline."""

import json
import re
import shutil
import subprocess
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support import missing
from tests.support.environment import ROOT
from tests.support.stack import ACCOUNT, arn, role_arn

SIMULATOR = ROOT / ".tools/iam"
_SCRIPT = """
import { runSimulation } from '@cloud-copilot/iam-simulate'
import { readFileSync } from 'node:fs'
for (const simulation of JSON.parse(readFileSync(0))) {
  const answer = await runSimulation(simulation, {})
  console.log(answer.overallResult ?? JSON.stringify(answer.errors))
}
"""


class Need(NamedTuple):
    action: str
    resource: str = "*"
    context: tuple = ()
    """Pairs of a condition key and its value."""


def denied(policies, needs):
    """Those of the needs that the policies do not allow. The simulator also refuses what is not valid IAM."""
    if not (shutil.which("node") and (SIMULATOR / "node_modules").exists()):
        missing("Node.js is not installed, or `make .tools/iam/node_modules` has not been run")
    needs = sorted(set(needs))
    simulations = [
        {
            "identityPolicies": [{"name": str(number), "policy": each} for number, each in enumerate(policies)],
            "serviceControlPolicies": [],
            "resourceControlPolicies": [],
            "request": {
                "principal": role_arn("Caller"),
                "action": need.action,
                "resource": {"accountId": ACCOUNT, "resource": need.resource},
                "contextVariables": dict(need.context),
            },
        }
        for need in needs
    ]
    node = ["node", "--input-type=module", "--eval", _SCRIPT]
    done = subprocess.run(node, input=json.dumps(simulations), cwd=SIMULATOR, capture_output=True, text=True)
    verdicts = dict(zip(needs, done.stdout.splitlines(), strict=True))
    invalid = {need: each for need, each in verdicts.items() if each not in ("Allowed", "ImplicitlyDenied")}
    assert invalid == {}, done.stderr
    return [need for need, verdict in verdicts.items() if verdict != "Allowed"]


def s3_needs(method, target, body):
    """By the table of required permissions in S3's user guide."""
    address = urlsplit(target)
    bucket, _, key = unquote(address.path).strip("/").partition("/")
    query, place = parse_qs(address.query, keep_blank_values=True), f"arn:aws:s3:::{bucket}"
    if "delete" in query:
        return [Need("s3:DeleteObject", f"{place}/{each}") for each in re.findall("<Key>(.*?)</Key>", body.decode())]
    if not key:
        return [Need("s3:ListBucketMultipartUploads" if "uploads" in query else "s3:ListBucket", place)]
    actions = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": "DeleteObject"}
    if "uploadId" in query:
        actions = {"GET": "ListMultipartUploadParts", "DELETE": "AbortMultipartUpload"}
    return [Need(f"s3:{actions.get(method, 'PutObject')}", f"{place}/{key}")]


def _passed(*roles):
    service = (("iam:PassedToService", "ecs-tasks.amazonaws.com"),)
    return [Need("iam:PassRole", role, service) for role in roles if role]


def _ecs_needs(operation, request):
    action = f"ecs:{operation}"
    cluster = request.get("cluster", "").rpartition("/")[2]
    within = (("ecs:cluster", arn("ecs", f"cluster/{cluster}")),)
    match operation:
        case "RunTask":
            overrides = request["overrides"]
            tagging = Need("ecs:TagResource", arn("ecs", f"task/{cluster}/new"), (("ecs:CreateAction", "RunTask"),))
            roles = _passed(overrides.get("taskRoleArn"), overrides.get("executionRoleArn"))
            return [Need(action, request["taskDefinition"], within), *roles, *[tagging] * bool(request.get("tags"))]
        case "RegisterTaskDefinition":
            roles = _passed(request.get("taskRoleArn"), request.get("executionRoleArn"))
            return [Need(action, arn("ecs", f"task-definition/{request['family']}:1")), *roles]
        case "DescribeTasks" | "StopTask":
            return [Need(action, arn("ecs", f"task/{cluster}/any"), within)]
        case "DescribeContainerInstances" | "ListTasks":
            return [Need(action, arn("ecs", f"container-instance/{cluster}/any"), within)]
        case "DescribeClusters" | "ListContainerInstances":
            return [Need(action, arn("ecs", f"cluster/{name}")) for name in request.get("clusters", [cluster])]
        case "DescribeCapacityProviders":
            return [Need(action, arn("ecs", f"capacity-provider/{name}")) for name in request["capacityProviders"]]
    return [Need(action)]


def needs_of(headers, body, vpc):
    """Of a signed request to any other service, by the Service Authorization Reference. Groups are made in `vpc`."""
    service = re.search(r"Credential=[^/]+/\d+/[\w-]+/([\w-]+)/", headers["Authorization"])[1]
    if "X-Amz-Target" in headers:
        operation, request = headers["X-Amz-Target"].rpartition(".")[2], json.loads(body)
    else:
        request = {name: value for name, (value,) in parse_qs(body.decode()).items()}
        operation = request["Action"]
    action = f"{service}:{operation}"
    match service, operation:
        case "sts", "GetCallerIdentity":  # which needs no permission
            return []
        case "ecs", _:
            return _ecs_needs(operation, request)
        case "ec2", "CreateSecurityGroup":
            return [Need(action, arn("ec2", name)) for name in ("security-group/new", f"vpc/{request['VpcId']}")]
        case "ec2", "AuthorizeSecurityGroupIngress" | "DeleteSecurityGroup":
            return [Need(action, arn("ec2", "security-group/new"), (("ec2:Vpc", arn("ec2", f"vpc/{vpc}")),))]
        case "sqs", _:
            return [Need(action, arn("sqs", request.get("QueueName") or request["QueueUrl"].rpartition("/")[2]))]
        case "logs", _:
            return [Need(action, arn("logs", f"log-group:{request['logGroupName']}:log-stream:any"))]
        case "ecr", "DescribeImages":
            return [Need(action, arn("ecr", f"repository/{request['repositoryName']}"))]
        case "servicequotas", _:
            return [Need(action, arn("servicequotas", f"{request['ServiceCode']}/{request['QuotaCode']}"))]
    return [Need(action)]
