"""A parameter's value as it is typed after `--param`: JSON if it can be, and text otherwise."""

import json
from collections.abc import Mapping
from typing import Any


def parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def show_value(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def show_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in values.items())
