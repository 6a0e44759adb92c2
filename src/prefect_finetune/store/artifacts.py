"""Artifacts: files first, then a manifest of their sizes and checksums. Only the manifest proves one exists."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, field_validator

from prefect_finetune.errors import DamagedArtifact, FinetuneError, StoreError
from prefect_finetune.keys import NOTE_VERSIONS, digest, file_digest
from prefect_finetune.spec.manifests import (
    CheckpointDetails,
    DatasetDetails,
    EvaluationDetails,
    ExportDetails,
    ModelDetails,
    PredictionsDetails,
)
from prefect_finetune.spec.records import History
from prefect_finetune.spec.references import TRAINING_FILE, Record
from prefect_finetune.store.backend import Backend, stays_inside

FORMAT = 1
MANIFEST = "manifest.json"
ARTIFACT_PATH = re.compile(r"[a-z]+/[0-9a-f]+")
_DAMAGE_NOTE = ".damaged"
_FORMAT_RECORD = "finetune-store.json"
_DOWNLOADS = 4
"""Files at a time. Each comes in parts too, and is hashed while the others come."""
GC = "gc"
"""The name of gc's lock, and of its notice of what it is removing."""

ArtifactType = Literal[
    "dataset", "model", "base", "script", "encoding", "evaluation", "prediction", "export", "checkpoint"
]
ARTIFACT_FOLDERS = [f"{name}s" for name in get_args(ArtifactType) if name != "checkpoint"]
T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


class FileEntry(BaseModel):
    size: int
    sha256: str


class Manifest(Record):
    format: int = FORMAT
    type: ArtifactType = Field(alias="kind")
    id: str
    created: datetime
    files: dict[str, FileEntry]
    details: dict[str, Any]

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        for name in files:
            if not stays_inside(name):
                raise ValueError(f"{name} leads outside the artifact")
        return files


@dataclass(frozen=True)
class Artifact:
    """`as_model` and its like read the manifest's details, for an artifact of that type."""

    path: str
    uri: str
    manifest: Manifest

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def type(self) -> ArtifactType:
        return self.manifest.type

    @property
    def details(self) -> dict[str, Any]:
        """As they are stored."""
        return self.manifest.details

    @property
    def dataset_id(self) -> str | None:
        """Of the dataset that it was made from, if any."""
        return self.details.get("dataset")

    @cached_property
    def as_dataset(self) -> DatasetDetails:
        return DatasetDetails.model_validate(self.details)

    @cached_property
    def as_model(self) -> ModelDetails:
        return ModelDetails.model_validate(self.details)

    @cached_property
    def as_evaluation(self) -> EvaluationDetails:
        return EvaluationDetails.model_validate(self.details)

    @cached_property
    def as_predictions(self) -> PredictionsDetails:
        return PredictionsDetails.model_validate(self.details)

    @cached_property
    def as_export(self) -> ExportDetails:
        return ExportDetails.model_validate(self.details)

    @cached_property
    def as_checkpoint(self) -> CheckpointDetails:
        return CheckpointDetails.model_validate(self.details)


def content_id(artifact_type: ArtifactType, files: dict[str, FileEntry]) -> str:
    return digest([artifact_type, {name: entry.sha256 for name, entry in files.items()}])[:20]


def root_of(path: str) -> str:
    """The folder that is kept or removed as one: an artifact's, or that of all the checkpoints of a key."""
    return "/".join(path.split("/")[:2])


def entries_of(files: dict[str, Path]) -> dict[str, FileEntry]:
    return {name: FileEntry(size=file.stat().st_size, sha256=file_digest(file)) for name, file in sorted(files.items())}


