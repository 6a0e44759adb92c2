"""Checkpoints: training waits while each rank writes its part to disk, and goes on while the parts are uploaded."""

import shutil
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object

from prefect_finetune.engine.session import Session
from prefect_finetune.engine.state import TrainingState, files_needed
from prefect_finetune.engine.strategy.ranks import COLLECTIVE_TIMEOUT
from prefect_finetune.errors import Interrupted
from prefect_finetune.formatting import describe_seconds
from prefect_finetune.spec.compute import Checkpointing
from prefect_finetune.spec.jobs import SaveTime
from prefect_finetune.store.checkpoints import Checkpoints, step_of

_SHARE_OF_TIME = 0.05
"""The most that training waits for checkpoints on the default timer."""
_FETCHES = 3
"""The store keeps two checkpoints, and each may be damaged."""


@cache
def _upload_group() -> Any:
    """The uploading threads need a group of their own, since training uses the first one meanwhile."""
    return torch.distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


class Checkpointer:
    """Every rank must make one, and call `save` and `resume`."""

    def __init__(self, state: TrainingState, checkpoints: Checkpoints, session: Session) -> None:
        self.state = state
        self.checkpoints = checkpoints
        self.session = session
        self._accelerator = state.strategy.accelerator
        self._group = _upload_group() if self._accelerator.num_processes > 1 else None
        (checkpoints.writer,) = broadcast_object_list([checkpoints.writer])
        self._thread = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._write_seconds = 0.0
        self._saved_step = 0
        self._best_steps: deque[int | None] = deque(maxlen=2)
        """Those that the two newest checkpoints would go back to."""

    def is_due(self, seconds: float) -> bool:
        """Whether the timer has run out. The default one is stretched where saving is slow; a chosen one is kept."""
        elapsed = time.monotonic() - self._saved_at
        if seconds != Checkpointing.model_fields["checkpoint_seconds"].default:
            return elapsed >= seconds
        return not self._upload and elapsed >= max(seconds, self._write_seconds / _SHARE_OF_TIME)

    def save(self) -> None:
        """Save the step that was just taken, unless that has been done."""
        if self._saved_step == self.state.done:
            return
        self.finish()  # so the disk holds one checkpoint at most
        began = time.monotonic()
        self._saved_step = self.state.done
        self._best_steps.append(self.state.position.best_step)
        folder = self.session.folder / f"saving-{self.session.rank}"
        self.state.write(folder)
        self._saved_at = time.monotonic()
        self._upload = self._thread.submit(self._publish, self.state.done, folder, began)

    def _publish(self, step: int, folder: Path, began: float) -> None:
        own = (self.checkpoints.upload(step, folder), self._saved_at - began)
        reports = [own] * self._accelerator.num_processes
        shutil.rmtree(folder)
        if self._group:
            torch.distributed.all_gather_object(reports, own, self._group)
        if self._accelerator.is_main_process:
            entries = {name: entry for files, _ in reports for name, entry in files.items()}
            self.checkpoints.commit(step, entries, keep=self._best_steps)
        self._write_seconds = max(each for _, each in reports)
        seconds = time.monotonic() - began
        self.session.report(SaveTime(seconds=seconds))
        self.session.note(
            f"Saved a checkpoint at step {step}. It took {describe_seconds(seconds)}, "
            f"of which training waited {describe_seconds(self._write_seconds)}."
        )

    def finish(self, wait: bool = True) -> None:
        """Raise what went wrong in the upload, if it has ended."""
        upload = self._upload
        if upload and (wait or upload.done()):
            self._upload = None
            upload.result()

    def _fetch(self, folder: Path, wanted: int | None) -> str | None:
        """Bring each node the files that its ranks need of one checkpoint, and return its name."""
        fetches = self._accelerator.is_local_main_process
        node = self.session.rank - self.session.local_rank
        holdings = [holding for place, holding in gather_object([(node, self.state.holding())]) if place == node]
        choose = partial(files_needed, holdings=holdings)
        for _ in range(_FETCHES):
            own = [self.checkpoints.fetch_newest(folder, self.session.warn, wanted, choose)] if fetches else []
            name, *others = set(gather_object(own))
            if not others:
                return str(name) if name else None
            # A node has found one of its own files damaged. It has marked that, so the others now pass over it too.
            if fetches:
                shutil.rmtree(folder, ignore_errors=True)
        raise Interrupted("The nodes found different checkpoints in the store. Run it again.")

    def _restore(self, wanted: int | None) -> int | None:
        folder = self.session.folder / "resuming"
        self._accelerator.wait_for_everyone()  # for the first rank to list the last upload
        name = self._fetch(folder, wanted)
        if name:
            self.state.read(folder)
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_local_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        return step_of(name) if name else None

    def resume(self) -> int | None:
        """Continue from the newest whole checkpoint, if there is one, and return its step."""
        if step := self._restore(None):
            self.session.note(f"Resuming from the checkpoint of step {step}.")
            self._best_steps.append(self.state.position.best_step)
        self._saved_at = time.monotonic()
        self._saved_step = step or 0
        return step

    def go_back_to(self, step: int) -> bool:
        """Take an earlier step's weights, and keep the history since. Returns whether its checkpoint was there."""
        position = self.state.position
        found = self._restore(step)
        self.state.position = position
        return bool(found)
