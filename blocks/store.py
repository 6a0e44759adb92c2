"""The store as a block, which is also where Prefect keeps the results of these flows."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from anyio.to_thread import run_sync
from prefect.filesystems import WritableFileSystem
from prefect.serializers import JSONSerializer
from prefect.settings import get_current_settings
from prefect.utilities.asyncutils import sync_compatible
from prefect_aws import AwsCredentials, MinIOCredentials, S3Bucket
from pydantic import Field, model_validator

from prefect_finetune.blocks.documents import DEFAULT_NAME, find, save, without_empty_blocks
from prefect_finetune.errors import InputError, StoreError
from prefect_finetune.keys import digest
from prefect_finetune.settings import PREFIX, current_settings
from prefect_finetune.store import Store, open_store
from prefect_finetune.store.access import AwsAccess

# Without a decoder, a record cannot name a class for Prefect to import and build.
PLAIN_JSON = JSONSerializer[object](object_encoder="pydantic_core.to_jsonable_python", object_decoder=None)


class FinetuneStore(WritableFileSystem):
    """prefect-finetune keeps its datasets, models, scores, checkpoints and results here.

    Runs use the block named `default`, unless the `store` setting names another place.
    """

    _block_type_name = "Finetune Store"
    _block_type_slug = "finetune-store"

    folder: str | None = Field(
        default=None,
        description="Give a folder's absolute path. Without a folder or a bucket, the store is in the Prefect home.",
    )
    bucket: S3Bucket | None = Field(
        default=None, title="Bucket", description="Use this S3 bucket in place of a folder."
    )

    @model_validator(mode="before")
    @classmethod
    def _as_the_form_means_it(cls, values: Any) -> Any:
        return without_empty_blocks(values, "bucket")

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.folder and self.bucket:
            raise ValueError("a store is a folder or a bucket; clear one of them")
        if self.folder and not Path(self.folder).expanduser().is_absolute():
            raise ValueError("the folder must be an absolute path")
        return self

    @classmethod
    def at(cls, location: str) -> Self:
        if match := re.fullmatch(r"s3://([\w.-]+)(?:/(.*))?", location):
            return cls(bucket=S3Bucket(bucket_name=match[1], bucket_folder=(match[2] or "").strip("/")))
        if ":/" in location:
            raise InputError(f'{PREFIX}STORE: "{location}" is not a store. Give a folder or s3://bucket/prefix.')
        return cls(folder=str(current_settings().path(location)))

    @classmethod
    def in_home(cls) -> Self:
        # Spelled out, because a container's Prefect home is another folder.
        return cls(folder=cls().uri)

    @classmethod
    def from_setting(cls) -> Self | None:
        location = current_settings().store
        return cls.at(location) if location else None

    @classmethod
    def current(cls) -> Self:
        """The store that runs use, as a saved block, so that other machines and Prefect can refer to it."""
        wanted = cls.from_setting()
        default = find(cls, DEFAULT_NAME)
        if default and (wanted is None or wanted.uri == default.uri):
            return default
        if wanted is None:
            return save(cls.in_home(), DEFAULT_NAME)
        name = f"at-{digest(wanted.uri)[:12]}"
        block = find(cls, name)
        return block if block and block.uri == wanted.uri else save(wanted, name)

    @classmethod
    def named(cls, name: str) -> Self:
        if block := find(cls, name):
            return block
        raise StoreError(f'The finetune-store block "{name}" has been deleted. Start the run again.')

    @property
    def uri(self) -> str:
        if self.bucket:
            return f"s3://{self.bucket.bucket_name}/{self.bucket.bucket_folder.strip('/')}".rstrip("/")
        return str(Path(self.folder or get_current_settings().home / "finetune").expanduser().resolve())

    @property
    def access(self) -> AwsAccess:
        return aws_access(self.bucket.credentials) if self.bucket else AwsAccess()

    @cached_property
    def opened(self) -> Store:
        return open_store(self.uri, self.access)

    @sync_compatible
    async def read_path(self, path: str) -> bytes:
        content = await run_sync(self.opened.backend.read, self._result_path(path))
        if content is None:
            raise ValueError(f"There is no result {path} in {self.uri}.")
        # Prefect decodes a record as the record itself says, so a planted one could have it unpickled.
        try:
            serializer = json.loads(content)["metadata"]["serializer"]
        except (ValueError, KeyError, TypeError):
            serializer = None
        if serializer != PLAIN_JSON.model_dump():
            raise StoreError(f"The result {path} in {self.uri} is not plain JSON, so it was not read.")
        return content

    @sync_compatible
    async def write_path(self, path: str, content: bytes) -> None:
        await run_sync(self.opened.backend.write, self._result_path(path), content)

    @staticmethod
    def _result_path(path: str) -> str:
        if ".." in Path(path).parts:
            raise ValueError(f"{path} leads outside the store.")
        return f"results/{path.lstrip('/')}"


def aws_access(credentials: AwsCredentials | MinIOCredentials) -> AwsAccess:
    """prefect-aws's credentials as plain values, which the engine can use without Prefect."""
    client = credentials.aws_client_parameters.model_dump(mode="json", exclude_defaults=True)
    config = client.pop("config", None) or {}
    if certificates := client.pop("verify_cert_path", None):
        client["verify"] = certificates
    if isinstance(credentials, MinIOCredentials):
        session = {
            "aws_access_key_id": credentials.minio_root_user,
            "aws_secret_access_key": credentials.minio_root_password.get_secret_value(),
            "region_name": credentials.region_name,
        }
        return AwsAccess(session={k: v for k, v in session.items() if v}, client=client, config=config)
    secret = credentials.aws_secret_access_key
    session = credentials.model_dump(include={"aws_access_key_id", "aws_session_token", "profile_name", "region_name"})
    session["aws_secret_access_key"] = secret.get_secret_value() if secret else None
    return AwsAccess(
        session={k: v for k, v in session.items() if v},
        client=client,
        config=config,
        role_arn=credentials.assume_role_arn,
        role_arguments=credentials.assume_role_kwargs.get_params_override(),
    )
