"""Attempts at a run's work on any target, until one succeeds or the retry policy says to stop."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from prefect.artifacts import create_table_artifact
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import Cancelled, FinetuneError, StoreError
from prefect_finetune.remote.child_run import ChildRun
from prefect_finetune.remote.dispatch import Dispatch, node_token, require_not_cancelled
from prefect_finetune.remote.retries import NextAttempt, RetryPolicy
from prefect_finetune.remote.run import Run, W
from prefect_finetune.remote.store_only import StoreOnlyDispatch
from prefect_finetune.report.plan import attempt_rows
from prefect_finetune.report.progress import log
from prefect_finetune.spec.jobs import STOP_SECONDS, Channel
from prefect_finetune.spec.plans import Attempt, Plan, Quote, describe_spend
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.store.heartbeat import COORDINATOR, Heartbeat, last_beat
from prefect_finetune.targets.base import RemoteTarget
from prefect_finetune.targets.job import RemoteJob
from prefect_finetune.targets.saved import saved_targets, with_pools
from prefect_finetune.work import Results, Train, Work


def _folder(work: Work) -> str:
    return f"jobs/{work.own_key.digest}"


def supervise(run: Run[W], plan: Plan, do: Callable[[W, FinetuneStore], Results]) -> Results:
    """`do` is what the work comes to, which a remote job calls on its own machine."""
    last = run.target.owner(plan.offers[-1])
    policy = RetryPolicy(
        run.work.execution.compute,
        run.budget,
        plan.offers,
        capacity_seconds=last.capacity_seconds if isinstance(last, RemoteTarget) else 0,
        first_progress=(sum(plan.cached.values()), plan.resumes_from_step or plan.resumes_from_row or 0),
        longest_row=plan.workload.longest_row if plan.workload else None,
        batch_size=run.work.recipe.batch_size if isinstance(run.work, Train) else None,
        attempts=run.attempts,
    )
    upcoming = policy.first()
    with get_client(sync_client=True) as client:
        try:
            while True:
                try:
                    return _attempt(client, run, upcoming, policy, do)
                except FinetuneError as error:
                    upcoming = policy.after(error)
                    log(f"Attempt {len(run.attempts)} ended: {error} {upcoming.reason}", logging.WARNING)
                    _pause(client, run.work.execution.run_id, upcoming.delay)
        finally:
            if run.target.is_remote or len(run.attempts) > 1:
                _report(policy)


def _attempt(
    client: SyncPrefectClient,
    run: Run[W],
    upcoming: NextAttempt,
    policy: RetryPolicy,
    do: Callable[[W, FinetuneStore], Results],
) -> Results:
    compute = run.work.execution.compute.model_copy(update={"micro_batch_tokens": upcoming.micro_batch_tokens})
    save_seconds = upcoming.offer.save_seconds if isinstance(upcoming.offer, Quote) else None
    work, started = run.work.executed_with(compute=compute, save_seconds=save_seconds or 0), time.time()
    dispatch, seconds_allowed = None, policy.seconds_allowed(upcoming.offer)
    if isinstance(target := run.target.owner(upcoming.offer), RemoteTarget):
        dispatcher = StoreOnlyDispatch if target.is_store_only else Dispatch
        dispatch = dispatcher(
            client, target, run.store, _folder(work), seconds_allowed, policy.patience(upcoming.offer)
        )
    facts: dict[str, object] = {}
    try:
        if dispatch:
            return dispatch.run(work, upcoming.offer, len(run.attempts) + 1)
        return do(work.stopping_in(seconds_allowed), run.store)
    except BaseException as error:
        facts = {"ended": type(error).__name__ if isinstance(error, Exception) else "Stopped", "reason": str(error)}
        if not isinstance(error, StoreError):
            facts["checkpoint_step"] = Checkpoints(run.store.opened, work.own_key).newest_step()
            facts["stored"] = [name for name, found in work.cache_hits(run.store.opened).items() if found]
        raise
    finally:
        if dispatch is None:
            facts["seconds"] = round(time.time() - started, 1)
        elif child := dispatch.child:
            facts |= {"flow_run": child.run.name, "seconds": round(child.seconds, 1), "waited": round(child.waited, 1)}
        run.attempts.append(Attempt(offer=upcoming.offer, micro_batch_tokens=upcoming.micro_batch_tokens, **facts))


def _pause(client: SyncPrefectClient, run_id: str | None, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 2))
        require_not_cancelled(client, run_id)


def _report(policy: RetryPolicy) -> None:
    spend = describe_spend(policy.spend, len(policy.attempts))
    log(f"Used: {spend}.")
    create_table_artifact(attempt_rows(policy.attempts), key="attempts", description=spend)


def end_orphan(work: Work, store: FinetuneStore) -> None:
    """Stop the job of a coordinator that died doing this work, so that two are never alive at once."""
    folder = _folder(work)
    if "child" not in (record := last_beat(store.opened, folder, COORDINATOR)):
        return
    reason = Cancelled("Its coordinator died, and a later run has taken over.")
    channel = Channel(folder=folder, token=record["token"], silence_seconds=STOP_SECONDS)
    heartbeat = Heartbeat(store.opened, channel, COORDINATOR)
    heartbeat.update(**record | {"stop": str(reason)})
    owners = [target for target in with_pools(saved_targets()) if target.name == record["target"]]
    with heartbeat, get_client(sync_client=True) as client, suppress(ObjectNotFound):
        for node, run_id in enumerate([record["child"], *record.get("peers", [])]):
            job = owners[0].job(node_token(record["token"], node), store) if owners else RemoteJob()
            child = ChildRun(client, client.read_flow_run(uuid.UUID(run_id)), job)
            child.poll_job()
            if not (child.stopped if child.status else child.state.is_final()):
                log(f"Stopping {child.run.name}, which an earlier run left behind.")
                child.end(reason, lambda: heartbeat.silent)
        # No worker reports the death of a run that was started in a terminal.
        earlier = client.read_flow_run(uuid.UUID(record["run"]))
        if earlier.state_type == StateType.RUNNING and record["run"] != work.execution.run_id:
            message = f"Its process died, and {work.execution.flow_run} has taken its work over."
            client.set_flow_run_state(earlier.id, Crashed(message=message), force=True)
