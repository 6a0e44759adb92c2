"""`aws status` and `aws down`."""

from datetime import UTC, datetime
from typing import Any

from prefect_finetune.blocks.documents import find
from prefect_finetune.cli.output import Output
from prefect_finetune.cli.targets import remove_target
from prefect_finetune.client.server import prefect_api
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.formatting import describe_dollars, describe_seconds
from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS
from prefect_finetune.targets.ecs.block import EcsTarget
from prefect_finetune.targets.ecs.catalog import Catalog
from prefect_finetune.targets.ecs.regions import connect
from prefect_finetune.targets.ecs.stack import Stack


def _machine(catalog: Catalog, instance: dict[str, Any]) -> dict[str, Any]:
    spot = instance.get("InstanceLifecycle") == "spot"
    zone = instance["Placement"]["AvailabilityZone"]
    return {
        "id": instance["InstanceId"],
        "instance": instance["InstanceType"],
        "zone": zone,
        "spot": spot,
        "seconds": round((datetime.now(UTC) - instance["LaunchTime"]).total_seconds()),
        "price": catalog.offer(instance["InstanceType"], spot, [zone]).price,
    }


def _job(task: dict[str, Any]) -> dict[str, str]:
    tags = {tag["key"]: tag["value"] for tag in task.get("tags", [])}
    name = tags.get("prefect.io/flow-run-name", "")
    return {"task": task["taskArn"].rpartition("/")[2], "status": task["lastStatus"], "flow_run": name}


def status(name: str, region: str | None, output: Output) -> None:
    aws = connect(name, region, output.aside)
    stack = Stack(aws, name, output.aside)
    found = stack.describe()
    choices = stack.choices()
    catalog = Catalog(aws)
    machines = [_machine(catalog, instance) for instance in stack.machines()]
    jobs = [_job(task) for task in stack.jobs()]
    prices = [machine["price"] for machine in machines]
    hourly = None if None in prices else sum(prices)

    state = found["StackStatus"] if found else "absent"
    facts = {"Stack": f"{stack.name} in {aws.region}: {state}"}
    if choices:
        facts["Store"] = f"s3://{choices.bucket}"
        facts["Limits"] = ", ".join(f"{count} x {name}" for name, count in choices.limits.items())
        facts["Service"] = "on Fargate, billed while it is up" if choices.service_image else "none"
    facts["Machines"] = f"{len(machines)}, at {describe_dollars(hourly)} an hour" if machines else "none"
    output.facts(facts | {"Jobs": str(len(jobs) or "none")})
    shown = [
        {
            **{key: machine[key] for key in ("id", "instance", "zone")},
            "spot": "yes" if machine["spot"] else "no",
            "up for": describe_seconds(machine["seconds"]),
            "per hour": describe_dollars(machine["price"]),
        }
        for machine in machines
    ]
    for rows in filter(None, (shown, jobs)):
        output.line()
        output.table(rows)
    output.result(
        {"stack": stack.name, "region": aws.region, "status": state, "limits": choices.limits if choices else {}}
        | {"machines": machines, "jobs": jobs, "dollars_per_hour": hourly, "outputs": stack.outputs}
    )


def down(name: str, region: str | None, force: bool, output: Output) -> None:
    aws = connect(name, region, output.aside)
    stack = Stack(aws, name, output.aside)
    choices = stack.choices()
    if choices is None:
        output.line(f"There is no stack {stack.name} in {aws.region}.")
    else:
        jobs = stack.jobs()
        if jobs and not force:
            names = ", ".join(job["flow_run"] or job["task"] for job in map(_job, jobs))
            raise InputError(f"Jobs are running ({names}). Wait, or add --force to checkpoint and stop them.")
        stack.stop_jobs(LONGEST_STOP_SECONDS)
        stack.settled()
        stack.delete()
        stack.forget_secrets(list(choices.secrets))
        output.line(f"Deleted the stack {stack.name}. The store, s3://{choices.bucket}, is kept and still billed.")
    # The machines come first: they cost money whether or not Prefect answers.
    try:
        with prefect_api():
            target = find(EcsTarget, name)
            if target and (target.cluster, target.aws.region) == (stack.name, aws.region):
                remove_target(target)
                output.line(f"Removed the target {name}.")
    except TargetError as error:
        raise TargetError(f"The stack is gone, but not its target. {error}") from None
    output.result(
        {"stack": stack.name, "deleted": bool(choices), "kept": f"s3://{choices.bucket}" if choices else None}
    )
