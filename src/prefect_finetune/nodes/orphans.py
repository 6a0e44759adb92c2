"""Ending the nodes of a coordinator that has died. Those that run stop by themselves, but one may still be queued."""

from collections.abc import Callable

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.launch.heartbeat import JOBS, Orders, attempt_folder, orders_path, read_beat
from prefect_finetune.nodes.group import NodeGroup
from prefect_finetune.nodes.remote import release
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS
from prefect_finetune.store import Store
from prefect_finetune.targets.base import RemoteTarget
from prefect_finetune.targets.saved import saved_targets


def open_attempts(store: Store) -> dict[str, Orders]:
    """Return the orders of each attempt that has not given its nodes back, by its token."""
    tokens = {path.partition("/")[0] for path in store.backend.listing(JOBS)}
    found = {token: read_beat(store, orders_path(token), Orders) for token in sorted(tokens)}
    return {token: orders for token, orders in found.items() if orders}


def end_orphan(token: str, orders: Orders, store: FinetuneStore, tell: Callable[[str], None]) -> None:
    tell(f"Stopping a job on {orders.target}, which an earlier run left behind.")
    with NodeGroup(store.opened, token, orders, have_stopped=lambda: False) as group:
        group.dismiss(LONGEST_STOP_SECONDS)
    for target in saved_targets():
        if isinstance(target, RemoteTarget) and target.name == orders.target:
            request = target.request(token, store, compute=Compute(nodes=orders.nodes))
            if doubt := release(target.find(request, store)):
                tell(doubt)
    store.opened.backend.delete(attempt_folder(token))
