"""Prefect's command line, with a server that repeats a request which SQLite has turned away.

Prefect reads and then writes in one deferred transaction. If anything else writes in between, SQLite refuses at once
instead of waiting, and the server answers 503. Prefect's Python client then tries again, but its UI does not.
"""

import asyncio
import runpy
from typing import Any

from prefect.server.api import server
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.1, 0.2, 0.2, 0.5, 0.5, 1, 1, 2)


class _Busy(BaseException):
    """It ends a request, past every handler of errors."""


class RetryWhenBusy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method", "GET") == "GET":
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()

        async def unless_busy(message: Message) -> None:
            if message.get("status") == 503:
                raise _Busy
            await send(message)

        for pause in _PAUSES:
            try:
                return await self._app(dict(scope), _replaying(body, receive), unless_busy)
            except _Busy:
                await asyncio.sleep(pause)
        return await self._app(scope, _replaying(body, receive), send)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


if __name__ == "__main__":
    create_stock_app = server.create_app

    def create_app(*arguments: Any, **options: Any) -> Any:
        app = create_stock_app(*arguments, **options)
        return RetryWhenBusy(app) if options.get("final") else app

    server.create_app = create_app
    runpy.run_module("prefect", run_name="__main__")
