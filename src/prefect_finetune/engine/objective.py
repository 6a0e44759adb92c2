"""What the loop needs from a network and its loss, whatever the kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake

from prefect_finetune.engine import lora
from prefect_finetune.engine.batches import Indices, Schedule
from prefect_finetune.engine.fast.dropout import use_fast_dropout
from prefect_finetune.engine.fast.kernels import runs_triton, use_fused_kernels
from prefect_finetune.engine.fast.products import use_fast_products
from prefect_finetune.engine.fast.states import start_packing
from prefect_finetune.engine.networks import reads_padding
from prefect_finetune.engine.session import Advance, Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.spec.records import StepRecord
from prefect_finetune.spec.references import Figures, ModelSource

if TYPE_CHECKING:
    from prefect_finetune.engine.inputs import Inputs

R = TypeVar("R", bound=Tokens)
Share = list[tuple[Indices, bool]]


class Term(NamedTuple):
    """Of a step's loss: the summed loss of some sequences, times a weight."""

    rows: Tokens
    sequences: Indices
    weight: float


class Step(NamedTuple):
    terms: list[Term]
    figures: Figures
    """Of the samples that the model has written for it, if any."""


def speed_up_on_cpu(network: Any, strategy: Strategy) -> None:
    """This suits packed and padded rows alike."""
    if strategy.device.type == "cpu" and not is_fake(next(network.parameters())):
        use_fast_dropout(network)
        use_fast_products(network)


@dataclass(kw_only=True)
class Objective(ABC, Generic[R]):
    needs_reference: ClassVar[bool] = False
    couples_rows: ClassVar[bool] = False
    """Whether a row's loss depends on the others of its step, so that ranks wait for each other within one."""
    loss_shows_progress: ClassVar[bool] = True

    network: Any
    tokenizer: Any
    max_length: int
    adapter: Any = None
    """peft's handle on the network, if that has an adapter."""
    padded: bool = True
    scale: float = 1.0
    """Of the data's units to the network's."""
    min_confidence: float | None = None
    """Below it, the model gives no answer. `export` stores it."""

    @property
    def squares_errors(self) -> bool:
        return False

    def before_training(self, inputs: "Inputs", strategy: Strategy, train: R, learned: Indices) -> None:
        """Use the network as it was loaded. `learned` are the rows to be trained on. Every rank must call this."""

    def enable_packing(self, strategy: Strategy, rows: Iterable[R], session: Session) -> None:
        """Take the fast path if the network allows. Call it on the devices, with the rows to come."""
        if not strategy.packs:
            return
        obstacle = self._start_packing(strategy, max((int(each.lengths.max(initial=1)) for each in rows), default=1))
        self.padded = obstacle is not None
        if reads_padding(self.network):
            session.warn("This model runs only rows of one length together, which is slower, because it reads padding.")
        elif obstacle:
            session.warn(f"This model gets padded batches, which are slower, because {obstacle}.")
        speed_up_on_cpu(self.network, strategy)
        if runs_triton(strategy.device) and not is_fake(next(self.network.parameters())):
            self._fuse_kernels(strategy, session)

    def _fuse_kernels(self, strategy: Strategy, session: Session) -> None:
        for name, obstacle in use_fused_kernels(self.network, strategy.device, strategy.dtype).items():
            session.note(
                f"{name} runs without Liger's kernel, because {obstacle}." if obstacle else f"{name} is fused."
            )

    def _start_packing(self, strategy: Strategy, longest: int) -> str | None:
        """Returns what stands in the way, if anything does. This one is for a network that runs by `token_states`."""
        return start_packing(self.network, strategy, longest)

    def row_outputs(self, strategy: Strategy, rows: R, advance: Advance) -> torch.Tensor:
        """Return a line for each row. With `needs_reference`, the untrained network's become `rows.reference`."""
        raise NotImplementedError

    def step(self, strategy: Strategy, rows: R, schedule: Schedule, number: int) -> Step:
        """Return what a step learns from, which is the same on every rank. Every rank must call this."""
        batch = rows.sequences(schedule.batch(number))
        return Step([Term(rows, batch, 1 / self.targets(rows, batch))], {})

    def reason_to_stop(self, steps: list[StepRecord], planned: int) -> str | None:
        """Say why further steps would teach nothing. If none has taught anything, raise that instead."""
        return None

    def targets(self, rows: R, batch: Indices) -> int:
        """How many terms the loss of these rows has."""
        return len(batch)

    @abstractmethod
    def loss(self, module: Any, rows: R, batch: Indices, device: torch.device) -> torch.Tensor:
        """The sum of those terms."""

    def step_losses(self, strategy: Strategy, rows: R, batch: Indices, own: Share) -> Iterator[torch.Tensor]:
        """Yield the loss of each of this rank's micro-batches of `batch`. Its backward pass comes before the next."""
        for micro_batch, _ in own:
            with strategy.autocast():
                loss = self.loss(strategy.module, rows, micro_batch, strategy.device)
            yield loss

    @abstractmethod
    def score(self, strategy: Strategy, rows: R, some: Indices) -> Figures | None:
        """The figures of `some` of a split's rows, during training. None if the outputs are not finite."""

    def calibrate(self, strategy: Strategy, rows: R, some: Indices, session: Session) -> None:
        """Fit how outputs become decisions, on rows that were not trained on. `export` stores the outcome."""

    def answers(self, strategy: Strategy, rows: R, some: Indices) -> Any:
        """Return an Arrow table of `label`, `prediction`, `confidence` and `is_right`, for a kind that has those."""
        raise NotImplementedError

    def export(self, folder: Path, base: ModelSource) -> None:
        """Write the model so that plain transformers, or peft, loads it."""
        if self.adapter:
            lora.save(self.adapter, folder, base)
        else:
            self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
