"""Asking a language model behind an OpenAI-compatible endpoint about many rows. Judges and teachers share this."""

import math
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from prefect_finetune.errors import InputError, LimitReached
from prefect_finetune.formatting import describe_dollars, describe_seconds, shorten
from prefect_finetune.scores.progress import tell_progress
from prefect_finetune.store import Store
from prefect_finetune.store.replies import Replies, Reply

_RETRY_SECONDS = (1, 4, 16)
_TRIES_WHEN_TOLD_TO_WAIT = 10
_LONGEST_WAIT_SECONDS = 900
_ABOUT_ONE_ROW = (400, 413, 422)
"""The statuses of a row that is too long, or that a filter has stopped."""
_FAILURES_IN_A_ROW = 10
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Endpoint:
    parameter: str
    """The one that names it, for messages."""
    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    temperature: float | None = None
    """Reasoning models refuse any, so none is sent unless it is set."""
    requests_at_once: int = 4
    requests_per_minute: float | None = None
    prices: tuple[float, float] | None = None
    """In dollars for a million tokens read, and for a million written."""


@dataclass(frozen=True)
class Limits:
    requests: float = math.inf
    dollars: float = math.inf
    seconds: float = math.inf


class _RowFailed(Exception):
    def __init__(self, cause: str, is_final: bool) -> None:
        super().__init__(cause)
        self.is_final = is_final
        """Whether asking again would give the same."""


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds seconds, or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError, TypeError):
        return max(0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    return None


class _Client:
    """Its threads share one pace, so that all of them wait when one is told to."""

    def __init__(self, endpoint: Endpoint, instructions: str, http: httpx.Client) -> None:
        self.stopped = threading.Event()
        self._endpoint = endpoint
        self._instructions = instructions
        self._http = http
        self._lock = threading.Lock()
        self._next_turn = 0.0

    def _wait_for_a_turn(self) -> None:
        while not self.stopped.is_set():
            with self._lock:
                left = self._next_turn - time.monotonic()
                if left <= 0:
                    self._next_turn = time.monotonic() + 60 / (self._endpoint.requests_per_minute or math.inf)
                    return
            self.stopped.wait(left)
        raise _RowFailed("the run was stopped", is_final=False)

    def _hold_back(self, seconds: float) -> None:
        if seconds > _LONGEST_WAIT_SECONDS:
            raise self.failure(f"it asks for a wait of {describe_seconds(min(seconds, 1e9))}", "Run again after that.")
        with self._lock:
            self._next_turn = max(self._next_turn, time.monotonic() + seconds)

    def failure(self, cause: str, remedy: str | None = None) -> InputError:
        remedy = remedy or (
            "Check its address and its model. If it needs a key, save them in a Finetune LLM Endpoint block, "
            f"and set {self._endpoint.parameter}=llm://NAME."
        )
        key = self._endpoint.api_key
        cause = shorten(cause.replace(key, "***") if key else cause, 300)
        return InputError(
            f"{self._endpoint.parameter}: it gave no reply ({cause}). {remedy} The replies so far are kept."
        )

    def _post(self, request: dict[str, Any]) -> httpx.Response:
        url = f"{self._endpoint.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        pauses = list(_RETRY_SECONDS)
        for _ in range(_TRIES_WHEN_TOLD_TO_WAIT):
            self._wait_for_a_turn()
            try:
                response = self._http.post(url, json=request)
            except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
                raise self.failure(repr(error)) from None
            except httpx.HTTPError as error:
                if not pauses:
                    raise _RowFailed(repr(error), is_final=False) from None
                self.stopped.wait(pauses.pop(0))
                continue
            if not (response.status_code == httpx.codes.TOO_MANY_REQUESTS or response.is_server_error):
                return response
            seconds = _retry_after(response)
            if seconds is not None:
                self._hold_back(seconds)
            elif pauses:
                self.stopped.wait(pauses.pop(0))
            else:
                return response
        raise self.failure(f"it asked {_TRIES_WHEN_TOLD_TO_WAIT} times for a wait", "Lower requests_per_minute.")

    def ask(self, row: str) -> Reply:
        endpoint = self._endpoint
        messages = [{"role": "system", "content": self._instructions}, {"role": "user", "content": row}]
        request: dict[str, Any] = {"model": endpoint.model, "messages": messages}
        if endpoint.temperature is not None:
            request["temperature"] = endpoint.temperature
        response = self._post(request)
        cause = f"status {response.status_code}: {response.text}"
        if response.is_server_error or response.status_code in _ABOUT_ONE_ROW:
            raise _RowFailed(cause, is_final=not response.is_server_error)
        if not response.is_success:
            raise self.failure(cause)
        try:
            body = response.json()
            text = str(body["choices"][0]["message"]["content"] or "")
            usage = body.get("usage") or {}
            read = float(usage.get("prompt_tokens") or len(self._instructions + row) / _CHARACTERS_PER_TOKEN)
            written = float(usage.get("completion_tokens") or len(text) / _CHARACTERS_PER_TOKEN)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _RowFailed(cause, is_final=True) from None
        dollars = (read * endpoint.prices[0] + written * endpoint.prices[1]) / 1e6 if endpoint.prices else None
        return Reply(text=text.rpartition("</think>")[2], seconds=response.elapsed.total_seconds(), dollars=dollars)


class _Round:
    """The asking of the rows that have no reply yet."""

    def __init__(self, client: _Client, replies: Replies, limits: Limits) -> None:
        self._client = client
        self._replies = replies
        self._limits = limits
        self._began = time.monotonic()
        self._running: dict[Future[Reply], str] = {}
        self._spent = 0.0
        self._dearest: float | None = None
        """None until the first reply."""
        self._failures: list[tuple[str, _RowFailed]] = []
        """Since the last reply."""

    def _can_afford_another(self) -> bool:
        """The requests that are under way count as much as the dearest so far."""
        return self._spent + (len(self._running) + 1) * (self._dearest or 0) <= self._limits.dollars

    def _has_room(self, at_once: int) -> bool:
        """The first request goes alone, and shows what one costs."""
        return self._dearest is not None and len(self._running) < at_once and self._can_afford_another()

    def _require_within_limits(self) -> None:
        remedy = "The replies so far are kept, and running again goes on from there."
        if not self._can_afford_another():
            spent = describe_dollars(self._spent)
            raise LimitReached(f"max_cost: {spent} is spent, and more rows would pass it. {remedy}", "max_cost")
        if time.monotonic() - self._began > self._limits.seconds:
            raise LimitReached(f"max_duration: it is used up. {remedy}", "max_duration")

    def _keep_refusals(self) -> None:
        for row, failure in self._failures:
            if failure.is_final:
                self._replies.add(row, Reply(text=""))
        self._failures = []

    def _collect(self) -> None:
        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            row = self._running.pop(future)
            try:
                reply = future.result()
            except _RowFailed as failure:
                self._failures.append((row, failure))
                if len(self._failures) >= _FAILURES_IN_A_ROW:
                    raise self._client.failure(str(failure)) from None
            else:
                self._replies.add(row, reply)
                self._spent += reply.dollars or 0
                self._dearest = max(self._dearest or 0, reply.dollars or 0)
                self._keep_refusals()

    def ask(self, rows: list[str], at_once: int, has_replied_before: bool) -> None:
        threads = ThreadPoolExecutor(at_once)
        try:
            for done, row in enumerate(rows):
                while self._running and not self._has_room(at_once):
                    self._collect()
                self._require_within_limits()
                self._running[threads.submit(self._client.ask, row)] = row
                tell_progress(done / len(rows), f"asking about row {done + 1:,} of {len(rows):,}")
            while self._running:
                self._collect()
            if self._dearest is None and not has_replied_before:
                raise self._client.failure(str(self._failures[-1][1]))
            self._keep_refusals()
        finally:
            self._client.stopped.set()
            threads.shutdown()
            for future, row in self._running.items():  # these have been paid for
                if not future.exception():
                    self._replies.add(row, future.result())
            self._replies.save()


def ask_each(
    endpoint: Endpoint, instructions: str, rows: list[str], store: Store, limits: Limits | None = None
) -> tuple[list[Reply | None], int]:
    """Return each row's reply, or None where it has failed, and how many rows had to be asked."""
    limits = limits or Limits()
    replies = Replies(store, [endpoint.url, endpoint.model, endpoint.temperature, instructions])
    with store.backend.lock(replies.key, lambda: tell_progress(0, "waiting for another run that asks the same")):
        replies.read()
        distinct = list(dict.fromkeys(rows))
        missing = [row for row in distinct if not replies.get(row)]
        if len(missing) > limits.requests:
            raise InputError(
                f"max_requests: {len(missing):,} texts are still to be asked, and it allows {limits.requests:,}. "
                "Raise it, or give fewer rows. Nothing was asked."
            )
        if missing:
            headers = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
            with httpx.Client(headers=headers, timeout=120) as http:
                asking = _Round(_Client(endpoint, instructions, http), replies, limits)
                asking.ask(missing, endpoint.requests_at_once, has_replied_before=len(missing) < len(distinct))
    return [replies.get(row) for row in rows], len(missing)
