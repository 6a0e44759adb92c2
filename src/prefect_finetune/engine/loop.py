"""The training loop. The number of ranks changes who computes a row, and nothing else."""

import gc
import math
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from prefect_finetune.engine.batches import Indices, Schedule
from prefect_finetune.engine.objective import Objective, Term
from prefect_finetune.engine.saving import Checkpointer
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.state import TrainingState
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import Readout, send
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.engine.trackers import Trackers
from prefect_finetune.errors import Diverged, Interrupted, NonFiniteLoss, is_out_of_memory
from prefect_finetune.formatting import counted, describe_figures
from prefect_finetune.spec.jobs import Fallbacks, Note, Progress, TrainJob
from prefect_finetune.spec.records import (
    SET_ASIDE,
    EpochRecord,
    StepRecord,
    best_step,
    divergence,
    is_mostly_skipped,
    skipped_steps,
)
from prefect_finetune.spec.references import Figures

NON_FINITE_PATIENCE = 3
OVERFLOW_PATIENCE = 15
"""fp16's loss scale starts at 2**16 and is halved by each overflow, so after this many no scale will do."""
STEPS_AHEAD = {"cpu": 0, "cuda": 1}
"""A step's numbers are read after the next step has been queued, so a GPU never waits for the host."""


@dataclass
class Loop:
    job: TrainJob
    session: Session
    strategy: Strategy
    model: Objective[Any]
    state: TrainingState
    schedule: Schedule
    train: Tokens
    validation: dict[str, Tokens]
    set_aside: Indices
    """Rows of `train` that are not trained on. If there are any, they are scored in place of `validation`."""
    checkpointer: Checkpointer
    trackers: Trackers
    _failures: int = 0
    _durations: deque[float] = field(default_factory=lambda: deque(maxlen=50))
    _mark: float = 0
    """When the time that counts as training last began."""

    @property
    def accelerator(self) -> Accelerator:
        return self.strategy.accelerator

    @property
    def last_step(self) -> int:
        """The step at which this job ends or pauses."""
        return self.schedule.step_at(self.job.pause_at or 1)

    @property
    def reason_to_stop(self) -> str | None:
        position = self.state.position
        patience = self.job.recipe.patience
        if patience and sum(each.step > (position.best_step or 0) for each in position.epochs) >= patience:
            return "the score had stopped improving"
        return self.model.reason_to_stop(position.steps, self.schedule.steps)

    def run(self) -> None:
        records: list[StepRecord | EpochRecord] = [*self.state.position.steps, *self.state.position.epochs]
        for record in sorted(records, key=lambda each: each.step):
            self.trackers.log(record)
        try:
            self._evaluate_if_due()
            self._take_steps()
            if self.job.pause_at:
                self.checkpointer.save()
        finally:
            self.checkpointer.finish()

    def _take_steps(self) -> None:
        total = self.schedule.steps
        every = self.job.checkpointing
        self._mark = time.monotonic()
        unread: deque[Readout] = deque()
        for step in range(self.state.done + 1, self.last_step + 1):
            if self.reason_to_stop:
                return
            numbered = bool(every.checkpoint_steps) and step % (every.checkpoint_steps or 1) == 0
            timed = not every.checkpoint_steps and self.checkpointer.is_due(every.checkpoint_seconds)
            terms, figures = self.model.step(self.strategy, self.train, self.schedule, step - 1)
            unread.append(self._step(step - 1, terms, save=numbered or timed))
            save = stop = False
            # A step that has figures has waited for the device already, so nothing is gained by reading it later.
            pausing = numbered or figures or self.schedule.evaluates_after(step) or step == self.last_step
            while len(unread) > (0 if pausing or save or stop else STEPS_AHEAD[self.strategy.device.type]):
                loss, wants_save, wants_stop, grad_norm = unread.popleft().wait()
                save = save or wants_save > 0
                stop = stop or wants_stop > 0
                self._record(loss, grad_norm, figures)
            if unread:
                continue
            if stop or (save and step < total):
                self.checkpointer.save()
                self.trackers.keep()
            if stop:
                self.checkpointer.finish()
                self.accelerator.wait_for_everyone()  # one rank's exit would end the others, upload and all
                raise Interrupted(f"Stopped after step {step} of {total}. Run it again to resume there.")
            self._evaluate_if_due()
            self._mark = time.monotonic()

    def _step(self, step: int, terms: list[Term], save: bool) -> Readout:
        """The loss, the ranks that want to save, those that want to stop, and the gradient's norm."""
        local_loss = self._accumulate_within_memory(step, terms)
        # Clocks and signals differ between ranks, so their votes are summed with the loss.
        votes = send(np.array([save, self.session.stop_requested], dtype=np.float32), self.strategy.device)
        sums = self.accelerator.reduce(torch.cat([local_loss, votes]), "sum")
        return Readout(torch.cat([sums, self.strategy.update(self.schedule.lr(step), sums[0])[None]]))

    def _record(self, loss: float, grad_norm: float, figures: Figures) -> None:
        state = self.state
        total = self.schedule.steps
        now = time.monotonic()
        lr = self.schedule.lr(state.done)
        record = StepRecord(
            step=state.done + 1, lr=lr, loss=_finite(loss), grad_norm=_finite(grad_norm), figures=figures
        )
        state.position.steps.append(record)
        self._durations.append(now - self._mark)
        state.position.seconds = state.position.seconds + self._durations[-1]
        self._mark = now
        speed = len(self._durations) / sum(self._durations)
        shown = ({"loss": record.loss} if self.model.loss_shows_progress else {}) | figures
        self.session.report(Progress(unit="step", done=state.done, total=total, per_second=speed, figures=shown))
        self.trackers.log(record)
        self.checkpointer.finish(wait=False)

        # In fp16 an overflowing gradient is routine: the scaler skips that step and lowers its scale.
        is_scaled = self.strategy.dtype == torch.float16
        sound = math.isfinite(loss) and (math.isfinite(grad_norm) or is_scaled)
        self._failures = 0 if sound else self._failures + 1
        if self._failures >= NON_FINITE_PATIENCE or (self._failures and state.done == total):
            raise self._diverged()
        if self._failures:
            self.session.warn(f"Step {state.done} gave a non-finite loss or gradient and was skipped.")
        if skipped_steps(state.position.steps[-OVERFLOW_PATIENCE:]) == OVERFLOW_PATIENCE:
            raise self._untrained(f"{OVERFLOW_PATIENCE} steps in a row, up to step {state.done},")

    def require_trained(self, steps: int) -> int:
        """Return how many of the first steps were skipped. Refuse a model that missed most of them, or diverged."""
        taken = self.state.position.steps[:steps]
        rise = divergence(taken, self.model.squares_errors) if self.model.loss_shows_progress else None
        if rise:
            raise Diverged(
                f"Training diverged: {rise}, so no model was stored. Lower lr (it is {self.job.recipe.lr:g})."
            )
        skipped = skipped_steps(taken)
        if is_mostly_skipped(skipped, steps):
            raise self._untrained(f"{skipped} of {counted(steps, 'step')}")
        return skipped

    def _untrained(self, steps: str) -> NonFiniteLoss:
        return NonFiniteLoss(
            f"In {self.strategy.layout.precision}, {steps} overflowed and had to be skipped, so no model was stored. "
            "Set precision=fp32, or bf16 on a GPU that has it."
        )

    def _accumulate_within_memory(self, step: int, terms: list[Term]) -> torch.Tensor:
        while True:
            try:
                return self._accumulate(step, terms)
            except (MemoryError, RuntimeError) as error:
                others_wait = self.model.couples_rows and self.accelerator.num_processes > 1
                if others_wait or not (is_out_of_memory(error) and self.strategy.fall_back()):
                    raise
            gc.collect()  # only now has the error let go of the failed pass's tensors
            torch.cuda.empty_cache()
            message = f"Memory ran out in step {step + 1}, which is taken again with: {self.strategy.layout}."
            self.session.send(Note(message=message, level="warning"))
            self.session.send(Fallbacks(layouts=self.strategy.fallbacks))

    def _accumulate(self, step: int, terms: list[Term]) -> torch.Tensor:
        """Leave the global batch's mean gradient on every rank. Returns this rank's part of the mean loss: [1]."""
        strategy = self.strategy
        model = self.model
        weights: list[float] = []
        passes = []
        for rows, sequences, weight in terms:
            groups = None if model.padded else rows.groups
            own = strategy.share_of(sequences, rows.lengths, model.padded, training=True, groups=groups)
            weights += (weight * counts for _, counts in own)
            passes.append(model.step_losses(strategy, rows, sequences, own))

        if not strategy.network.training or not strategy.module.training:  # setting it visits every module
            strategy.module.train()
        torch.manual_seed(self.schedule.dropout_seed(step, self.accelerator.process_index))
        total = torch.zeros(1, device=strategy.device)
        losses = chain.from_iterable(passes)
        for call, weight in enumerate(weights, start=1):
            with strategy.accumulating(last=call == len(weights)):
                loss = next(losses) * weight
                strategy.backward(loss / model.scale**2)
            total += loss.detach()
        return total

    def _diverged(self) -> NonFiniteLoss:
        return NonFiniteLoss(
            f"The loss is not finite (NaN or infinite) at step {self.state.done}, so no model was stored. "
            f"Lower lr (it is {self.job.recipe.lr:g}), or set precision=fp32."
        )

    def score(self, rows: Tokens, some: Indices | None = None) -> Figures:
        figures = self.model.score(self.strategy, rows, np.arange(len(rows)) if some is None else some)
        if figures is None:
            raise self._diverged()
        return figures

    def _evaluate_if_due(self) -> None:
        done = self.state.done
        position = self.state.position
        if not self.schedule.evaluates_after(done) or (position.epochs and position.epochs[-1].step == done):
            return
        if len(self.set_aside):
            scores = {SET_ASIDE: self.score(self.train, self.set_aside)}
        else:
            scores = {split: self.score(rows) for split, rows in self.validation.items()}
        epoch = round(done / self.schedule.steps_per_epoch, 2)
        for split, figures in scores.items():
            self.session.note(f"Epoch {epoch:g}, {split}: {describe_figures(figures)}")
        position.epochs.append(EpochRecord(step=done, epoch=epoch, scores=scores))
        self.trackers.log(position.epochs[-1])
        self.trackers.keep()
        if self.job.recipe.keeps_best:
            first = next(name for name in self.job.dataset.info.metrics if name in scores[SET_ASIDE])
            position.best_step = best_step(position.epochs, self.job.recipe.keep_metric or first)
            if position.best_step == done < self.schedule.steps:
                self.checkpointer.save()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