def _encoded(record: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}, indent=1).encode()


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.uri = backend.uri
        self.in_use: set[str] = set()

    def require_known_format(self) -> None:
        """Each record has its own format too, but a later layout may keep its records elsewhere."""
        self.read_record(_FORMAT_RECORD)

    def read_record(self, path: str) -> dict[str, Any] | None:
        """A small JSON record, or None if it is missing or torn."""
        return self._decoded(path, self.backend.read(path))

    def read_as(self, path: str, model: type[M]) -> M | None:
        """A record whose loss would matter. None if it is missing, and an error if it is damaged."""
        content = self.backend.read(path)
        if content is None:
            return None
        try:
            return model.model_validate(self._decoded(path, content))
        except ValidationError:
            raise DamagedArtifact(f"{path} cannot be read") from None

    def _decoded(self, path: str, content: bytes | None) -> dict[str, Any] | None:
        try:
            record = json.loads(content or b"")
        except ValueError:
            return None
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            return None
        if record["format"] > FORMAT:
            raise StoreError(
                f"{self.uri}/{path} is in store format {record['format']}, and this version reads up to "
                f"{FORMAT}. Upgrade prefect-finetune."
            )
        return record

    def write_record(self, path: str, record: dict[str, Any]) -> None:
        self.backend.write(path, _encoded(record))

    def update_record(self, path: str, change: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
        """Change a record atomically, as `Backend.update` does. A record that is not there is empty."""

        def apply(content: bytes | None) -> bytes | None:
            changed = change(self._decoded(path, content) or {})
            return None if changed is None else _encoded(changed)

        self.backend.update(path, apply)

    def _use(self, path: str) -> None:
        """Keep gc away from an artifact, or wait until gc has removed it.

        This writes a stamp and then reads gc's notice. gc writes its notice and then reads the stamps.
        So at least one of the two sees the other.
        """
        path = root_of(path)
        if path in self.in_use:
            return
        with suppress(StoreError):  # a reader may have no write access
            self.backend.write(f"used/{path}", b"")
        notice = self.read_record(f"{GC}.json") or {}
        if path in notice.get("removing", ()):
            with self.backend.lock(GC, lambda: None):
                pass
        self.in_use.add(path)

    def peek(self, path: str) -> Artifact | None:
        """Read an artifact's manifest alone. This does not count as a use, so it does not keep the artifact from gc."""
        manifest = self._manifest(path)
        return Artifact(path, f"{self.uri}/{path}", manifest) if manifest else None

    def _manifest(self, path: str) -> Manifest | None:
        try:
            manifest = Manifest.model_validate(self.read_record(f"{path}/{MANIFEST}"))
        except ValidationError:
            return None
        return manifest if manifest.id == content_id(manifest.type, manifest.files) else None

    def publish(
        self,
        artifact_type: ArtifactType,
        files: dict[str, Path],
        details: Record | dict[str, Any],
        path: str | None = None,
    ) -> Artifact:
        """Store files, by default under an id made from their content.

        Publishing the same content again repairs the files and keeps the first manifest.
        """
        return self.publish_known(artifact_type, entries_of(files), files.items(), details, path)

    def publish_known(
        self,
        artifact_type: ArtifactType,
        entries: dict[str, FileEntry],
        files: Iterable[tuple[str, Path]],
        details: Record | dict[str, Any],
        path: str | None = None,
    ) -> Artifact:
        """Publish files whose checksums are known. `files` yields those that are not in the store yet, one by one."""
        artifact_id = content_id(artifact_type, entries)
        path = path or f"{artifact_type}s/{artifact_id}"
        self._use(path)
        try:
            for name, file in files:
                self.backend.upload(file, f"{path}/{name}")
            manifest = self._manifest(path)
            if manifest is None or manifest.files != entries:
                manifest = Manifest(
                    type=artifact_type,
                    id=artifact_id,
                    created=datetime.now(UTC),
                    files=entries,
                    details=details.model_dump() if isinstance(details, Record) else details,
                )
                self.write_record(f"{path}/{MANIFEST}", manifest.model_dump(mode="json"))
        except BaseException:
            with suppress(FinetuneError):
                if self.backend.read(f"{path}/{MANIFEST}") is None:
                    self.backend.delete(path)
                    self.backend.delete(f"used/{path}")
                    self.in_use.discard(path)
            raise
        self.backend.delete(f"{path}/{_DAMAGE_NOTE}")
        if artifact_type == "dataset" and self.read_record(_FORMAT_RECORD) is None:  # a store's first artifact is one
            self.write_record(_FORMAT_RECORD, {})
        return Artifact(path, f"{self.uri}/{path}", manifest)

    def load(self, path: str) -> Artifact:
        """The artifact at `path`, once its manifest and the sizes of its files are seen to agree."""
        self._use(path)
        return self._sized(path)

    def verify(self, path: str) -> Artifact:
        """Check every byte of an artifact where it is. This does not count as a use."""
        artifact = self._sized(path)
        for name, entry in artifact.manifest.files.items():
            if self.backend.checksum(f"{path}/{name}") != entry.sha256:
                self._mark_damaged(path, name)
                raise DamagedArtifact(f"{path}/{name} does not match its checksum")
        return artifact

    def _mark_damaged(self, path: str, name: str) -> None:
        """Sizes alone would keep calling it a hit. A reader without write access leaves no note."""
        with suppress(FinetuneError):
            self.backend.write(f"{path}/{_DAMAGE_NOTE}", name.encode())

    def _sized(self, path: str) -> Artifact:
        manifest = self._manifest(path)
        sizes = self.backend.sizes(path)
        if manifest is None:
            raise DamagedArtifact(f"{path} has no valid manifest" if sizes else f"{path} is no longer in the store")
        if _DAMAGE_NOTE in sizes:
            raise DamagedArtifact(f"{path} failed a checksum when it was last read")
        for name, entry in manifest.files.items():
            if name not in sizes:
                raise DamagedArtifact(f"{path} has lost {name}")
            if sizes[name] != entry.size:
                raise DamagedArtifact(f"{path} has {sizes[name]:,} of the {entry.size:,} bytes of {name}")
        return Artifact(path, f"{self.uri}/{path}", manifest)

    def fetch(self, artifact: Artifact, folder: Path, names: list[str] | None = None) -> Path:
        """Copy an artifact's files into `folder`, several at a time, and check their checksums."""
        wanted = artifact.manifest.files if names is None else names
        with ThreadPoolExecutor(_DOWNLOADS) as threads:
            list(threads.map(partial(self._fetch_file, artifact, folder), wanted))
        return folder

    def _fetch_file(self, artifact: Artifact, folder: Path, name: str) -> None:
        """A file gets its name only once it has been checked."""
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        unchecked = file.with_name(f".{file.name}.unchecked")
        try:
            checksum = self.backend.download(f"{artifact.path}/{name}", unchecked)
            is_sound = checksum == artifact.manifest.files[name].sha256
            if is_sound:
                unchecked.replace(file)
        except FileNotFoundError:
            raise DamagedArtifact(f"{artifact.uri} has lost {name}. Run again to rebuild it.") from None
        finally:
            unchecked.unlink(missing_ok=True)
        if not is_sound:
            self._mark_damaged(artifact.path, name)
            raise DamagedArtifact(
                f"{artifact.uri}/{name} does not match its checksum. "
                "Repeat the run that made it, and it will be rebuilt."
            )


def files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}


