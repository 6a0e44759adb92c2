"""Flow runs' names. A made-up one, such as brave-otter, gets what the run is about put before it."""

import re
from collections.abc import Mapping
from typing import Any

from prefect_finetune.errors import redacted
from prefect_finetune.spec.reading import GLUE_DATA

_GREEK = "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|omicron|pi|rho|sigma|tau|upsilon"
_MADE_UP = re.compile(rf"[A-Za-z]+-[A-Za-z]+|({_GREEK}|phi|chi|psi|omega)\d*-[a-z]*")
"""The server makes up names such as brave-otter, and the UI's form such as pi5-yed."""
_PART_CHARACTERS = 28


def _part(value: Any) -> str:
    """The last piece of a path or a Hub id, in the characters that every worker accepts in a name."""
    address = redacted(str(value)).partition("?")[0]
    last = address.rstrip("/").rpartition("/")[2]
    stem = re.sub(r"(\.[a-z]+\d?)+$", "", last)
    return re.sub(r"[^\w.]+|_+", "-", stem, flags=re.ASCII)[:_PART_CHARACTERS].strip("-.")


def descriptive_name(given: str, parameters: Mapping[str, Any]) -> str:
    """Any other name is one that a person chose, and stays."""
    if not _MADE_UP.fullmatch(given):
        return given
    data = "export" if "max_loss" in parameters else parameters.get("data", "demo")
    subject = parameters.get("task") or ("glue" if data == GLUE_DATA else data) or parameters.get("deployment")
    swept = [*(parameters.get("grid") or ()), *(name for name in ("tasks", "seeds") if parameters.get(name))]
    parts = [_part(each) for each in (subject, parameters.get("model"), "-".join(swept)) if each]
    return "_".join([*filter(None, parts), given])


def short_name(name: str) -> str:
    """The name that a run was created with."""
    last = name.rpartition("_")[2]
    return last if _MADE_UP.fullmatch(last) else name


def trial_name(sweep: str, values: Mapping[str, Any], number: int, attempt: int) -> str:
    own = [_part(f"{name}-{_part(value)}") for name, value in values.items()][:4]
    return "_".join([*own, f"{short_name(sweep)}-{number}" + (f"-{attempt}" if attempt > 1 else "")])
