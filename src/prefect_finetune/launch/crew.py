"""Running engine jobs on other machines. Jobs, events and requests to stop all travel through the store.

The driver (a flow run) and each node (see `node`) keep a record in the crew's folder. The driver's holds the current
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
from prefect_finetune.launch.engine import STOP_SECONDS, ignoring_sigterm
from prefect_finetune.launch.processes import start_tethered, stop_trees
from prefect_finetune.spec.jobs import EVENT, Event, Job
from prefect_finetune.spec.orders import Tether, crew_folder
from prefect_finetune.store import Store
from prefect_finetune.store.pulse import Pulse, last_beat

DRIVER = "driver"
BEAT_SECONDS = 1
NODE_MODULE = "prefect_finetune.launch.node"
_GONE = "gone"
_GATHERING_SECONDS = 900
_PARTING_SECONDS = 15


def node_name(node: int) -> str:
    return f"node-{node}"


def node_arguments(store_uri: str, token: str, silence_seconds: float) -> list[str]:
    return [f"--store={store_uri}", f"--token={token}", f"--silence={silence_seconds}"]


def has_gathered(store: Store, token: str, nodes: int) -> bool:
    return all(last_beat(store, crew_folder(token), node_name(node)) for node in range(nodes))


def declare_gone(store: Store, token: str, reason: str) -> None:
    """Spare the driver its wait for nodes that are known to have ended."""
    store.write_record(f"{crew_folder(token)}/{_GONE}.json", {"token": token, "reason": reason})


@contextmanager
def own_node(
    store: Store, tether: Tether, node: int, environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Be one of a crew's nodes, for as long as this process wants."""
    arguments = [*node_arguments(store.uri, tether.token, tether.silence_seconds), f"--node={node}", "--patient"]
    process = start_tethered(NODE_MODULE, arguments, environment, sys.stderr)
    try:
        yield process
    finally:
        with ignoring_sigterm():
            stop_trees([process], STOP_SECONDS)


class Crew:
    def __init__(self, store: Store, tether: Tether, nodes: int, patient: bool = False) -> None:
        names = [*map(node_name, range(nodes)), _GONE]
        self._pulse = Pulse(store, tether.crew, DRIVER, hears=names, interval=BEAT_SECONDS)
        self._pulse.says = {"version": __version__, "nodes": nodes, "number": 0}
        *self._nodes, self._gone = self._pulse.ears
        self._deadline = math.inf if patient else time.monotonic() + _GATHERING_SECONDS
        self._number = 0
        self._relayed = [0] * nodes
        self._progress: Any = None

    def __enter__(self) -> Self:
        self._pulse.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._pulse.say(end=True)
        deadline = time.monotonic() + _PARTING_SECONDS
        while time.monotonic() < deadline and not all(
            self._loss(n) or not ear.heard for n, ear in enumerate(self._nodes)
        ):
            time.sleep(0.1)
        self._pulse.__exit__()

    def _loss(self, node: int) -> FinetuneError | None:
        ear = self._nodes[node]
        if parting := ear.heard.get("left"):
            return from_kind(**parting)
        if self._gone.heard:
            return Interrupted(self._gone.heard["reason"])
        if ear.silent:
            return Interrupted(f"The node {ear.heard['host']} gave no sign of life.")
        if not ear.heard and time.monotonic() > self._deadline:
            return Interrupted(f"Node {node + 1} of {len(self._nodes)} never started.")
        return None

    def _outcome(self, node: int) -> dict[str, Any] | FinetuneError | None:
        heard = self._nodes[node].heard
        if heard.get("number") == self._number and (outcome := heard.get("outcome")):
            return dict(outcome["result"]) if "result" in outcome else from_kind(**outcome)
        return self._loss(node)

    def _relay(self, listen: Callable[[Event], None]) -> list[dict[str, Any] | FinetuneError | None]:
        """Pass on what is new, and return each node's outcome so far."""
        outcomes = list(map(self._outcome, range(len(self._nodes))))  # first, so that no event before one is missed
        for node, ear in enumerate(self._nodes):
            for serial, note in ear.heard.get("notes", []):
                if serial > self._relayed[node]:
                    self._relayed[node] = serial
                    listen(EVENT.validate_python(note))
        first = self._nodes[0].heard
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
        """As `run_engine`. The nodes start once all are there, and when one fails the others are stopped."""
        self._number += 1
        posted = False
        try:
            while True:
                outcomes = self._relay(listen)
                if any(isinstance(each, FinetuneError) for each in outcomes):
                    break
                if None not in outcomes:
                    return dict(outcomes[0])  # type: ignore[arg-type]
                if not posted and all(ear.heard.get("ready") for ear in self._nodes):
                    self._pulse.say(number=self._number, job=job.model_dump(mode="json"), stop=None)
                    posted = True
                if reason := reason_to_stop():
                    raise reason
                time.sleep(0.1)
        except BaseException:
            self._pulse.say(stop="checkpoint")
            with ignoring_sigterm(), suppress(Exception):
                self._await_outcomes(listen, STOP_SECONDS * posted)
            raise
        self._pulse.say(stop="now")
        errors = self._await_outcomes(listen, (self._pulse.tether.silence_seconds + _PARTING_SECONDS) * posted)
        # When one rank fails, the others fail on the broken connection or are stopped; the one with a reason counts.
        ranking = {"MachineLost": 2, EngineCrash.__name__: 1}
        raise min(errors, key=lambda error: ranking.get(error.kind, 0))
