"""`python -m prefect_finetune.launch.node`: one machine of an attempt. It needs the store, and nothing else."""

import argparse
import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from prefect_finetune import __version__
from prefect_finetune.errors import FinetuneError, InputError, Interrupted, MachineLost, StoreError, TargetError
from prefect_finetune.launch import daemon, rendezvous
from prefect_finetune.launch.engine import keeping_models, run_engine
from prefect_finetune.launch.hardware import on_this_node, usable_gpus
from prefect_finetune.launch.heartbeat import (
    Heartbeat,
    Orders,
    Peer,
    Report,
    attempt_folder,
    orders_path,
    report_path,
)
from prefect_finetune.spec.fields import Spec
from prefect_finetune.spec.jobs import Event, Failure, Hardware, Job, Note, Progress
from prefect_finetune.store import Store, open_store

UNUSABLE_GPUS = "The machine's GPUs cannot be used:"
"""How a node's last words begin if another machine might do."""
_EVENTS_KEPT = 100
_STORE_SECONDS = 900
"""Without the store a node hears no request to stop, so it does not hold its GPUs for longer."""
_IDLE_SECONDS = 1800
"""Between two jobs. A coordinator that hangs may go on sending heartbeats."""
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "SLURM_NODEID")


class Probe(Spec):
    """What a node says of itself to `target check`."""

    host: str
    gpus: list[str]
    problem: str | None = None


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _require_version(wanted: str) -> None:
    if wanted != __version__:
        raise TargetError(
            f"{_host()} has prefect-finetune {__version__}, not {wanted}. Install that there, or build its image again."
        )


class Node:
    def __init__(self, store: Store, options: argparse.Namespace) -> None:
        self._options = options
        self._coordinator = Peer(orders_path(options.token), Orders)
        self._first_node = Peer(report_path(options.token, 0), Report)
        own = report_path(options.token, options.node)
        self._heartbeat = Heartbeat(
            store, own, Report(host=_host()), (self._coordinator, self._first_node), options.silence
        )
        self._is_signalled = False
        self._serial = 0

    def signalled(self, *_: object) -> None:
        self._is_signalled = True

    @property
    def _orders(self) -> Orders:
        assert self._coordinator.latest
        return self._coordinator.latest

    @property
    def _first(self) -> Report:
        return self._first_node.latest or Report(host="")

    def _reason_to_leave(self) -> FinetuneError | None:
        if self._is_signalled:
            return Interrupted(f"The node {_host()} was told to stop (SIGTERM).")
        if self._coordinator.latest and self._orders.leave:
            return Interrupted("The attempt is over.")
        if time.monotonic() - self._coordinator.polled_at > _STORE_SECONDS:
            return Interrupted(f"The node {_host()} could not reach the store.")
        if self._heartbeat.is_silent(self._coordinator):
            return Interrupted("The coordinator gave no sign of life.")
        return None

    def _reason_to_stop(self) -> FinetuneError | None:
        if self._orders.abort and not self._is_signalled:
            return MachineLost("Another node of the job failed.")
        return self._reason_to_leave()

    def _wait(self, condition: Callable[[], object]) -> None:
        while True:
            if reason := self._reason_to_leave():
                raise reason
            if condition():
                return
            time.sleep(0.1)

    def _meet(self) -> rendezvous.Rendezvous | None:
        options = self._options
        if self._orders.nodes == 1:
            return None
        if options.node:
            self._wait(lambda: self._first.addresses)
            return rendezvous.connect(options.node, self._first.addresses, self._first.meeting_port, options.token)
        with rendezvous.listen(options.port) as server:
            addresses = rendezvous.own_addresses(options.address)
            self._heartbeat.announce(addresses=addresses, meeting_port=server.getsockname()[1])
            others = self._orders.nodes - 1
            return rendezvous.accept(server, options.token, others, lambda: not self._reason_to_leave())

    def _with_torchrun_port(self, place: rendezvous.Rendezvous, number: int) -> rendezvous.Rendezvous:
        """The first node finds a free port for each job, and the others learn it from its report."""
        if place.node:
            self._wait(lambda: (self._first.number == number and self._first.torchrun_port) or self._orders.abort)
            return replace(place, port=self._first.torchrun_port)
        with rendezvous.listen(self._options.port) as server:
            port = server.getsockname()[1]
        self._heartbeat.announce(torchrun_port=port)
        return replace(place, port=port)

    def _listen(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._heartbeat.change(progress=event)
        elif isinstance(event, Note) and event.level == "debug":
            print(f"[{_host()}] {event.message}", flush=True)
        else:
            self._serial += 1
            events = self._heartbeat.record.events | {self._serial: event}
            events.pop(self._serial - _EVENTS_KEPT, None)
            self._heartbeat.change(events=events)

    def _do(self, job: Job, number: int, place: rendezvous.Rendezvous | None, variables: dict[str, str]) -> None:
        self._heartbeat.change(number=number, torchrun_port=0, progress=None, result=None, failure=None)
        hardware = job.hardware
        if self._options.any_gpu_type:
            hardware = hardware.model_copy(update={"gpu_type": None})
        try:
            place = self._with_torchrun_port(place, number) if place else None
            job = job.model_copy(update={"hardware": on_this_node(hardware)})
            self._heartbeat.announce(result=run_engine(job, self._listen, variables, self._reason_to_stop, place))
        except FinetuneError as error:
            self._heartbeat.announce(failure=Failure.of(self._reason_to_leave() or error))

    def _next_orders(self) -> Orders:
        done = self._heartbeat.record.number
        deadline = time.monotonic() + _IDLE_SECONDS
        self._wait(lambda: self._orders.number > done or time.monotonic() > deadline)
        if self._orders.number == done:
            raise Interrupted(f"The node {_host()} was given no work.")
        return self._orders

    def _serve(self) -> None:
        _require_version(self._options.version)
        self._wait(lambda: self._coordinator.latest)
        place = self._meet()
        self._heartbeat.announce(ready=True)
        with keeping_models() as variables:
            while True:
                orders = self._next_orders()
                assert orders.job
                self._do(orders.job, orders.number, place, variables)

    def run(self) -> None:
        with self._heartbeat:
            try:
                self._serve()
            except FinetuneError as reason:
                self._heartbeat.announce(left=Failure.of(reason))


def _require_store(store: Store, token: str) -> None:
    if not store.backend.sizes(attempt_folder(token)):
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


def probe(store: Store, token: str, version: str) -> Probe:
    try:
        _require_version(version)
        _require_store(store, token)
        store.write_record(f"{attempt_folder(token)}/{uuid.uuid4().hex}.json", {})
        return Probe(host=_host(), gpus=usable_gpus())
    except FinetuneError as error:
        return Probe(host=_host(), gpus=[], problem=str(error))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--token", required=True)
    parser.add_argument("--version", default=__version__, help="The coordinator's.")
    parser.add_argument("--silence", type=float, default=120)
    rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), 0)
    parser.add_argument("--node", type=int, default=int(rank))
    parser.add_argument("--address", help="A name of the first node.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--probe", action="store_true", help="Only check the version, the GPUs and the store.")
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
        print(probe(open_store(options.store), options.token, options.version).model_dump_json(), flush=True)
        return
    try:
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
