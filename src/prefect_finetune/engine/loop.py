"""The training loop. The number of ranks changes who computes a row, and nothing else."""

import math
import shutil
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from prefect_finetune.engine.batches import Schedule
from prefect_finetune.engine.model import Model
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.state import TrainingState
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import sum_over_ranks
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.engine.trackers import Trackers
from prefect_finetune.errors import Interrupted, NonFiniteLoss
from prefect_finetune.spec.jobs import Progress, TrainJob
from prefect_finetune.spec.references import EpochRecord, StepRecord, describe_figures
from prefect_finetune.store.checkpoints import Checkpoints

NON_FINITE_PATIENCE = 3


@dataclass
class Loop:
    job: TrainJob
    session: Session
    strategy: Strategy
    model: Model[Any]
    state: TrainingState
    schedule: Schedule
    train: Tokens
    validation: dict[str, Tokens]
    checkpoints: Checkpoints
    trackers: Trackers

    @property
    def accelerator(self) -> Accelerator:
        return self.strategy.accelerator

    def run(self) -> None:
        state, every = self.state, self.job.checkpointing
        saved_at, failures = time.monotonic(), 0
        durations: deque[float] = deque(maxlen=50)
        self._evaluate_if_due()
        while state.done < self.schedule.steps:
            started = time.monotonic()
            if every.checkpoint_steps:
                due = (state.done + 1) % every.checkpoint_steps == 0
            else:
                due = started - saved_at >= every.checkpoint_seconds
            lr = self.schedule.lr(state.done)
            local_loss = self._accumulate(state.done)
            # Clocks and signals differ between ranks, so wishes to save or stop are summed with the loss.
            wishes = local_loss.new_tensor([due, self.session.stop_requested])
            loss, save, stop = sum_over_ranks(self.accelerator, torch.cat([local_loss, wishes])).tolist()
            grad_norm, sound = self.strategy.update(lr, loss)

            record = StepRecord(step=state.done + 1, lr=lr, loss=_finite(loss), grad_norm=_finite(grad_norm))
            state.position.steps.append(record)
            self.trackers.log(record)
            durations.append(time.monotonic() - started)
            state.position.seconds += durations[-1]
            speed, total = len(durations) / sum(durations), self.schedule.steps
            self.session.report(Progress(unit="step", done=state.done, total=total, per_second=speed, loss=record.loss))

            failures = 0 if sound else failures + 1
            if failures >= NON_FINITE_PATIENCE or (failures and state.done == total):
                raise self._diverged()
            if failures:
                self.session.warn(f"Step {state.done} gave a non-finite loss or gradient and was skipped.")
            if stop or (save and state.done < total):
                self._save()
                saved_at = time.monotonic()
            if stop:
                raise Interrupted(f"Stopped after step {state.done} of {total}. Run it again to resume there.")
            self._evaluate_if_due()

    def _accumulate(self, step: int) -> torch.Tensor:
        """Leave the global batch's mean gradient on every rank. Returns this rank's part of the mean loss: [1]."""
        strategy, model, batch = self.strategy, self.model, self.schedule.batch(step)
        global_targets = model.targets(self.train, batch)
        own = strategy.share_of(batch, self.train.lengths, model.padded, training=True)

        strategy.module.train()
        torch.manual_seed(self.schedule.dropout_seed(step, self.accelerator.process_index))
        total = torch.zeros(1, device=strategy.device)
        for call, (rows, counts) in enumerate(own, start=1):
            with strategy.accumulating(last=call == len(own)):
                with strategy.autocast():
                    loss = model.loss(strategy.module, self.train, rows, strategy.device) * (counts / global_targets)
                strategy.backward(loss / model.scale**2)
            total += loss.detach()
        return total

    def _diverged(self) -> NonFiniteLoss:
        return NonFiniteLoss(
            f"The loss is not finite (NaN or infinite) at step {self.state.done}, so no model was stored. "
            f"Lower lr (it is {self.job.recipe.lr:g}), or set precision=fp32."
        )

    def _evaluate_if_due(self) -> None:
        done, epochs = self.state.done, self.state.position.epochs
        if not self.schedule.ends_epoch(done) or (epochs and epochs[-1].step == done):
            return
        epoch, scores = round(done / self.schedule.steps_per_epoch, 2), {}
        for split, rows in self.validation.items():
            if (figures := self.model.score(self.strategy, rows, self.session.folder)) is None:
                raise self._diverged()
            scores[split] = figures
            self.session.note(f"Epoch {epoch:g}, {split}: {describe_figures(scores[split])}")
        epochs.append(EpochRecord(step=done, epoch=epoch, scores=scores))
        self.trackers.log(epochs[-1])
        self.trackers.keep()

    def _save(self) -> None:
        folder = self.session.folder / "saving"
        self.state.write(folder)
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.checkpoints.save(self.state.done, folder)
            shutil.rmtree(folder)
        self.accelerator.wait_for_everyone()
        self.trackers.keep()
        self.session.note(f"Saved a checkpoint at step {self.state.done}.")

    def resume(self) -> int | None:
        """Continue from the newest whole checkpoint, if there is one, and return its step."""
        folder, step = self.session.folder / "resuming", None
        if fetches := self.accelerator.is_local_main_process:
            step = self.checkpoints.fetch_newest(folder, self.session.warn)
        step, *others = set(gather_object([step] * fetches))
        if others:
            raise Interrupted("The nodes found different checkpoints in the store. Run it again.")
        if step:
            self.state.read(folder)
            records: list[StepRecord | EpochRecord] = [*self.state.position.steps, *self.state.position.epochs]
            for record in sorted(records, key=lambda each: each.step):
                self.trackers.log(record)
            self.session.note(f"Resuming from the checkpoint of step {step}.")
        self.accelerator.wait_for_everyone()
        if fetches:
            shutil.rmtree(folder, ignore_errors=True)
        return int(step) if step else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
