"""Every call to AWS other than the store's goes through here."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, cast

from botocore.exceptions import NoCredentialsError, NoRegionError, WaiterError

from prefect_finetune.errors import TargetError
from prefect_finetune.store.access import AWS_ERRORS, AwsAccess, error_code

_TRIES = 8
_POLL_SECONDS = 5
# The price list is served from a few regions, for all of them.
_HOME_REGIONS = {"pricing": "us-east-1"}
_DENIED = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation")


class Aws:
    def __init__(self, access: AwsAccess, region: str | None = None) -> None:
        self.access = access
        self._region = region
        self._clients: dict[str, Any] = {}

    @cached_property
    def _session(self) -> Any:
        with _explained("sts", "connect"):
            return self.access.new_session()

    @property
    def configured_region(self) -> str | None:
        return cast("str | None", self._session.region_name)

    def in_region(self, region: str) -> "Aws":
        """The same login elsewhere."""
        other = Aws(self.access, region)
        other._session = self._session
        return other

    def client(self, service: str) -> Any:
        if service not in self._clients:
            with _explained(service, "connect"):
                region = _HOME_REGIONS.get(service, self._region)
                self._clients[service] = self.access.connect(service, _TRIES, region, self._session)
        return self._clients[service]

    @property
    def region(self) -> str:
        return str(self.client("ecs").meta.region_name)

    def call(self, service: str, operation: str, **arguments: Any) -> dict[str, Any]:
        with _explained(service, operation):
            return dict(getattr(self.client(service), operation)(**arguments))

    def items(self, service: str, operation: str, field: str, **arguments: Any) -> list[Any]:
        """The entries of one field, over all pages."""
        with _explained(service, operation):
            pages = self.client(service).get_paginator(operation).paginate(**arguments)
            return [entry for page in pages for entry in page.get(field, [])]

    def wait(self, service: str, waiter: str, seconds: float, **arguments: Any) -> None:
        """Wait for a change to end, well or not, or for the time to pass. The caller looks at how it stands."""
        timing = {"Delay": _POLL_SECONDS, "MaxAttempts": int(seconds // _POLL_SECONDS)}
        with _explained(service, waiter), suppress(WaiterError):
            self.client(service).get_waiter(waiter).wait(WaiterConfig=timing, **arguments)


def action(service: str, operation: str) -> str:
    """The name that IAM gives a call."""
    return f"{service.replace('-', '')}:{operation.title().replace('_', '')}"


def is_denied(error: BaseException) -> bool:
    return error_code(error) in _DENIED


@contextmanager
def _explained(service: str, operation: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError as error:
        raise TargetError("There are no AWS credentials here. Log in, or set AWS_PROFILE.") from error
    except NoRegionError as error:
        raise TargetError("No AWS region is set. Give --region, or set AWS_DEFAULT_REGION.") from error
    except AWS_ERRORS as error:
        remedy = f" Allow {action(service, operation)} for these credentials." if is_denied(error) else ""
        raise TargetError(f"AWS ({service}): {str(error).rstrip('.')}.{remedy}") from error
