"""Decisions about other clouds and about several targets, with no SkyPilot and no server."""

import json
import math
import os
import time
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError

from prefect_finetune.blocks import FinetuneStore, KubernetesTarget, LocalTarget, SkyTarget
from prefect_finetune.errors import NoCapacity, TargetError
from prefect_finetune.launch.heartbeat import orders_path, report_path
from prefect_finetune.launch.node import UNUSABLE_GPUS
from prefect_finetune.nodes.retries import RetryPolicy
from prefect_finetune.planning.offers import cheapest_first, quote, rejection_reason
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Attempt, Offer
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.cheapest import Cheapest
from prefect_finetune.targets.kubernetes.pod import pod_status
from prefect_finetune.targets.sky.command import Sky
from prefect_finetune.targets.sky.keys import issue_keys
from prefect_finetune.targets.sky.task import MachineSettings, launch_arguments
from tests.support.processes import wait_for

SPOT = Offer(instance="big", cloud="gcp", region="eu", gpus=2, spot=True, price=2, placement={"accelerators": "A100:2"})
ROLE = "arn:aws:iam::123456789012:role/store"


def test_several_targets_rank_by_the_whole_job_and_one_by_the_hour():
    def ranked(**whose):
        machines = {"slow": (1, 7200, {}), "fast": (3, 1200, {}), "far": (3, 600, {"egress_price": 0.09})}
        machines |= {"booting": (2, 1200, {"idle_seconds": 3000}), "free": (0, None, {}), "unpriced": (None, 60, {})}
        machines |= {"idle": (9, 1200, {"warm": True})}
        offers = {
            Offer(instance=name, price=price, **more, **whose).model_dump_json(): seconds
            for name, (price, seconds, more) in machines.items()
        }
        quotes = [
            quote(Offer.model_validate_json(each), seconds, "", transfer_mib=10240) for each, seconds in offers.items()
        ]
        return {each.instance: each.estimated_dollars for each in cheapest_first(quotes)}

    totals = {"free": None, "fast": 1, "far": 1.4664, "slow": 2, "booting": 2.3333, "idle": 3, "unpriced": None}
    assert list(ranked(target="a").items()) == list(totals.items())
    assert list(ranked()) == ["idle", "free", "slow", "booting", "fast", "far", "unpriced"]


def test_transfer_counts_against_the_cap_and_only_the_last_target_is_waited_for():
    first, last = (
        quote(SPOT.model_copy(update={"target": name, "egress_price": 1}), 1, "", transfer_mib=954) for name in "ab"
    )
    policy = RetryPolicy(Compute(gpus=2), Budget(max_cost=5), [first, last])
    policy.attempts.append(Attempt(offer=first, micro_batch_tokens=1, seconds=1800))

    assert policy.spend.estimated_dollars == pytest.approx(2, abs=0.001)
    assert policy.seconds_allowed(last) == pytest.approx(3600, abs=2)
    assert policy.patience(first) == 1800
    assert policy.patience(last) == math.inf


def test_cheapest_says_why_a_target_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(SkyTarget, "live_workers", lambda _: "one")
    members = {"own": LocalTarget(price_per_hour=0), "gone": named(SkyTarget(clouds="gcp", sky_command="/no/sky"))}

    offers, (warning,) = Cheapest(members=members).survey(
        Execution(compute=Compute(gpus=0)), FinetuneStore(folder=str(tmp_path))
    )

    assert [(offer.target, bool(offer.obstacle)) for offer in offers] == [("own", False), (None, True)]
    assert warning.message.startswith("gone is passed over. SkyPilot's `/no/sky` cannot be run")
    assert "uv tool install --with pip 'skypilot[gcp]>=0.14'" in warning.message


def named(target):
    target._block_document_name = "clouds"
    return target


@pytest.fixture
def made_up(tmp_path):
    """Gives a target whose `sky` is a script, which also notes what it was called with."""

    def target(script):
        (program := tmp_path / "sky").write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\n{script}\n')
        program.chmod(0o755)
        return named(SkyTarget(clouds="gcp", sky_command=str(program)))

    return target


def test_an_old_skypilot_and_one_that_would_copy_the_hub_token_are_refused(made_up):
    with pytest.raises(TargetError, match=r"is version 0\.9\.3 of SkyPilot\. Install it apart"):
        made_up("echo skypilot, version 0.9.3").require_usable()
    answer = json.dumps({"default": {"GCP": ["compute"], "HuggingFace": ["storage"]}}, indent=2)
    with pytest.raises(TargetError, match="would copy your Hub token"):
        made_up(f"echo A notice; echo '{answer}'").sky.enabled_clouds()


