"""The server's routes, and what each request must be."""

import asyncio
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException as RoutingError

from prefect_finetune.data.reader.records import is_too_deep
from prefect_finetune.errors import FinetuneError, InputError
from prefect_finetune.serve import chat
from prefect_finetune.serve.batching import Answered, Batcher, Request, Unavailable
from prefect_finetune.serve.following import Follower
from prefect_finetune.targets.container import is_loopback

MOST_BYTES = 2**20
MOST_ROWS = 256


@dataclass(frozen=True)
class Service:
    batcher: Batcher
    follower: Follower
    token: str | None
    log: Callable[[Request, Answered], None]


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _error(request: HttpRequest, error: Exception) -> Response:
    """In OpenAI's form, which its clients show."""
    if isinstance(error, RoutingError):
        return _json({"error": {"message": error.detail}}, error.status_code, dict(error.headers or {}))
    if isinstance(error, Unavailable):
        return _json({"error": {"message": str(error)}}, 503, {"Retry-After": "1"})
    return _json({"error": {"message": str(error)}}, 400 if isinstance(error, InputError) else 500)


def _has_token(request: HttpRequest, token: str) -> bool:
    return secrets.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {token}".encode())


def _require_access(request: HttpRequest, token: str | None) -> None:
    """Without a token, a web page in the user's own browser is the stranger that could reach loopback."""
    if token and not _has_token(request, token):
        raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
    if not token and ("origin" in request.headers or not is_loopback(str(request.base_url))):
        raise HTTPException(403, "Without a token, it answers only programs on its own machine. Set a token.")


async def _body(request: HttpRequest) -> dict[str, Any]:
    too_large = HTTPException(413, f"A request may have {MOST_BYTES:,} bytes. Send fewer rows at a time.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MOST_BYTES:
            raise too_large
    try:
        body = json.loads(content, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or is_too_deep(body):
        raise InputError('The body must be a JSON object, such as {"rows": [{"text": "..."}]}.')
    return body


def _rows(body: dict[str, Any]) -> list[dict[str, Any]]:
    rows = body.get("rows")
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)) or body.keys() - {"rows"}:
        raise InputError('The body must hold only a list of rows, as in {"rows": [{"text": "..."}]}.')
    if len(rows) > MOST_ROWS:
        raise HTTPException(413, f"A request may have {MOST_ROWS} rows. Send fewer at a time, or use predict/batch.")
    return rows


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(FinetuneError, _error)
    app.add_exception_handler(RoutingError, _error)

    async def require_access(request: HttpRequest) -> None:
        _require_access(request, service.token)

    async def answer(request: Request) -> Answered:
        answered = await asyncio.wrap_future(service.batcher.submit(request))
        service.log(request, answered)
        return answered

    guarded = [Depends(require_access)]

    @app.get("/health")
    async def health(request: HttpRequest) -> Response:
        """A load balancer needs no token, and then learns only the status."""
        model = service.batcher.model
        is_up = bool(model and model.is_alive)
        status: dict[str, Any] = {"status": "ok" if is_up else "unavailable"}
        if not service.token or _has_token(request, service.token):
            _require_access(request, service.token)
            status |= {"model": model and model.id, "tag": service.follower.tag, "problem": service.follower.problem}
        return _json(status, 200 if is_up else 503)

    @app.post("/predict", dependencies=guarded)
    async def predict(request: HttpRequest) -> Response:
        answered = await answer(Request(_rows(await _body(request))))
        return _json({"model": answered.model, "rows": answered.rows})

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        model = service.batcher.model
        return _json(chat.model_list([service.follower.tag or model.id] if model else []))

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def complete(request: HttpRequest) -> Response:
        return await chat.complete(await _body(request), answer, service.batcher)

    return app
