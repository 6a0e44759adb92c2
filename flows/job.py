"""The part of a run that needs the GPUs. On a remote target it is a flow run of its own."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.exceptions import TerminationSignal
from prefect.states import Completed, Failed

from prefect_finetune import __version__
from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.errors import FinetuneError, Interrupted, TargetError
from prefect_finetune.flows.evaluate import score
from prefect_finetune.flows.finetune import train_and_score
from prefect_finetune.flows.predict import predict_rows
from prefect_finetune.launch.node_group import NodeGroup, own_node
from prefect_finetune.remote.dispatch import JOB_FLOW
from prefect_finetune.report.progress import activity
from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS, Channel
from prefect_finetune.store.heartbeat import Heartbeat
from prefect_finetune.tasks.base import completed
from prefect_finetune.tasks.engine import node_group
from prefect_finetune.tasks.self_test import self_test
from prefect_finetune.work import WORK, Evaluate, Predict, Results, SelfTest, Train, Work

_FUNCTIONS: dict[type[Work], Callable[[Any, FinetuneStore], Results]] = {
    Train: train_and_score,
    Evaluate: score,
    Predict: predict_rows,
    SelfTest: self_test,
}


class _Watchdog:
    """Ends this process when its coordinator says so or dies, by the same signal as a machine's notice."""

    reason: str | None = None

    def __call__(self, heartbeat: Heartbeat) -> None:
        heartbeat.record["activity"] = activity.count
        if self.reason is None and (heartbeat.silent or "stop" in heartbeat.received):
            self.reason = heartbeat.received.get("stop", "Its coordinator gave no sign of life.")
            last_resort = threading.Timer(LONGEST_STOP_SECONDS + 60, os._exit, [1])
            last_resort.daemon = True
            last_resort.start()
            os.kill(os.getpid(), signal.SIGTERM)


def _as_node(node: int, work: Work, channel: Channel, store: FinetuneStore) -> State[Any]:
    """The first node does the work. Where each node is a flow run, the others only lend it their machines."""
    nodes = work.execution.compute.nodes
    with ExitStack() as stack:
        if nodes > 1 and channel.flow_is_on_a_node:
            process = stack.enter_context(
                own_node(store.opened, channel, node, os.environ | store.access.to_environment())
            )
            if node and (status := process.wait()):
                raise Interrupted(f"Node {node + 1} ended with status {status}.")
            if node:
                return Completed()
        if nodes > 1 or not channel.flow_is_on_a_node:
            # Where each node is a container, the coordinator decides how long they may take to come.
            node_group.set(
                stack.enter_context(NodeGroup(store.opened, channel, nodes, patient=not channel.worker_starts_nodes))
            )
        return completed(_FUNCTIONS[type(work)](work, store), store)


@flow(name=JOB_FLOW, persist_result=False, result_serializer="json")
def job(order: dict[str, Any], store: str, tether: dict[str, Any], node: int = 0) -> State[Any]:
    """Do a run's work, here or on a group of nodes. Other runs start this; it is not meant to be started by hand."""
    # `order` is the work and `tether` its channel. Saved deployments require these names.
    watchdog = _Watchdog()
    try:
        if order.get("version") != __version__:
            raise TargetError(
                f"The image has prefect-finetune {__version__} and the coordinator {order.get('version')}. "
                "Build and push the image again."
            )
        block, channel = FinetuneStore.named(store), Channel.model_validate(tether)
        work = WORK.validate_python(order).stopping_in(channel.seconds_allowed)
        with Heartbeat(block.opened, channel, f"job-{node}" if node else "job", watchdog):
            return _as_node(node, work, channel, block)
    except TerminationSignal:
        cause = watchdog.reason or "It was sent SIGTERM."
        return Failed(name=Interrupted.__name__, message=f"The job stopped. {cause}")
    except FinetuneError as error:
        # The state's name tells the coordinator the kind of failure, even when the store is out of reach.
        return Failed(name=error.kind, message=str(error))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # all that is left is to report