@pytest.mark.parametrize(
    ("output", "status", "started", "error", "removed"),
    [
        ("sky.exceptions.ResourcesUnavailableError: Failed to provision", 1, False, "NoCapacity", True),
        ("Job submitted\n(finetune, pid=7) No space left on device\nJob finished", 100, False, "TargetError", True),
        (f"Job submitted\n(finetune, pid=7) {UNUSABLE_GPUS} No space left on device", 100, False, "NoCapacity", True),
        ("Job submitted", 103, True, "Cancelled", True),
        ("Job submitted", 0, True, "MachineLost", False),
        ("Job submitted\nConnection closed", 255, True, None, True),
    ],
)
def test_what_becomes_of_a_launch_and_its_machine(made_up, tmp_path, output, status, started, error, removed):
    target = made_up(f'[ "$1" != launch ] && echo [] && exit\necho "{output}"; exit {status}')
    store = FinetuneStore(folder=str(tmp_path / "store"))
    if started:
        store.opened.write_record(report_path("a", 0), {"host": "rented"})
    request = target.request("a", store, compute=Compute(gpus=2), offer=SPOT)

    allocation = target.start(request, store)
    wait_for(lambda: allocation._launch.poll() is not None, "the script's end")

    found = allocation.status()
    assert found.state == ("stopped" if error else "placed")
    assert (found.error and found.error.name) == error
    assert status != 100 or str(found.error).endswith(": No space left on device")
    assert allocation.release()
    assert (tmp_path / "calls").read_text().split() == (["launch", "down", "status"] if removed else ["launch"])
    if status == 255:
        with pytest.raises(NoCapacity, match="has just been taken away"):
            target.start(request, store)


@pytest.mark.parametrize("tries_needed", [2, 9])
def test_a_machine_is_ended_only_once_it_is_gone(made_up, tmp_path, monkeypatch, tries_needed):
    monkeypatch.setattr("prefect_finetune.targets.sky.command._PAUSE_SECONDS", 0)
    is_gone = f'[ "$(grep -c down {tmp_path}/calls)" -ge {tries_needed} ]'
    sky = made_up(f"""{is_gone} && echo [] || echo '{json.dumps([{"name": "a"}], indent=1)}'""").sky
    with pytest.raises(TargetError, match="could not end a") if tries_needed > 3 else nullcontext():
        sky.end(["a"])
    assert (tmp_path / "calls").read_text().split() == ["down", "status"] * min(3, tries_needed)


def reserved_cluster(target, store, token, offer=SPOT):
    store.opened.write_record(orders_path(token), {})
    return target.reserve(target.request(token, store, compute=Compute(gpus=2), offer=offer), store).placement[
        "cluster"
    ]


def test_a_machine_with_no_timer_and_no_job_is_a_stray(tmp_path, monkeypatch):
    target, store, ended = named(SkyTarget(clouds="gcp")), FinetuneStore(folder=str(tmp_path)), []
    claimed = {}
    for token in ("alive", "dead"):
        claimed[token] = reserved_cluster(target, store, token)
    long_ago = time.time() - 3600
    os.utime(tmp_path / "jobs/dead/coordinator.json", (long_ago, long_ago))
    untimed = {"autostop": -1, "launched_at": long_ago}
    clusters = dict.fromkeys([*claimed.values(), "forgotten"], untimed)
    clusters |= {"timed": untimed | {"autostop": 5}, "being set up": untimed | {"launched_at": time.time()}}
    monkeypatch.setattr(SkyTarget, "_clusters", lambda _: clusters)
    monkeypatch.setattr(Sky, "end", lambda _, names: ended.extend(names))

    assert target.end_strays(store) == ended == [claimed["dead"], "forgotten"]


def settings_for(folder, **placement):
    request = Request("a", "s3://team").placed(cluster="a", **placement)
    words = launch_arguments(request, MachineSettings(5, 256), 0, folder)
    return {word.removeprefix("--config=") for word in words if word.startswith("--config=")}


@pytest.mark.parametrize("own", ["aws", "gcp", "azure", "nebius", "oci", "vast", "lambda"])
def test_a_machine_gets_the_keys_that_it_needs_to_remove_itself_and_no_others(tmp_path, own):
    withheld = {setting.partition(".")[0] for setting in settings_for(tmp_path, infra=f"{own}/north")}
    assert withheld == {"aws", "gcp", "kubernetes"} | {"azure", "nebius", "oci", "vast"} - {own}


def test_a_cap_passes_over_the_machines_whose_price_skypilot_does_not_hold(tmp_path, monkeypatch):
    listed = {
        cloud: [SPOT.model_copy(update={"cloud": cloud, "spot": spot}) for spot in (False, True)]
        for cloud in ("aws", "gcp", "vast")
    }
    monkeypatch.setattr("prefect_finetune.targets.sky.block.read_catalog", lambda *_: listed)
    offers = SkyTarget(clouds=list(listed)).offers(Compute(), FinetuneStore(folder=str(tmp_path)))

    def passed_over(**cap):
        return [each.name for each in offers if rejection_reason(each, Compute(gpus=2), Budget(**cap))]

    assert passed_over(max_price=9) == passed_over(max_cost=99) == ["aws eu big (spot)", "vast eu big"]
    assert passed_over() == []
    assert "vast.create_instance_kwargs.price=0.45" in settings_for(tmp_path, infra="vast", spot="True", price="0.45")


