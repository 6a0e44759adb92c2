"""`python -m prefect_finetune.launch.node`: one machine of a job. It needs the store, and not Prefect or the Hub."""

import argparse
import json
import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect_finetune import __version__
from prefect_finetune.errors import FinetuneError, InputError, Interrupted, MachineLost, StoreError, TargetError
from prefect_finetune.launch import daemon, rendezvous
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.launch.hardware import on_this_node, usable_gpus
from prefect_finetune.launch.node_group import BEAT_SECONDS, DRIVER, UNUSABLE_GPUS, node_name
from prefect_finetune.spec.jobs import JOB, Channel, Event, Hardware, Note, Progress, nodes_folder
from prefect_finetune.store import Store, open_store
from prefect_finetune.store.heartbeat import Heartbeat

_NOTES_KEPT = 100
_DRIVER_SECONDS = 300
"""For the flow run to start, once its nodes have."""
_STORE_SECONDS = 900
"""Without the store a node hears no request to stop, so it does not hold its GPUs for longer."""
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "SLURM_NODEID")


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


class Node:
    def __init__(self, store: Store, options: argparse.Namespace) -> None:
        channel = Channel(folder=nodes_folder(options.token), token=options.token, silence_seconds=options.silence)
        self._options, self._host = options, _host()
        self._heartbeat = Heartbeat(
            store, channel, node_name(options.node), self._polled, [DRIVER, node_name(0)], BEAT_SECONDS
        )
        self._heartbeat.record = {"host": self._host, "notes": []}
        self._first = self._heartbeat.peers[1]
        self._started, self._signalled, self._serial = time.monotonic(), False, 0
        self._polled_at = self._started

    def _polled(self, _: Heartbeat) -> None:
        self._polled_at = time.monotonic()

    def signalled(self, *_: object) -> None:
        self._signalled = True

    def _reason_to_leave(self) -> FinetuneError | None:
        heartbeat = self._heartbeat
        if self._signalled:
            return Interrupted(f"The node {self._host} was told to stop (SIGTERM).")
        if heartbeat.received.get("end"):
            return Interrupted("The job is over.")
        if time.monotonic() - self._polled_at > _STORE_SECONDS:
            return Interrupted(f"The node {self._host} could not reach the store.")
        late = not (heartbeat.received or self._options.patient) and time.monotonic() - self._started > _DRIVER_SECONDS
        return Interrupted("The job's flow run gave no sign of life.") if heartbeat.silent or late else None

    def _wait(self, condition: Callable[[], Any]) -> None:
        while not (reason := self._reason_to_leave()):
            if condition():
                return
            time.sleep(0.1)
        raise reason

    def _rendezvous(self) -> rendezvous.Rendezvous | None:
        options, peers = self._options, self._heartbeat.received["nodes"] - 1
        if not peers:
            return None
        if options.node:
            self._wait(lambda: "addresses" in self._first.received)
            return rendezvous.connect(
                options.node, self._first.received["addresses"], self._first.received["door"], options.token
            )
        with rendezvous.listen(options.port) as server:
            self._heartbeat.update(addresses=rendezvous.own_addresses(options.address), door=server.getsockname()[1])
            return rendezvous.accept(server, options.token, peers, lambda: not self._reason_to_leave())

    def _listen(self, event: Event) -> None:
        record = self._heartbeat.record
        if isinstance(event, Progress):
            record["progress"] = event.model_dump()
        elif isinstance(event, Note) and event.level == "debug":
            print(f"[{self._host}] {event.message}", flush=True)
        else:
            self._serial += 1
            record["notes"] = [*record["notes"], [self._serial, event.model_dump()]][-_NOTES_KEPT:]

    def _reason_to_stop(self) -> FinetuneError | None:
        if (stop := self._heartbeat.received.get("stop")) == "now" and not self._signalled:
            return MachineLost("Another node of the job failed.")
        return Interrupted("The job was asked to stop.") if stop else self._reason_to_leave()

    def _do(self, number: int, place: rendezvous.Rendezvous | None) -> dict[str, Any]:
        job, port = JOB.validate_python(self._heartbeat.received["job"]), 0
        if place and not place.node:
            with rendezvous.listen(self._options.port) as server:
                port = server.getsockname()[1]
        self._heartbeat.update(number=number, port=port, outcome=None, progress=None)
        if place and place.node:
            self._wait(lambda: self._first.received.get("number") == number or self._heartbeat.received.get("stop"))
            port = self._first.received.get("port", 0)
        hardware = job.hardware.model_copy(update={"gpu_type": None} if self._options.any_gpu_type else {})
        job = job.model_copy(update={"hardware": on_this_node(hardware)})
        return run_engine(job, self._listen, None, self._reason_to_stop, replace(place, port=port) if place else None)

    def _serve(self) -> None:
        self._wait(lambda: self._heartbeat.received)
        if (theirs := self._heartbeat.received["version"]) != __version__:
            raise TargetError(
                f"The node {self._host} has prefect-finetune {__version__} and the job {theirs}. Install that there."
            )
        place = self._rendezvous()
        self._heartbeat.update(ready=True, number=0)
        while True:
            self._wait(lambda: self._heartbeat.received["number"] > self._heartbeat.record["number"])
            try:
                outcome: dict[str, Any] = {"result": self._do(number := self._heartbeat.received["number"], place)}
            except FinetuneError as error:
                outcome = (self._reason_to_leave() or error).described
            self._heartbeat.update(number=number, outcome=outcome)

    def run(self) -> None:
        with self._heartbeat:
            try:
                self._serve()
            except FinetuneError as reason:
                self._heartbeat.update(left=reason.described)


