"""A store under an S3 prefix, on plain boto3."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from prefect_finetune.errors import StoreError, naming_full_disks
from prefect_finetune.store.access import AWS_ERRORS, AwsAccess, error_code
from prefect_finetune.store.backend import Backend, Entry, HashingWriter, inside
from prefect_finetune.store.lease import Lease

# About five minutes: waiting costs less than losing the work since the last checkpoint.
_TRIES_IN_AN_OUTAGE = 35

# Larger parts and reads than boto3's, since each costs time in Python. At most 64 reads wait for the disk.
# On some GPU machines boto3 would switch to its CRT client, which ignores these settings and our retries.
_TRANSFER = TransferConfig(
    multipart_chunksize=2**25, io_chunksize=2**20, max_io_queue=64, preferred_transfer_client="classic"
)

_REMEDIES = {
    "NoSuchBucket": "Create the bucket or correct its name.",
    "AccessDenied": "The credentials need to list the bucket and to get, put and delete its objects.",
    "InvalidAccessKeyId": "Check the access key.",
    "SignatureDoesNotMatch": "Check the secret key.",
    "ExpiredToken": "Renew the AWS session.",
}


class S3Backend(Backend):
    def __init__(self, uri: str, access: AwsAccess) -> None:
        self.uri = uri.rstrip("/")
        self.access = access
        self.bucket, _, prefix = self.uri.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""

    @cached_property
    def _client(self) -> Any:
        return self.access.connect("s3", _TRIES_IN_AN_OUTAGE)

    def _object(self, path: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + inside(path)}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AWS_ERRORS as error:
            remedy = _REMEDIES.get(error_code(error) or "", "Check the network, the endpoint and the credentials.")
            raise StoreError(f"Cannot use the store at {self.uri}: {error}. {remedy}") from error

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        """An object's content and version, or None if there is none."""
        with self._explained():
            try:
                response = self._client.get_object(**self._object(path))
            except ClientError as error:
                if error_code(error) == "NoSuchKey":
                    return None
                raise
            return response["Body"].read(), response["ETag"]

    def write_if(self, path: str, content: bytes, version: str | None) -> str | None:
        """Replace that version (None: create). Returns the new version, or None if it did not match."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._explained():
            try:
                return str(self._client.put_object(**self._object(path), Body=content, **condition)["ETag"])
            except ClientError as error:
                if error_code(error) in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                    return None
                raise

    def read(self, path: str) -> bytes | None:
        found = self.read_versioned(path)
        return found[0] if found else None

    def write(self, path: str, content: bytes) -> None:
        with self._explained():
            self._client.put_object(**self._object(path), Body=content)

    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        while True:
            before, version = self.read_versioned(path) or (None, None)
            content = change(before)
            if content is None or self.write_if(path, content, version):
                return

    def upload(self, source: Path, path: str) -> None:
        with self._explained():
            self._client.upload_file(Filename=str(source), Config=_TRANSFER, **self._object(path))

    def download(self, path: str, destination: Path) -> str:
        with self._explained(), naming_full_disks(destination.parent), destination.open("wb") as file:
            writer = HashingWriter(file)
            try:
                self._client.download_fileobj(Fileobj=writer, Config=_TRANSFER, **self._object(path))
            except ClientError as error:
                if error_code(error) in ("404", "NoSuchKey"):
                    raise FileNotFoundError(path) from error
                raise
        return writer.sha256.hexdigest()

    def checksum(self, path: str) -> str:
        with self._explained():
            return hashlib.file_digest(self._client.get_object(**self._object(path))["Body"], "sha256").hexdigest()

    def _pages(self, call: str, field: str, **options: str) -> list[dict[str, Any]]:
        with self._explained():
            pages = self._client.get_paginator(call).paginate(Bucket=self.bucket, **options)
            return [entry for page in pages for entry in page.get(field, [])]

    def _list(self, field: str, prefix: str, **options: str) -> list[dict[str, Any]]:
        return self._pages("list_objects_v2", field, Prefix=prefix, **options)

    def listing(self, folder: str) -> dict[str, Entry]:
        start = f"{self.prefix}{inside(folder)}/"
        return {
            entry["Key"].removeprefix(start): Entry(entry["Size"], entry["LastModified"].timestamp())
            for entry in self._list("Contents", start)
        }

    def unfinished(self) -> dict[str, Entry]:
        """Multipart uploads. S3 bills their parts, and leaves them out of listings."""
        found = {}
        for upload in self._pages("list_multipart_uploads", "Uploads", Prefix=self.prefix):
            try:
                parts = self._pages("list_parts", "Parts", Key=upload["Key"], UploadId=upload["UploadId"])
            except StoreError as error:
                if error_code(error) != "NoSuchUpload":
                    raise
                continue
            times = [part["LastModified"] for part in parts] or [upload.get("Initiated") or datetime.now(UTC)]
            name = f"{upload['Key'].removeprefix(self.prefix)}#{upload['UploadId']}"
            found[name] = Entry(sum(part["Size"] for part in parts), max(times).timestamp())
        return found

    def abandon(self, upload: str) -> None:
        path, _, number = upload.rpartition("#")
        with self._explained():
            self._client.abort_multipart_upload(**self._object(path), UploadId=number)

    def versions(self, prefix: str) -> dict[str, str]:
        """For each object whose path starts so, a text that changes whenever its content does."""
        entries = self._list("Contents", self.prefix + prefix)
        return {entry["Key"].removeprefix(self.prefix): f"{entry['ETag']}{entry['Size']}" for entry in entries}

    def folders(self, folder: str, prefix: str = "") -> list[str]:
        start = f"{self.prefix}{folder}/"
        entries = self._list("CommonPrefixes", start + prefix, Delimiter="/")
        return sorted(entry["Prefix"].removeprefix(start).rstrip("/") for entry in entries)

    def delete(self, path: str) -> None:
        paths = iter([path, *(f"{path}/{name}" for name in self.sizes(path))])
        while batch := [{"Key": self.prefix + name} for name in islice(paths, 1000)]:
            with self._explained():
                response = self._client.delete_objects(Bucket=self.bucket, Delete={"Objects": batch})
                if refused := response.get("Errors"):
                    raise ClientError({"Error": refused[0]}, "DeleteObjects")

    def lock(self, name: str, on_wait: Callable[[], None]) -> AbstractContextManager[threading.Event]:
        return Lease(self, f"locks/{name}").hold(on_wait)
