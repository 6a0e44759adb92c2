"""The keys that a rented machine gets for the store."""

import json
import math
from dataclasses import dataclass
from typing import Any

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import TargetError
from prefect_finetune.store.access import AWS_ERRORS, AwsAccess, are_long_lived, error_code, session_keys

_NAME = "prefect-finetune"
_HOUR = 3600
_ROLE_SECONDS = 12 * _HOUR
_FEDERATION_SECONDS = 36 * _HOUR


@dataclass(frozen=True)
class Keys:
    access: AwsAccess
    expiry: float = math.inf


def policy(store_uri: str) -> dict[str, Any]:
    """Keys get no more than this, and no more than their issuer has."""
    place = store_uri.removeprefix("s3://")
    bucket = place.partition("/")[0]
    objects = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    statements: list[dict[str, Any]] = [
        {"Action": objects, "Resource": f"arn:aws:s3:::{place}/*"},
        # Without this, S3 answers for a file that is not there as for one that is forbidden.
        {"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}"},
    ]
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in statements]}


def _assume(sts: Any, role_arn: str, limits: str, seconds: int) -> Any:
    asked = {"RoleArn": role_arn, "RoleSessionName": _NAME, "Policy": limits}
    try:
        return sts.assume_role(**asked, DurationSeconds=min(seconds, _ROLE_SECONDS))
    except AWS_ERRORS as error:
        if error_code(error) != "ValidationError":
            raise
        return sts.assume_role(**asked, DurationSeconds=_HOUR)  # all that a role allows by default, or to another role


def issue_keys(store: FinetuneStore, role_arn: str | None, seconds: float, long_lived: bool = False) -> Keys:
    """Return keys for the store's folder alone, or, if that is allowed, its own where it cannot issue any."""
    access = store.access
    limits = json.dumps(policy(store.uri))
    try:
        endpoint = access.own_endpoint
        if endpoint and not role_arn:
            own = access.own_keys()
            if are_long_lived(own) and not long_lived:
                raise TargetError(
                    "The store's server issues no short-lived keys, so machines would get its own. Set the target's "
                    "role_arn if it has STS. Or limit those keys to the store, and set long_lived_keys=true."
                )
            return Keys(access.for_another_machine(own))
        sts = access.model_copy(update={"client": access.client | {"endpoint_url": endpoint}}).connect("sts", 3)
        if role_arn:
            answer = _assume(sts, role_arn, limits, max(int(seconds), _HOUR))
        else:
            lifetime = min(max(int(seconds), _HOUR), _FEDERATION_SECONDS)
            answer = sts.get_federation_token(Name=_NAME, Policy=limits, DurationSeconds=lifetime)
    except AWS_ERRORS as error:
        raise TargetError(
            f"No short-lived keys for the store could be had ({error}). Set role_arn to a role that can use the store "
            "and that you may assume, or allow your IAM user sts:GetFederationToken."
        ) from None
    keys = answer["Credentials"]
    issued = session_keys(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])
    return Keys(access.for_another_machine(issued), keys["Expiration"].timestamp())
