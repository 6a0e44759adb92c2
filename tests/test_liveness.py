"""What `up` does about runs whose coordinator, or whose server, was killed."""

import pytest
from prefect import flow
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.states import Cancelling, Pending, Running

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.liveness import Reaper
from prefect_finetune.deployments.install import install_local_pool
from prefect_finetune.launch.heartbeat import Orders, orders_path
from prefect_finetune.nodes.orphans import open_attempts
from tests.support.contract import wait_for_steps
from tests.support.environment import STORE
from tests.support.processes import process_tree
from tests.support.site import Site

LABEL = "prefect-finetune.heartbeat"


def test_a_run_ends_once_its_heartbeat_has_stopped_for_a_minute(api):
    def start(state, **labels):
        run = api.create_flow_run(flow(lambda: None, name="any"), state=state)
        api.update_flow_run_labels(run.id, labels)
        return run.id

    dead, alive = (start(Running(), **{LABEL: "0"}) for _ in range(2))
    cancelled = start(Cancelling(), **{LABEL: "0"})
    strangers = start(Running(), team="other")
    reaper = Reaper(print)

    for look in range(13):
        assert api.read_flow_run(dead).state.is_running()
        api.update_flow_run_labels(alive, {LABEL: str(look // 2)})
        reaper.end_dead_runs()

    assert api.read_flow_run(dead).state.is_crashed()
    assert api.read_flow_run(cancelled).state.is_cancelled()
    assert api.read_flow_run(alive).state.is_running()
    assert api.read_flow_run(strangers).state.is_running()


def test_a_run_that_its_worker_claimed_and_never_started_ends(api, monkeypatch):
    monkeypatch.setattr("prefect_finetune.coordinator.liveness._START_SECONDS", 10)
    install_local_pool()
    api.create_work_pool(WorkPoolCreate(name="slow-to-start"))

    def claimed(pool):
        deployment = api.create_deployment(api.create_flow_from_name("claimed"), pool, work_pool_name=pool)
        return api.create_flow_run_from_deployment(deployment, state=Pending()).id

    ours = claimed("finetune-local")
    strangers = claimed("slow-to-start")
    reaper = Reaper(print)

    for _ in range(3):
        assert api.read_flow_run(ours).state.is_pending()
        reaper.end_dead_runs()

    assert api.read_flow_run(ours).state.is_crashed()
    assert api.read_flow_run(strangers).state.is_pending()


def test_an_attempt_is_an_orphan_once_its_coordinator_is_silent(api, tmp_path):
    store = FinetuneStore(folder=str(tmp_path))
    orders = Orders(target="gone", key="work", nodes=1, silence_seconds=10)
    store.opened.write_record(orders_path("dead"), orders.model_dump())
    store.opened.write_record(orders_path("of-0.4.0"), {"token": "a", "beat": "b", "target": "aws"})
    reaper = Reaper(print)

    for look in range(4):
        store.opened.write_record(orders_path("alive"), orders.model_dump() | {"beat": str(look)})
        assert open_attempts(store.opened).keys() == {"alive", "dead"}
        reaper.end_orphans(store)

    assert open_attempts(store.opened).keys() == {"alive"}


@pytest.mark.docker  # as the other runs under `up`
@pytest.mark.slow
def test_a_run_that_was_killed_with_its_server_is_crashed_once_up_is_back(tmp_path, data, tiny_model):
    site = Site(tmp_path, **{STORE: tmp_path / "store"})
    with site.up() as up:
        run_id = site.start(data=data, model=tiny_model, gpus=0, max_steps=10**6)
        wait_for_steps(site, run_id)
        for process in process_tree(up.pid):
            process.kill()

    with site.up():
        assert site.api.read_flow_run(run_id).state.is_running()
        assert site.finished(run_id).state.is_crashed()
        assert "Running" not in {task.state_name for task in site.api.read_task_runs()}
