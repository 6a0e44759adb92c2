"""Running engine jobs on other machines. Jobs, events and requests to stop all travel through the store.

The driver (a flow run) and each node (see `node`) keep a record in the job's folder. The driver's holds the current
job under a number, and a node's holds the events and the outcome of the job with that number.
"""

import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

from prefect_finetune import __version__
from prefect_finetune.errors import EngineCrash, FinetuneError, Interrupted, from_kind
from prefect_finetune.launch.engine import ignoring_sigterm
from prefect_finetune.launch.processes import start_child, stop_trees
from prefect_finetune.spec.jobs import EVENT, LONGEST_STOP_SECONDS, Channel, Event, Job, nodes_folder
from prefect_finetune.store import Store
from prefect_finetune.store.heartbeat import Heartbeat, last_beat

DRIVER = "driver"
BEAT_SECONDS = 1
NODE_MODULE = "prefect_finetune.launch.node"
UNUSABLE_GPUS = "The machine's GPUs cannot be used:"
"""How a node's last words begin if another machine might do."""
_GONE = "gone"
_START_SECONDS = 900
_EXIT_SECONDS = 15


def node_name(node: int) -> str:
    return f"node-{node}"


def node_arguments(store_uri: str, token: str, silence_seconds: float) -> list[str]:
    return [f"--store={store_uri}", f"--token={token}", f"--silence={silence_seconds}"]


def all_started(store: Store, token: str, nodes: int) -> bool:
    return all(last_beat(store, nodes_folder(token), node_name(node)) for node in range(nodes))


def declare_gone(store: Store, token: str, reason: str) -> None:
    """Spare the driver its wait for nodes that are known to have ended."""
    store.write_record(f"{nodes_folder(token)}/{_GONE}.json", {"token": token, "reason": reason})


@contextmanager
def own_node(
    store: Store, channel: Channel, node: int, environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Be one of a job's nodes, for as long as this process wants."""
    arguments = [*node_arguments(store.uri, channel.token, channel.silence_seconds), f"--node={node}", "--patient"]
    process = start_child(NODE_MODULE, arguments, environment, sys.stderr)
    try:
        yield process
    finally:
        with ignoring_sigterm():
            stop_trees([process], LONGEST_STOP_SECONDS)


class NodeGroup:
    def __init__(self, store: Store, channel: Channel, nodes: int, patient: bool = False) -> None:
        names = [*map(node_name, range(nodes)), _GONE]
        self._heartbeat = Heartbeat(store, channel.nodes, DRIVER, watches=names, interval=BEAT_SECONDS)
        self._heartbeat.record = {"version": __version__, "nodes": nodes, "number": 0}
        *self._nodes, self._gone = self._heartbeat.peers
        self._deadline = math.inf if patient else time.monotonic() + _START_SECONDS
        self._number = 0
        self._relayed = [0] * nodes
        self._progress: Any = None

    def __enter__(self) -> Self:
        self._heartbeat.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.update(end=True)
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline and not all(
            self._loss(n) or not peer.received for n, peer in enumerate(self._nodes)
        ):
            time.sleep(0.1)
        self._heartbeat.__exit__()

    def _loss(self, node: int) -> FinetuneError | None:
        peer = self._nodes[node]
        if parting := peer.received.get("left"):
            return from_kind(**parting)
        if self._gone.received:
            return Interrupted(self._gone.received["reason"])
        if peer.silent:
            return Interrupted(f"The node {peer.received['host']} gave no sign of life.")
        if not peer.received and time.monotonic() > self._deadline:
            return Interrupted(f"Node {node + 1} of {len(self._nodes)} never started.")
        return None

    def _outcome(self, node: int) -> dict[str, Any] | FinetuneError | None:
        latest = self._nodes[node].received
        if latest.get("number") == self._number and (outcome := latest.get("outcome")):
            return dict(outcome["result"]) if "result" in outcome else from_kind(**outcome)
        return self._loss(node)

    def _relay(self, listen: Callable[[Event], None]) -> list[dict[str, Any] | FinetuneError | None]:
        """Pass on what is new, and return each node's outcome so far."""
        outcomes = list(map(self._outcome, range(len(self._nodes))))  # first, so that no event before one is missed
        for node, peer in enumerate(self._nodes):
            for serial, note in peer.received.get("notes", []):
                if serial > self._relayed[node]:
                    self._relayed[node] = serial
                    listen(EVENT.validate_python(note))
        first = self._nodes[0].received
        if first.get("number") == self._number and first.get("progress") not in (None, self._progress):
            self._progress = first["progress"]
            listen(EVENT.validate_python(self._progress))
        return outcomes

    def _await_outcomes(self, listen: Callable[[Event], None], seconds: float) -> list[FinetuneError]:
        deadline = time.monotonic() + seconds
        while None in (outcomes := self._relay(listen)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return [outcome for outcome in outcomes if isinstance(outcome, FinetuneError)]

    def run(
        self, job: Job, listen: Callable[[Event], None], reason_to_stop: Callable[[], FinetuneError | None]
    ) -> dict[str, Any]:
        """Run an engine job on the nodes. They start once all are there, and when one fails the others are stopped."""
        self._number += 1
        posted = False
        try:
            while True:
                outcomes = self._relay(listen)
                if any(isinstance(each, FinetuneError) for each in outcomes):
                    break
                if None not in outcomes:
                    return dict(outcomes[0])  # type: ignore[arg-type]
                if not posted and all(peer.received.get("ready") for peer in self._nodes):
                    self._heartbeat.update(number=self._number, job=job.model_dump(mode="json"), stop=None)
                    posted = True
                if reason := reason_to_stop():
                    raise reason
                time.sleep(0.1)
        except BaseException:
            self._heartbeat.update(stop="checkpoint")
            with ignoring_sigterm(), suppress(Exception):
                self._await_outcomes(listen, LONGEST_STOP_SECONDS if posted else 0)
            raise
        self._heartbeat.update(stop="now")
        errors = self._await_outcomes(listen, self._heartbeat.channel.silence_seconds + _EXIT_SECONDS if posted else 0)
        # When one rank fails, the others fail on the broken connection or are stopped; the one with a reason counts.
        ranking = {"MachineLost": 2, EngineCrash.__name__: 1}
        raise min(errors, key=lambda error: ranking.get(error.kind, 0))