@pytest.mark.parametrize(("gpus", "pods"), [(1, 7), (2, 2), (4, 0)])
def test_a_pod_does_not_span_nodes(monkeypatch, gpus, pods):
    nodes = [{"metadata": {}, "status": {"allocatable": {"nvidia.com/gpu": count}}} for count in "331"]
    monkeypatch.setattr(KubernetesTarget, "_gpu_nodes", lambda _: nodes)
    (offer,) = named(KubernetesTarget(image="i")).offers(Compute(gpus=gpus), FinetuneStore())
    assert offer.gpus == 3
    assert offer.most_nodes == pods


def test_two_jobs_never_share_a_machine_and_a_later_one_takes_the_first(tmp_path):
    target, store = named(SkyTarget(clouds="gcp")), FinetuneStore(folder=str(tmp_path))

    cluster = partial(reserved_cluster, target, store)

    first = cluster("a")
    assert cluster("b") != first
    with pytest.raises(NoCapacity, match="Another job has taken"):
        cluster("c", target._warm(SPOT, first))
    store.opened.backend.delete("jobs/a")
    assert cluster("d") == first


@pytest.fixture
def sts(monkeypatch):
    """Stands in for Amazon's STS, whose roles allow an hour. Gives the calls that it answered."""
    calls = []

    def answer(client, operation, asked):
        if operation == "AssumeRole" and asked["DurationSeconds"] > 3600:
            raise ClientError({"Error": {"Code": "ValidationError"}}, operation)
        calls.append((operation, asked))
        expiry = datetime.now(UTC) + timedelta(seconds=asked["DurationSeconds"])
        return {"Credentials": {"AccessKeyId": "id", "SecretAccessKey": "s", "SessionToken": "t", "Expiration": expiry}}

    monkeypatch.setattr(BaseClient, "_make_api_call", answer)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    return calls


@pytest.mark.parametrize(
    ("role", "operation", "seconds"), [(ROLE, "AssumeRole", 3600), (None, "GetFederationToken", 7200)]
)
def test_a_machines_keys_are_short_lived_and_only_for_the_stores_folder(sts, role, operation, seconds):
    keys = issue_keys(FinetuneStore.at("s3://team/tuning"), role, 7200)

    ((called, asked),) = sts
    assert called == operation
    assert keys.expiry - time.time() == pytest.approx(seconds, abs=60)
    allowed = {each["Resource"]: each["Action"] for each in json.loads(asked["Policy"])["Statement"]}
    assert allowed.keys() == {"arn:aws:s3:::team/tuning/*", "arn:aws:s3:::team"}
    assert allowed["arn:aws:s3:::team"] == "s3:ListBucket"
    assert keys.access.session["aws_session_token"] == "t"
    assert "testsecret" not in keys.access.model_dump_json()


def test_a_cloud_whose_machines_need_its_key_is_used_only_if_the_target_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.targets.sky.block.read_catalog", lambda sky, *_, **__: sky.clouds)
    for fields, status in [
        ({"clouds": "gcp"}, "ok"),
        ({"clouds": "gcp,vast"}, "failed"),
        ({"clouds": "vast", "long_lived_keys": True}, "ok"),
    ]:
        assert named(SkyTarget(**fields)).check(FinetuneStore(folder=str(tmp_path)), False)[0].status == status


def test_another_server_lends_its_own_keys_only_if_the_target_says_so():
    with pytest.raises(TargetError, match="long_lived_keys=true"):
        issue_keys(store := FinetuneStore.at("s3://team"), None, 7200)
    keys = issue_keys(store, None, 7200, long_lived=True)
    assert keys.access.session["aws_access_key_id"] == "testkey"
    assert keys.access.client == {"endpoint_url": "http://127.0.0.1:9"}
    with pytest.raises(TargetError, match="No short-lived keys"):
        issue_keys(store, ROLE, 7200)


@pytest.mark.parametrize(
    ("status", "ending", "error"),
    [
        ({}, {"exitCode": 137, "reason": "OOMKilled"}, "OutOfMemory"),
        ({"reason": "Evicted", "message": "The node was low on memory."}, {"exitCode": 1}, "MachineLost"),
        ({}, {"exitCode": 1, "message": "No module named prefect_finetune"}, "TargetError"),
        ({"phase": "Succeeded"}, {"exitCode": 0}, None),
    ],
)
def test_why_a_pod_ended(status, ending, error):
    containers = [{"name": "prefect-job", "state": {"terminated": ending}}]
    found = pod_status({"status": {"phase": "Failed", "containerStatuses": containers} | status})
    assert found.state == "stopped"
    assert (found.error and found.error.name) == error
