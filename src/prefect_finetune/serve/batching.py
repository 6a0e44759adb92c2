"""Answering many requests with one loaded model, which may be replaced between two batches."""

import random
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prefect_finetune.client.loaded import LoadedModel, Record
from prefect_finetune.errors import FinetuneError, InputError
from prefect_finetune.spec.parameters import Predicting

MOST_WAITING_ROWS = 4096
_BATCH_ROWS = 256


class Unavailable(FinetuneError):
    """No model can answer just now."""


class Answered(NamedTuple):
    model: str
    rows: list[Record]
    tokens: list[tuple[int, int]]
    """For each row that a language model has answered, those that it read and those that it wrote."""


@dataclass(eq=False)
class Request:
    records: list[Record]
    generation: dict[str, Any] | None = None
    """A chat's own settings, in place of the server's."""
    on_text: Callable[[str], object] | None = None
    """It gets the reply piece by piece, and so the request is answered alone."""
    answer: Future[Answered] = field(default_factory=Future)


class Batcher:
    """It never waits to fill a batch. Whatever arrives while one batch runs is the next."""

    def __init__(self, predicting: Predicting) -> None:
        self.model: LoadedModel | None = None
        self._predicting = predicting
        self._waiting = deque[Request]()
        self._waiting_rows = 0
        self._arrived = threading.Condition()
        self._running = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Answered]:
        with self._arrived:
            if self._waiting_rows + len(request.records) > MOST_WAITING_ROWS:
                raise Unavailable(f"{MOST_WAITING_ROWS:,} rows are waiting already. Try again shortly.")
            self._waiting.append(request)
            self._waiting_rows += len(request.records)
            self._arrived.notify()
        return request.answer

    def switch_to(self, model: LoadedModel | None) -> None:
        """Once this returns, the earlier model is not in use."""
        with self._running:
            self.model = model

    def close(self) -> None:
        """Answer those that wait, and end."""
        with self._arrived:
            self._is_closed = True
            self._arrived.notify()
        self._thread.join()

    def _next_batch(self) -> list[Request]:
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting or self._is_closed)
            batch: list[Request] = []
            rows = 0
            while self._waiting and (not batch or _may_join(batch[0], self._waiting[0], rows)):
                batch.append(self._waiting.popleft())
                rows += len(batch[-1].records)
            self._waiting_rows -= rows
            return batch

    def _work(self) -> None:
        while batch := self._next_batch():
            with self._running:
                self._answer([request for request in batch if request.answer.set_running_or_notify_cancel()])

    def _answer(self, batch: list[Request]) -> None:
        """If a batch fails, its requests are tried one by one, so that a bad row costs only its own request."""
        try:
            answers = self._run(batch) if batch else []
        except Exception as error:
            if len(batch) == 1:
                batch[0].answer.set_exception(error)
                return
            for request in batch:
                self._answer([request])
            return
        for request, answer in zip(batch, answers, strict=True):
            request.answer.set_result(answer)

    def _run(self, batch: list[Request]) -> list[Answered]:
        model = self.model
        if model is None:
            raise Unavailable("The tag stands for no model. Move it with `prefect-finetune tag`.")
        generation = batch[0].generation
        predicting = self._predicting
        if generation is not None:
            if not model.kind.is_conversational:
                raise InputError(f"This model is {model.kind.model_noun}, and does not chat. Use /predict.")
            own = {"seed": random.randrange(2**32)} | generation
            predicting = Predicting.parse(predicting.model_dump() | own)
        inputs = [model.texts_of(record) for request in batch for record in request.records]
        outputs, tokens = model.run(inputs, predicting, batch[0].on_text)
        answers = []
        start = 0
        for request in batch:
            end = start + len(request.records)
            answers.append(Answered(model.id, model.joined(request.records, outputs[start:end]), tokens[start:end]))
            start = end
        return answers


def _may_join(first: Request, other: Request, rows: int) -> bool:
    """A sampled answer depends on its place in the batch, so a request with a seed of its own goes alone."""
    is_alone = any(each.on_text or "seed" in (each.generation or ()) for each in (first, other))
    return not is_alone and first.generation == other.generation and rows + len(other.records) <= _BATCH_ROWS
