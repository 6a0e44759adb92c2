"""A check is a function that returns what it saw, or raises what is wrong."""

from collections.abc import Callable

from prefect_finetune.errors import FinetuneError
from prefect_finetune.spec.plans import Finding


class Unknown(Exception):
    """The check could not be made."""


def finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(check=name, status="ok", message=check())
    except Unknown as doubt:
        return Finding(check=name, status="unknown", message=str(doubt))
    except FinetuneError as error:
        return Finding(check=name, status="failed", message=str(error))
