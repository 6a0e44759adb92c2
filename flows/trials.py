"""Running a sweep's trials: a few at a time, each a flow run of its own, within one budget."""

import contextvars
import logging
import os
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore, LocalTarget
from prefect_finetune.errors import Cancelled, InputError, LimitReached
from prefect_finetune.flows.coordinator import Request
from prefect_finetune.flows.form import ending_in_a_state
from prefect_finetune.flows.pipeline import carry_out
from prefect_finetune.launch.cores import share_cores, topology
from prefect_finetune.launch.engine import ignoring_sigterm
from prefect_finetune.launch.hardware import visible_gpus
from prefect_finetune.spec.names import trial_name
from prefect_finetune.spec.plans import Spend, is_done
from prefect_finetune.spec.values import show_values
from prefect_finetune.tasks.dispatch import require_not_cancelled
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.plan import cache_hits
from prefect_finetune.tasks.slot import Slot, slot

_LEAST_SHARE = 0.01
"""Of the cap. Less than this would start a machine to no purpose."""


@dataclass(eq=False)
class Trial:
    number: int
    values: dict[str, Any]
    request: Request | None = None
    result: dict[str, Any] | None = None
    error: Exception | None = None
    spends: list[Spend] = field(default_factory=list)

    @property
    def label(self) -> str:
        return show_values(self.values)

    @property
    def status(self) -> str:
        if self.result:
            return "cached" if self.result["model"]["cached"] else "trained"
        if self.error is None:
            return "not started"
        return "stopped" if isinstance(self.error, LimitReached | Cancelled) else "failed"


def _run(trial: Trial, dollars: float | None, store: FinetuneStore, own: Slot) -> None:
    slot.set(own)
    asked = trial.request
    assert asked
    request = replace(asked, parameters=asked.parameters.model_copy(update={"max_cost": dollars}), attempts=[])

    def body(store: FinetuneStore) -> dict[str, Any]:
        order = request.order.executed_with(flow_run=flow_run.name, run_id=flow_run.id)
        trial.result = carry_out(replace(request, order=order), store)
        return trial.result

    name = trial_name(str(flow_run.name), trial.values, trial.number, len(trial.spends) + 1)

    @flow(name="trial", flow_run_name=name, persist_result=False, result_serializer="json")
    def run(values: dict[str, Any]) -> State[Any]:
        return ending_in_a_state(body, store)

    try:
        run(trial.values, return_state=True).result()
        trial.error = None
    except Exception as error:
        trial.error = error
        say(f"The trial ended: {error}", logging.WARNING)
    finally:
        trial.spends.append(request.spend)


def _environments(request: Request, count: int) -> list[dict[str, str]]:
    """Trials on this machine divide its GPUs and its cores."""
    execution = request.order.execution
    if count == 1 or not isinstance(request.target, LocalTarget):
        return [{} for _ in range(count)]
    threads = share_cores(topology(), count * execution.compute.ranks)[1]
    shared = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
    if execution.rehearsal or not (each := execution.compute.gpus):
        return [shared] * count
    if count * each > len(gpus := list(visible_gpus())):
        raise InputError(
            f"concurrency: {count} trials of {each} GPUs each need more than this machine's {len(gpus)}. "
            "Lower concurrency or gpus."
        )
    return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[n * each :][:each])} for n in range(count)]


class _Pool:
    def __init__(self, trials: list[Trial], store: FinetuneStore, cap: float | None) -> None:
        self.trials, self.store, self.cap = trials, store, cap
        self.stop = threading.Event()
        self.running: dict[Future[None], tuple[Trial, float | None, dict[str, str]]] = {}

    def _share(self, ways: int) -> float | None:
        """Running trials count with all that they may spend, so together they cannot pass the cap."""
        if self.cap is None:
            return None
        running = {trial: (share or 0) for trial, share, _ in self.running.values()}
        spends = [spend for trial in self.trials for spend in trial.spends]
        return (self.cap - sum(running.values()) - sum(spend.estimated_dollars or 0 for spend in spends)) / ways

    def _is_enough(self, share: float | None, ways: int) -> bool:
        return share is None or self.cap is None or share * ways >= self.cap * _LEAST_SHARE

    def work_off(self, queue: list[Trial], free: list[dict[str, str]], paid: bool = True) -> None:
        with ThreadPoolExecutor(len(free)) as threads, get_client(sync_client=True) as client:
            try:
                while True:
                    while (ways := min(len(free), len(queue))) and (
                        self._is_enough(share := self._share(ways) if paid else self.cap, ways)
                    ):
                        trial, environment = queue.pop(0), free.pop()
                        own = Slot(trial.label, environment, self.stop)
                        future = threads.submit(contextvars.copy_context().run, _run, trial, share, self.store, own)
                        self.running[future] = (trial, share if paid else 0, environment)
                    if not self.running:
                        return
                    for future in wait(self.running, timeout=2, return_when=FIRST_COMPLETED).done:
                        future.result()
                        free.append(self.running.pop(future)[2])
                    require_not_cancelled(client, flow_run.id)
            except BaseException:
                self.stop.set()
                with ignoring_sigterm():  # the trials are saving their checkpoints
                    wait(self.running)
                raise


def run_trials(trials: list[Trial], concurrency: int, cap: float | None, store: FinetuneStore) -> None:
    requests = {trial: trial.request for trial in trials if trial.request}
    missing = [trial for trial, request in requests.items() if not is_done(cache_hits(request.order, store))]
    say(f"{len(trials):,} trials, of which {len(missing):,} have work to do.")
    pool = _Pool(trials, store, cap)
    free = _environments(requests[missing[0]], min(concurrency, len(missing))) if missing else [{}]
    pool.work_off([trial for trial in requests if trial not in missing], [{}], paid=False)
    pool.work_off(missing.copy(), free)
    if cap and len(free) > 1:  # those that ran out of their share go on with what the others left
        pool.work_off([trial for trial in missing if _wants_money(trial.error)], free[:1])


def _wants_money(error: Exception | None) -> bool:
    return isinstance(error, LimitReached) and "max_cost" in str(error)
