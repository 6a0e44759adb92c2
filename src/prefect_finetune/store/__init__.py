"""One place for datasets, models, scores, checkpoints and results: a folder or an S3 prefix."""

from pathlib import Path
from typing import TYPE_CHECKING

from prefect_finetune.store.artifacts import Artifact, Store
from prefect_finetune.store.folder import FolderBackend

if TYPE_CHECKING:
    from prefect_finetune.store.access import AwsAccess

__all__ = ["Artifact", "Store", "open_store"]


def open_store(uri: str, access: "AwsAccess | None" = None) -> Store:
    if not uri.startswith("s3://"):
        return Store(FolderBackend(Path(uri)))
    # These need boto3, and the self-test runs where that is not installed.
    from prefect_finetune.store.access import AwsAccess
    from prefect_finetune.store.s3 import S3Backend

    return Store(S3Backend(uri, access or AwsAccess.from_environment()))