def _require_store(store: Store, token: str) -> None:
    if not store.backend.sizes(nodes_folder(token)):
        raise StoreError(
            f"{socket.gethostname()} does not see the job in {store.uri}. "
            "The store must be on S3, or a folder that every node has at that path."
        )


def _require_rented(gpus: int) -> None:
    """A machine that is not what was rented ends before it joins the job, so that the run can try another."""
    try:
        on_this_node(Hardware(device="cuda", world_size=gpus))
    except InputError as error:
        raise TargetError(f"{UNUSABLE_GPUS} {str(error).removeprefix('gpus: ')}") from None


def probe(store: Store, token: str) -> dict[str, Any]:
    found: dict[str, Any] = {"host": _host(), "version": __version__, "gpus": []}
    try:
        _require_store(store, token)
        store.write_record(f"{nodes_folder(token)}/{uuid.uuid4().hex}.json", {})
        found["gpus"] = usable_gpus()
    except FinetuneError as error:
        found["problem"] = str(error)
    return found


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--token", required=True)
    parser.add_argument("--silence", type=float, default=120)
    rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), 0)
    parser.add_argument("--node", type=int, default=int(rank))
    parser.add_argument("--address", help="A name of the first node.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--patient", action="store_true", help="Wait for the driver however long it takes.")
    parser.add_argument("--probe", action="store_true", help="Only report the version, the GPUs and the store.")
    parser.add_argument("--detach", type=Path, help="Claim the GPUs, then go on in the background, in this folder.")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--gpu-type")
    parser.add_argument("--any-gpu-type", action="store_true", help="The scheduler has chosen the type.")
    parser.add_argument("--rented-gpus", type=int, default=0, help="Leave at once unless torch can use this many.")
    parser.add_argument("--emulate-gpus", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = _options()
    if options.probe:
        print(json.dumps(probe(open_store(options.store), options.token)), flush=True)
        return
    try:
        if not options.patient:  # then it may be the first to arrive
            _require_store(open_store(options.store), options.token)
        if options.rented_gpus:
            _require_rented(options.rented_gpus)
        if options.detach:
            daemon.detach(options.detach, options.gpus, options.gpu_type, options.emulate_gpus)
    except FinetuneError as error:
        sys.exit(str(error))
    node = Node(open_store(options.store), options)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, node.signalled)
    node.run()


if __name__ == "__main__":
    main()
