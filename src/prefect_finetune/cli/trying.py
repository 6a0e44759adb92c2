"""`try`: answers from one or two stored models, to one text or in a loop."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from prefect_finetune.cli.output import Output
from prefect_finetune.client.loaded import LoadedModel, loaded
from prefect_finetune.client.location import current_store
from prefect_finetune.errors import InputError, spelled_out
from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.parameters import Predicting
from prefect_finetune.store.index import resolve

_BASE = "base"
_NEW = "/new"


def _typed(count: int, is_chat: bool, output: Output) -> Iterator[list[str]]:
    """Yield each question's lines from a terminal or a pipe, until it ends."""
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # importing it gives `input` its editing keys
        history = f" {_NEW} starts a new conversation." if is_chat else ""
        output.aside(f"Type {'a text' if count == 1 else 'two texts, a line each'}.{history} Ctrl-D ends.")
    texts: list[str] = []
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            texts += filter(None, [input("> " if is_terminal else "").strip()])
            if len(texts) == count or texts == [_NEW]:
                yield texts
                texts = []


def _answer(model: LoadedModel, texts: list[str], output: Output) -> dict[str, Any]:
    earlier = list(model.history)
    pieces = []

    def show(piece: str) -> None:
        pieces.append(piece)
        print(spelled_out(piece), end="", file=output.stream, flush=True)

    if output.as_json:
        return model(*texts)
    row = model(*texts, on_text=show)
    is_blank = pieces or (row["prediction"] is None and "reason" not in row)
    print(spelled_out("" if is_blank else model.kind.describe_prediction(row, earlier)), file=output.stream, flush=True)
    reason = row.get("finish_reason")
    if reason == "length":
        output.aside("The answer was cut. Allow more with -p max_new_tokens=1024.")
    elif reason == "prompt_too_long":
        output.aside(f"The conversation is too long. Type {_NEW}, or raise the limit with -p max_length=8192.")
    return row


def try_models(
    reference: str, texts: list[str], against: str | None, values: dict[str, Any], output: Output, **options: Any
) -> None:
    store = current_store()
    predicting = Predicting.parse(values)
    artifacts = [resolve(store, reference, "model")]
    if against:
        artifacts.append(artifacts[0] if against == _BASE else resolve(store, against, "model"))
    if len({(kind_of(each.as_model.task).pipeline, each.as_model.texts) for each in artifacts}) > 1:
        raise InputError(f'--against: "{against}" does not take the same input as "{reference}". Name another model.')
    with ExitStack() as stack:
        models = [
            stack.enter_context(
                loaded(store, each, predicting, as_base=bool(n) and against == _BASE, listen=output.relay, **options)
            )
            for n, each in enumerate(artifacts)
        ]
        for asked in [texts] if texts else _typed(models[0].texts, models[0].kind.is_conversational, output):
            rows = []
            for name, model in zip((reference, against), models, strict=False):
                if asked == [_NEW] and not texts:
                    model.history.clear()
                    continue
                if against and not output.as_json:
                    output.line(f"--- {name}")
                rows.append(_answer(model, asked, output))
            if rows and output.as_json:
                row = rows[0] | ({"against": rows[1]} if against else {})
                print(json.dumps(row, ensure_ascii=False), file=output.stream, flush=True)
