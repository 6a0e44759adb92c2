"""Finding the calls of tools in what a model wrote. Families of models write them in a few ways."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from prefect_finetune.formatting import parse_value
from prefect_finetune.kinds.chat.calls import Call, Tool

Schemas = dict[str, dict[str, Any]]
"""For each tool's name, the schemas of its arguments."""

_TAGGED_CALL = re.compile(r"""<function=([^>\s]+)>|<[^>]*invoke name="([^"]+)">|<tool_call>\s*([\w.-]+)\s*(?=<)""")
_TAGGED_ARGUMENT = re.compile(
    r"""<parameter=([^>]+)>\n?(.*?)\n?</parameter>|<[^>]*parameter name="([^"]+)"[^>]*>(.*?)</[^>]*parameter>"""
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    re.DOTALL,
)
_GEMMA_QUOTE = '<|"|>'


def _tagged(text: str, schemas: Schemas) -> Iterator[Call]:
    """Qwen3-Coder's and GLM's tags. Only the schema tells whether 12 is a number or a text."""
    starts = list(_TAGGED_CALL.finditer(text))
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        name = start[start.lastindex or 0]
        arguments = {}
        for found in _TAGGED_ARGUMENT.finditer(text, start.end(), end):
            key, value = (each for each in found.groups() if each is not None)
            is_text = schemas.get(name, {}).get(key, {}).get("type") == "string"
            arguments[key] = value if is_text else parse_value(value.lower() if value in ("True", "False") else value)
        yield {"name": name, "arguments": arguments}


def _in_json(text: str, schemas: Schemas) -> Iterator[Call]:
    """An object with a name and arguments, or arguments after a tool's name."""
    if _GEMMA_QUOTE in text or "call:" in text:  # Gemma 4 has its own quotes, and none around keys
        parts = enumerate(text.split(_GEMMA_QUOTE))
        text = "".join(
            json.dumps(part) if n % 2 else re.sub(r"(?<=[{,])([\w-]+):", r'"\1":', part) for n, part in parts
        )
    names = re.compile("|".join(map(re.escape, sorted(schemas, key=len, reverse=True))) or "(?!)")
    done = 0
    decoder = json.JSONDecoder(strict=False)
    while (start := text.find("{", done)) >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return
        name = value.get("name", value.get("tool_name"))
        arguments = next((value[key] for key in ("arguments", "parameters", "args") if key in value), None)
        arguments = parse_value(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            yield {"name": name, "arguments": arguments}
        elif before := names.findall(text, done, start):
            yield {"name": before[-1], "arguments": value}
        done = end


def _in_python(text: str, schemas: Schemas) -> Iterator[Call]:
    """LFM2's and OLMo's `name(x=1)`."""
    done = 0
    for start in re.finditer(r"([\w.-]+)\((?=\w+=|\))", text):
        if start.start() < done or start[1] not in schemas:
            continue
        for end in re.finditer(r"\)", text):
            with suppress(SyntaxError, ValueError, AttributeError, TypeError, RecursionError, MemoryError):
                call: Any = ast.parse(f"f({text[start.end() : end.end()]}", mode="eval").body
                arguments = {each.arg: _literal(each.value) for each in call.keywords}
                yield {"name": start[1], "arguments": json.loads(json.dumps(arguments))}
                done = end.end()
                break


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def parse_calls(text: str, tools: list[Tool]) -> list[Call]:
    schemas = {}
    for function in (tool["function"] for tool in tools):
        parameters = function.get("parameters")
        own = parameters.get("properties") if isinstance(parameters, dict) else None
        schemas[function["name"]] = (
            {k: v for k, v in own.items() if isinstance(v, dict)} if isinstance(own, dict) else {}
        )
    return next(filter(None, (list(parse(text, schemas)) for parse in (_tagged, _in_python, _in_json))), [])
