"""Reading tools, calls and their results from OpenAI's and ShareGPT's layouts, into the form that templates take."""

import json
from itertools import count
from typing import Any

from prefect_finetune.data.examples import as_list
from prefect_finetune.data.reader.records import MAX_DEPTH
from prefect_finetune.data.reader.table import as_cell, as_json
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds.chat.calls import Message, Tool

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "id", "call_id", "type", "index")


class BadRow(ValueError):
    """What is wrong with a row, and the remedy."""


def _objects(value: Any) -> list[dict[str, Any]] | None:
    """Return one object or several, which may be written as JSON."""
    text = as_cell(value).strip() or "[]"
    found = json.loads(as_json(as_list(text if text.startswith("[") else f"[{text}]")))
    return found if isinstance(found, list) and all(isinstance(each, dict) for each in found) else None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _functions(value: Any, what: str, example: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Return each entry with its function, which is the entry itself in the older layouts."""
    entries = _objects(value)
    found = [(each, each.get("function") or each) for each in entries or ()]
    if entries is None or not all(isinstance(own, dict) and isinstance(own.get("name"), str) for _, own in found):
        remedy = f"Write it as JSON of at most {MAX_DEPTH} levels, such as {example}."
        raise BadRow(f"{quoted(as_cell(value), 60)} is no {what}. {remedy}")
    return found


def read_tools(cell: str) -> list[Tool]:
    found = _functions(cell, "list of tools", '[{"name": "f", "parameters": {"type": "object"}}]')
    return [{"type": "function", "function": _without_nulls(own)} for _, own in found]


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for entry, own in _functions(value, "call of a tool", '{"name": "f", "arguments": {"x": 1}}'):
        given: Any = next((own[key] for key in _ARGUMENT_KEYS if own.get(key)), {})
        unread = [key for key, each in own.items() if key not in _CALL_KEYS and each not in (None, "", {}, [])]
        if unread and not own.keys() & {*_ARGUMENT_KEYS}:
            problem = f"the call of {quoted(own['name'])} has no arguments, but it has {listed(unread)}."
            raise BadRow(f'{problem} Call them "arguments", in the file or with transform=FILE.py:FUNCTION.')
        found = _objects(given) or []
        if len(found) != 1:
            raise BadRow(
                f"the arguments of {quoted(own['name'])} are no JSON object: {quoted(as_cell(given))}. Mend them."
            )
        arguments = _without_nulls(found[0]) if isinstance(given, dict) else found[0]
        calls.append(
            {"id": entry.get("id"), "type": "function", "function": {"name": own["name"], "arguments": arguments}}
        )
    return calls


def link_results(messages: list[Message]) -> None:
    """Number the calls, as Mistral's templates want them, and give each result its call's number and name."""
    waiting = list[tuple[str, dict[str, Any]]]()
    numbers = count(1)
    for message in messages:
        if "tool_calls" in message:
            waiting = [(as_cell(call["id"]), call) for call in message["tool_calls"]]
            for _, call in waiting:
                call["id"] = f"call{next(numbers):05}"
            continue
        own = message.pop("tool_call_id", None)
        if own is not None and waiting:
            _, call = waiting.pop(next((place for place, (old, _) in enumerate(waiting) if old == own), 0))
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
