"""Attempts at a run's jobs on any target, until one succeeds or the retry policy says to stop."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn

from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run

from prefect_finetune.errors import FinetuneError, Interrupted, StoreError
from prefect_finetune.launch.engine import Listen, ReasonToStop, keeping_models
from prefect_finetune.launch.forks import fork_server
from prefect_finetune.nodes.cancels import CancelWatch
from prefect_finetune.nodes.local import Nodes, Terms
from prefect_finetune.nodes.orphans import end_orphan, open_attempts
from prefect_finetune.nodes.remote import RemoteNodes
from prefect_finetune.nodes.retries import RetryPolicy
from prefect_finetune.report.plan import attempt_rows
from prefect_finetune.report.progress import log
from prefect_finetune.run import AnyRun
from prefect_finetune.spec.jobs import Hardware, Job
from prefect_finetune.spec.plans import Attempt, Plan, Quote, describe_spend
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.targets.base import RemoteTarget


def attempts(run: AnyRun, plan: Plan) -> Iterator[AbstractContextManager[Nodes]]:
    """Yield attempts until one ends well. Each gives nodes, which are rented when a job first needs them.

    An attempt that fails in a way which another could mend leaves its `with` block as if nothing had been raised.
    """
    if not plan.has_work:
        if run.target.is_remote:
            log(f"Everything is cached, so no machine starts on {run.target.name}.")
        yield nullcontext(_NoNodes(run.store))
        return
    series = _Series(run, plan)
    while not series.is_done:
        yield series.attempt()


class _NoNodes(Nodes):
    def run(self, job: Job, listen: Listen, reason_to_stop: ReasonToStop) -> NoReturn:
        raise Interrupted("What was cached when the run was planned has been removed since. Run it again.")


class _Series:
    def __init__(self, run: AnyRun, plan: Plan) -> None:
        last = run.target.owner(plan.offers[-1])
        self._policy = RetryPolicy(
            run.execution.compute,
            run.budget,
            plan.offers,
            capacity_seconds=last.capacity_seconds if isinstance(last, RemoteTarget) else 0,
            first_progress=(sum(plan.cached.values()), plan.resumes_from_step or plan.resumes_from_row or 0),
            attempts=run.attempts,
        )
        self._run = run
        self._offer = plan.offers[0]
        self._fitted: dict[str, Hardware] = {}
        self.is_done = False

    @contextmanager
    def attempt(self) -> Iterator[Nodes]:
        try:
            with self._turn(), self._nodes(self._offer) as nodes:
                yield nodes
        except BaseException as error:
            try:
                self._prepare_retry(error)
            except BaseException:
                self._report()
                raise
        else:
            self.is_done = True
            self._report()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Waiting here costs nothing, whereas a second run could come to wait for a key on a rented machine."""
        store = self._run.store
        key = self._run.own_key.digest
        waiting = f"{self._run.own_key.stage}: another run is doing the same work, so this one waits for it."
        with store.opened.backend.lock(f"job-{key}", lambda: log(waiting)):
            for token, orders in open_attempts(store.opened).items():
                if orders.key == key:
                    end_orphan(token, orders, store, log)
            yield

    def _new_nodes(self, offer: Quote) -> Nodes:
        run = self._run
        terms = Terms(
            number=len(run.attempts) + 1,
            seconds_allowed=self._policy.seconds_allowed(offer),
            patience=self._policy.patience(offer),
            save_seconds=offer.save_seconds or 0,
            fitted=self._fitted,
        )
        target = run.target.owner(offer)
        if not isinstance(target, RemoteTarget):
            return Nodes(run.store, terms)
        if server := fork_server.get():  # it would idle for as long as the job runs
            server.close()
        request = target.request(
            uuid.uuid4().hex,
            run.store,
            compute=run.execution.compute,
            offer=offer,
            name=f"{flow_run.name}-job-{terms.number}",
            emulate_gpus=run.execution.emulate_gpus,
        )
        return RemoteNodes(run.store, terms, target, request, run.own_key.digest)

    @contextmanager
    def _nodes(self, offer: Quote) -> Iterator[Nodes]:
        nodes = self._new_nodes(offer)
        failure = None
        try:
            with keeping_models() as nodes.variables:
                yield nodes
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                nodes.release()
            finally:
                self._record(nodes, offer, failure)

    def _record(self, nodes: Nodes, offer: Quote, failure: BaseException | None) -> None:
        if nodes.hardware is None:  # no job needed them
            return
        attempt = Attempt(
            offer=offer,
            micro_batch_tokens=nodes.hardware.micro_batch_tokens,
            flow_run=nodes.name,
            waited=round(nodes.waited, 1),
            seconds=round(nodes.seconds, 1),
        )
        facts: dict[str, object] = {}
        if failure:
            facts["ended"] = type(failure).__name__ if isinstance(failure, Exception) else "Stopped"
            facts["reason"] = str(failure)
        if failure and not isinstance(failure, StoreError):
            facts["checkpoint_step"] = Checkpoints(self._run.store.opened, self._run.own_key).newest_step()
            facts["stored"] = [name for name, found in self._run.cache_hits().items() if found]
        self._run.attempts.append(attempt.model_copy(update=facts))

    def _prepare_retry(self, error: BaseException) -> None:
        """Raise unless there is to be another attempt."""
        if not isinstance(error, FinetuneError):
            raise error
        retry = self._policy.after(error, self._offer)
        log(f"Attempt {len(self._run.attempts)} ended: {error} {retry.reason}", logging.WARNING)
        self._offer = retry.offer
        cancels = CancelWatch()
        deadline = time.monotonic() + retry.delay
        while time.monotonic() < deadline:
            time.sleep(min(retry.delay, 2))
            cancels.require_not_cancelled()

    def _report(self) -> None:
        made = self._run.attempts
        if len(made) > 1 or (made and self._run.target.is_remote):
            spend = describe_spend(self._run.spend, len(made))
            log(f"Used: {spend}.")
            create_table_artifact(attempt_rows(made), key="attempts", description=spend)