@contextmanager
def fetched(store: Store, artifact: Artifact, name: str) -> Iterator[Path]:
    """One file of an artifact, for as long as it is read."""
    with tempfile.TemporaryDirectory() as folder:
        yield store.fetch(artifact, Path(folder), [name]) / name


def read_json(store: Store, artifact: Artifact, name: str) -> Any:
    with fetched(store, artifact, name) as file:
        return json.loads(file.read_bytes())


def read_history(store: Store, model: Artifact) -> History:
    return History.model_validate(read_json(store, model, TRAINING_FILE)["history"])


def cached_note(
    store: Store,
    path: str,
    name: str,
    make: Callable[[], T],
    shape: Any = Any,
    write: bool = True,
    refresh: bool = False,
) -> T:
    """Return what follows from the artifact alone, worked out once by each version of its rules.

    `shape` is the value's type, unless that is plain JSON.
    """
    version = NOTE_VERSIONS[name.partition("-")[0]]
    file = f"notes/{path}/{name}.json"
    adapter = TypeAdapter[T](shape)
    record = None if refresh else store.read_record(file)
    if record and record.get("version", 1) == version:
        return adapter.validate_python(record["value"])
    value = make()
    if write:
        store.write_record(file, {"value": adapter.dump_python(value, exclude_unset=True), "version": version})
    return value
