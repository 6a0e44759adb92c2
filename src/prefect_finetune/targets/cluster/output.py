"""What nodes that are reached through a shell write: their logs, and their answers to `target check`."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from prefect_finetune.errors import TargetError
from prefect_finetune.launch.heartbeat import attempt_folder
from prefect_finetune.launch.node import Probe
from prefect_finetune.store import Store
from prefect_finetune.targets.cluster.shell import Finished, without_tracebacks


class Tail:
    """Follows a file that is read in pieces."""

    def __init__(self, path_word: str) -> None:
        self._file = path_word
        self._lines = 0

    @property
    def command(self) -> str:
        return f"tail -n +{self._lines + 1} -- {self._file} 2>/dev/null | head -n 1000"

    def take(self, output: str) -> str:
        whole = output[: output.rfind("\n") + 1]
        self._lines += whole.count("\n")
        return without_tracebacks(whole)


@contextmanager
def probing(store: Store) -> Iterator[str]:
    """Yield the token of a made-up attempt, which nodes can find in the store."""
    token = uuid.uuid4().hex
    store.write_record(f"{attempt_folder(token)}/probe.json", {})
    try:
        yield token
    finally:
        store.backend.delete(attempt_folder(token))


def read_probes(done: Finished, where: str) -> list[Probe]:
    """Return what nodes said of themselves. Raise if any could not do a job."""
    lines = done.require(f"prefect-finetune does not start on {where}").splitlines()
    probes = [Probe.model_validate_json(line) for line in lines if line.startswith('{"host"')]
    for probe in probes:
        if probe.problem:
            raise TargetError(f"{probe.host}: {probe.problem}")
    if not probes:
        raise TargetError(f"prefect-finetune did not answer on {where}: {done.error_text}")
    return probes
