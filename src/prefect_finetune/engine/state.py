"""Everything that training changes, as a checkpoint. Each rank writes its own part, and reads only what it holds.

The files are safetensors and JSON; torch.distributed.checkpoint would keep its index in a pickle. A tensor's key is
NAME:PART:START, and it holds a run of that flattened tensor, so any strategy on any number of ranks can read it.
A key without START, as in version 0.3.0, holds a whole tensor. A rank that writes all that it holds says what that is
in the names of its files, so that a rank which holds the same needs no other rank's.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from prefect_finetune.engine.networks import is_within, towers_of
from prefect_finetune.engine.strategy.replicated import WEIGHT, Shard, Strategy
from prefect_finetune.keys import digest
from prefect_finetune.spec.records import EpochRecord, StepRecord

_FILE_BYTES = 2**28
"""A rank holds about this much of a checkpoint at a time."""


class Position(BaseModel):
    steps: list[StepRecord] = []
    epochs: list[EpochRecord] = []
    best_step: int | None = None
    """With keep=best, the best so far. Its checkpoint stays until training ends."""
    seconds: float = 0.0
    scaler: dict[str, Any] | None = None
    """fp16's loss scale."""


class TrainingState:
    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.position = Position()
        stored = strategy.network.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in strategy.network.named_buffers() if name in stored}
        # A tied weight may have been saved under any of its names.
        first = {id(parameter): name for name, parameter in strategy.parameters.items()}
        everyone = strategy.network.named_parameters(remove_duplicate=False)
        self._names = {name: first[id(parameter)] for name, parameter in everyone if id(parameter) in first}

    @property
    def done(self) -> int:
        return len(self.position.steps)

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        """All that an exported model needs from training. Every rank must go through them."""
        return chain(self.strategy.weights(), self._buffers.items())

    def _own_part(self) -> Iterator[Shard]:
        replica, replicas = self.strategy.replica
        for shard in self.strategy.shards():
            size = math.ceil(len(shard.values) / replicas)  # ranks that hold the same divide the writing
            skipped = size * replica
            values = shard.values[skipped:][:size]
            if len(values):
                yield shard._replace(start=shard.start + skipped, values=values)

    def holding(self) -> str:
        """A digest of which values this rank holds."""
        runs = [(each.name, each.start, len(each.values)) for each in self.strategy.shards() if each.part == WEIGHT]
        return digest(runs)[:16]

    def write(self, folder: Path) -> None:
        """Write this rank's files. It waits for no other rank."""
        folder.mkdir(exist_ok=True)
        rank = self.strategy.accelerator.process_index
        _, replicas = self.strategy.replica
        ending = f"-{self.holding()}" if replicas == 1 else ""
        files = (folder / f"rank-{rank}-{number}{ending}.safetensors" for number in count())
        held = {}
        size = 0
        for name, part, start, values in self._own_part():
            held[f"{name}:{part}:{start}"] = values.to("cpu", copy=True)
            size = size + values.nbytes
            if size >= _FILE_BYTES:
                save_file(held, next(files))
                held = {}
                size = 0
        save_file(held, next(files))
        if self.strategy.accelerator.is_main_process:
            buffers = {name: buffer.flatten().to("cpu", copy=True) for name, buffer in self._buffers.items()}
            save_file(buffers, folder / "buffers.safetensors")
            self.position.scaler = self.strategy.loss_scale()
            (folder / "position.json").write_text(self.position.model_dump_json())

    def _stored_in(self, file: Path) -> Iterator[Shard]:
        """The file is mapped, so only the values that are copied from it are read."""
        towers = towers_of(self.strategy.network)
        for key, tensor in load_file(file).items():
            name, part, start = [*key.split(":"), "", ""][:3]
            if name in self._buffers:
                yield Shard(name, part, 0, tensor)
            elif not is_within(name, towers):  # version 0.3.0 saved those too
                yield Shard(self._names[name], part, int(start or 0), tensor.view(-1))

    def read(self, folder: Path) -> None:
        """Every rank must call this."""
        stored_files = [file.name for file in folder.glob("*.safetensors")]
        files = [folder / name for name in files_needed(stored_files, [self.holding()])]
        with self.strategy.restoring({each.name for file in files for each in self._stored_in(file) if each.part}):
            held = {(shard.name, shard.part): shard for shard in self.strategy.shards()}
            for stored in chain.from_iterable(map(self._stored_in, files)):
                buffer = self._buffers.get(stored.name)
                if buffer is None:
                    _copy_overlap(stored, held[stored.name, stored.part])
                else:
                    buffer.copy_(stored.values.view_as(buffer))
        self.position = Position.model_validate_json((folder / "position.json").read_bytes())
        if self.position.scaler:
            self.strategy.restore_loss_scale(self.position.scaler)


def files_needed(names: list[str], holdings: list[str]) -> list[str]:
    """Return those of a checkpoint's files that ranks with these holdings must read."""
    of_each = [[name for name in names if name.endswith(f"-{holding}.safetensors")] for holding in holdings]
    if not all(of_each):
        return names
    return [name for name in names if not name.startswith("rank-") or any(name in own for own in of_each)]


def _copy_overlap(source: Shard, target: Shard) -> None:
    start = max(source.start, target.start)
    old = target.values[start - target.start :]
    new = source.values[start - source.start :]
    size = min(len(old), len(new))
    old[:size].copy_(new[:size])
