"""Checkpoints live under the key of their work, so starting that work again resumes it."""

import shutil
import uuid
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from prefect_finetune.errors import DamagedArtifact
from prefect_finetune.spec.jobs import Key
from prefect_finetune.spec.manifests import CheckpointDetails
from prefect_finetune.store.artifacts import FileEntry, Store, entries_of, files_in


def step_of(name: str) -> int:
    return int(name.partition("-")[0])


class Checkpoints:
    def __init__(self, store: Store, key: Key) -> None:
        self.store = store
        self.root = f"checkpoints/{key.digest}"
        self.writer = uuid.uuid4().hex[:8]
        """In each folder's name, so that a job that outlives its lock cannot mix files with the next."""
        self._fallback: str | None = None

    def _names(self) -> list[str]:
        """List the checkpoints, oldest first, by their files: some S3 servers go on listing an emptied folder."""
        return sorted({path.partition("/")[0] for path in self.store.backend.sizes(self.root)})

    def _name(self, step: int) -> str:
        return f"{step:09d}-{self.writer}"

    def upload(self, step: int, folder: Path) -> dict[str, FileEntry]:
        """Move one rank's files to the store. They count for nothing until `commit` lists them."""
        files = files_in(folder)
        entries = entries_of(files)
        for name, file in files.items():
            self.store.backend.move_in(file, f"{self.root}/{self._name(step)}/{name}")
        return entries

    def commit(self, step: int, entries: dict[str, FileEntry], keep: Container[int | None] = ()) -> None:
        """Publish a checkpoint of all ranks' files. The last whole one and the steps in `keep` stay; older ones go."""
        name = self._name(step)
        self.store.publish_known("checkpoint", entries, (), CheckpointDetails(step=step), f"{self.root}/{name}")
        for other in self._names():
            if other < name and other != self._fallback and step_of(other) not in keep:
                self.store.backend.delete(f"{self.root}/{other}")
        self._fallback = name

    def fetch_newest(
        self,
        folder: Path,
        warn: Callable[[str], None],
        step: int | None = None,
        choose: Callable[[list[str]], list[str]] = list,
    ) -> str | None:
        """Copy the chosen files of the newest whole checkpoint, or that of `step`. Return its name, if there is one."""
        names = [name for name in self._names() if step in (None, step_of(name))]
        for name in reversed(names):
            try:
                checkpoint = self.store.load(f"{self.root}/{name}")
                self.store.fetch(checkpoint, folder, choose(list(checkpoint.manifest.files)))
            except DamagedArtifact as error:
                shutil.rmtree(folder, ignore_errors=True)  # an older one may have fewer files
                cause = str(error).partition(". ")[0]
                warn(f"The checkpoint of step {step_of(name)} is unusable ({cause}); falling back to what came before.")
                continue
            self._fallback = name
            return name
        return None

    def newest_step(self) -> int:
        """The step of the newest checkpoint whose files are all there, or 0."""
        for name in reversed(self._names()):
            with suppress(DamagedArtifact):
                return self.store.load(f"{self.root}/{name}").as_checkpoint.step
        return 0

    def clear(self) -> None:
        self.store.backend.delete(self.root)


class Shards(Checkpoints):
    """The finished runs of rows of a prediction. All are kept, and each one's step is the row where it ends."""

    @staticmethod
    def file_name(start: int) -> str:
        return f"{start:012d}.parquet"

    def add(self, start: int, end: int, file: Path) -> None:
        path = f"{self.root}/{start:012d}-{self.writer}"
        self.store.publish("checkpoint", {self.file_name(start): file}, CheckpointDetails(step=end), path)

    def fetch(self, folder: Path, warn: Callable[[str], None]) -> int:
        """Copy the whole shards that follow each other from the first row, and return the row where they end."""
        done = 0
        for name in self._names():
            if step_of(name) == done:
                try:
                    shard = self.store.load(f"{self.root}/{name}")
                    self.store.fetch(shard, folder)
                    done = shard.as_checkpoint.step
                    continue
                except DamagedArtifact:
                    warn(f"The shard after row {done:,} is unusable, so the work goes on from there.")
            self.store.backend.delete(f"{self.root}/{name}")
        return done
