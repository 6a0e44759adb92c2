"""One place for datasets, models, scores, checkpoints and results: a folder or an S3 prefix."""

from pathlib import Path

from prefect_finetune.store.access import AwsAccess
from prefect_finetune.store.artifacts import Artifact, Store
from prefect_finetune.store.folder import FolderBackend
from prefect_finetune.store.s3 import S3Backend

__all__ = ["Artifact", "AwsAccess", "S3Backend", "Store", "open_store"]


def open_store(uri: str, access: AwsAccess | None = None) -> Store:
    if uri.startswith("s3://"):
        return Store(S3Backend(uri, access or AwsAccess.from_environment()))
    return Store(FolderBackend(Path(uri)))
