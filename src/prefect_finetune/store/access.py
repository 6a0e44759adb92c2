"""Clients for AWS, from plain values that can travel to a process without Prefect."""

import json
import os
from typing import Any, Self
from urllib.parse import urlsplit

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
from botocore.parsers import ResponseParserError
from pydantic import Field

from prefect_finetune.errors import causes
from prefect_finetune.spec.fields import Spec

AWS_ERRORS = (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error, ResponseParserError)
_VARIABLE = "FINETUNE_AWS_ACCESS"


def session_keys(key_id: str, secret: str, token: str | None) -> dict[str, str]:
    keys = {"aws_access_key_id": key_id, "aws_secret_access_key": secret}
    return keys | ({"aws_session_token": token} if token else {})


def are_long_lived(keys: dict[str, str]) -> bool:
    return "aws_secret_access_key" in keys and "aws_session_token" not in keys


class AwsAccess(Spec):
    """Whatever is unset comes from boto3's usual sources."""

    session: dict[str, str] = Field(default_factory=dict, repr=False)
    client: dict[str, Any] = Field(default_factory=dict)
    config: dict[str, Any] = Field(default_factory=dict)
    role_arn: str | None = None
    role_arguments: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: self.model_dump_json()}

    def new_session(self) -> Any:
        session = boto3.Session(**self.session)
        if self.role_arn:
            # A role's keys last an hour and training can last longer, so they must renew themselves.
            fetcher = AssumeRoleCredentialFetcher(
                session.client, session.get_credentials(), self.role_arn, self.role_arguments
            )
            session = boto3.Session(region_name=session.region_name)
            session._session._credentials = DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
        return session

    @property
    def own_endpoint(self) -> str | None:
        """The S3 server's address, unless it is Amazon's."""
        url: str = self.connect("s3", 1).meta.endpoint_url
        return None if str(urlsplit(url).hostname).endswith(".amazonaws.com") else url

    def own_keys(self) -> dict[str, str]:
        """The keys that this machine would use now, as a session's arguments."""
        credentials = self.new_session().get_credentials()
        if not credentials:
            return {}
        return session_keys(*credentials.get_frozen_credentials()[:3])

    def for_another_machine(self, keys: dict[str, str]) -> "AwsAccess":
        """The same server and region, with only these keys. Without any, that machine finds its own."""
        session = {"region_name": self.new_session().region_name or "us-east-1", **keys}
        return AwsAccess(session=session, client=self.client | {"endpoint_url": self.own_endpoint}, config=self.config)

    def connect(self, service: str, tries: int, region: str | None = None, session: Any = None) -> Any:
        """A client that gives a busy service `tries` chances per request."""
        session = session or self.new_session()
        defaults = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "max_attempts": tries})
        client = session.client(service, region, config=defaults.merge(Config(**self.config)), **self.client)
        client.meta.events.register_first("needs-retry", _FailFast())
        return client


class _FailFast:
    """Stops botocore's retries at an address that has never answered, since that one is more likely wrong than busy."""

    answered = False

    def __call__(self, response: Any, attempts: int, caught_exception: Exception | None, **_: Any) -> None:
        self.answered |= response is not None
        if caught_exception and not self.answered and attempts > 1:
            raise caught_exception


def error_code(error: BaseException) -> str | None:
    codes = (c.response["Error"].get("Code") for c in causes(error) if isinstance(c, exceptions.ClientError))
    return next(codes, None)
