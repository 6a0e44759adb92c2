"""OpenAI's protocol for chats."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse

from prefect_finetune.errors import FinetuneError, InputError
from prefect_finetune.serve.batching import Answered, Batcher, Request

Answer = Callable[[Request], Coroutine[Any, Any, Answered]]

MOST_NEW_TOKENS = 8192
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
}
_READ_ELSEWHERE = {"messages", "tools", "stream", "stream_options"}
_NO_BEARING = {"model", "user", "metadata", "store", "parallel_tool_calls"}
_ONLY_AS_USUAL = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "stop": [],
    "tool_choice": "auto",
    "response_format": {"type": "text"},
}
_UNANSWERED = {
    "prompt_too_long": "messages: they are longer than the model reads. Shorten them.",
    "no_prompt": "messages: the last one must be a text from the user or a tool.",
}


def model_list(names: list[str]) -> dict[str, Any]:
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "prefect-finetune"} for name in names]
    return {"object": "list", "data": data}


def _request(body: dict[str, Any]) -> Request:
    """A setting that would be ignored is refused."""
    given = {name: value for name, value in body.items() if value is not None}
    for name in given.keys() - _SETTINGS.keys() - _READ_ELSEWHERE - _NO_BEARING:
        if name not in _ONLY_AS_USUAL or given[name] != _ONLY_AS_USUAL[name]:
            raise InputError(f"{name}: this server does not have it. Leave it out, or serve the model with vLLM.")
    if not isinstance(given.get("messages"), list):
        raise InputError('messages: give a list, such as [{"role": "user", "content": "..."}].')
    generation = {_SETTINGS[name]: value for name, value in given.items() if name in _SETTINGS}
    if not generation.get("temperature"):
        generation.pop("top_p", None)  # which changes nothing about the likeliest token
    asked = generation.get("max_new_tokens", 0)
    if not isinstance(asked, int) or asked > MOST_NEW_TOKENS:
        raise InputError(f"max_tokens: give a whole number of at most {MOST_NEW_TOKENS:,}.")
    return Request([{name: given[name] for name in ("messages", "tools") if given.get(name)}], generation)


def _message(answered: Answered) -> tuple[dict[str, Any], str]:
    """Return it with the reason why it ended."""
    (row,) = answered.rows
    if row["prediction"] is None:
        raise InputError(_UNANSWERED[row["finish_reason"]])
    calls = [
        {
            "index": index,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
        }
        for index, call in enumerate(row.get("tool_calls") or ())
    ]
    if calls:
        return {"role": "assistant", "content": None, "tool_calls": calls}, "tool_calls"
    return {"role": "assistant", "content": row["prediction"]}, row["finish_reason"]


def _usage(answered: Answered) -> dict[str, int]:
    ((read, written),) = answered.tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


async def complete(body: dict[str, Any], answer: Answer, batcher: Batcher) -> Response:
    request = _request(body)
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
    if not body.get("stream"):
        answered = await answer(request)
        message, reason = _message(answered)
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        whole = {"object": "chat.completion", "model": answered.model, "choices": choices, "usage": _usage(answered)}
        return JSONResponse(head | whole)

    loop = asyncio.get_running_loop()
    pieces = asyncio.Queue[str | None]()
    if not body.get("tools"):  # a call is known as one only once it is whole
        request.on_text = lambda piece: loop.call_soon_threadsafe(pieces.put_nowait, piece)
    running = asyncio.create_task(answer(request))
    running.add_done_callback(lambda _: pieces.put_nowait(None))
    first = await pieces.get()
    if first is None:
        _message(running.result())  # so that a refusal still has its status
    head |= {"object": "chat.completion.chunk", "model": batcher.model and batcher.model.id}

    def event(delta: dict[str, Any], reason: str | None = None, **more: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return f"data: {json.dumps(head | {'choices': choices} | more)}\n\n"

    async def events() -> AsyncIterator[str]:
        piece = first
        if piece is not None:
            yield event({"role": "assistant"})
        while piece is not None:
            yield event({"content": piece})
            piece = await pieces.get()
        try:
            message, reason = _message(running.result())
            yield event(message if first is None else {}, reason, usage=_usage(running.result()))
        except FinetuneError as error:
            yield f"data: {json.dumps({'error': {'message': str(error)}})}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
