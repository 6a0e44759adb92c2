"""A language model as GGUF, through llama.cpp's converter, and scored through its server with its own template."""

import copy
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from prefect_finetune.engine.export.llama_cpp import Server, failure_of, serving
from prefect_finetune.engine.export.ollama import modelfile
from prefect_finetune.engine.fast.loss import token_losses
from prefect_finetune.engine.fetching import fetch_model, folder_of
from prefect_finetune.engine.inputs import Inputs, local_inputs, open_for
from prefect_finetune.engine.merge import write_merged
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.errors import ExportRefused, InputError
from prefect_finetune.kinds.chat.calls import Message
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.kinds.chat.engine.packing import padded_logits
from prefect_finetune.kinds.chat.engine.template import with_fixed_date
from prefect_finetune.spec.exports import GGUF_FILE, MODELFILE, Exported, Measured
from prefect_finetune.spec.jobs import ExportJob
from prefect_finetune.store import open_store

_SCORED_TOKENS = 32
"""Of each answer: its first ones and its last. The server takes a request for each."""
_TIMED_ROWS, _TIMED_TOKENS = 3, 32
_CONTEXT = 4096


@dataclass(frozen=True)
class Row:
    position: int
    messages: list[Message]
    """Those before the answer. Plain text has none."""
    prompt: list[int]
    answer: list[int]
    scored: list[int]
    """Places in the answer."""


def _rows(file: Path, files: ChatFiles, max_length: int) -> Iterator[Row]:
    """Yield each conversation's last answer, or a pair's chosen one."""
    chat = files.chat
    for position, row in enumerate(pq.read_table(file).to_pylist()):
        label = row["label"]
        *messages, last = files.conversation(row["prompt"], label)
        transcript = chat.transcripts([*messages, last])[-1] if label else chat.plain(messages[0]["content"])
        (tokens,) = chat.encode([transcript.text])
        start = transcript.answers[-1][0]
        ids = [token for token, _ in tokens]
        count = max(1, sum(end <= start for _, (_, end) in tokens))
        written = ids[count:max_length]
        # The server refuses to write part of a character.
        whole = [place for place, token in enumerate(written) if "\ufffd" not in files.tokenizer.decode([token])]
        if scored := sorted({*whole[: _SCORED_TOKENS - 1], *whole[-1:]}):
            yield Row(position, messages if label else [], ids[:count], written, scored)


def _describe(job: ExportJob, files: ChatFiles, session: Session, folder: Path) -> None:
    """Write all that the converter reads, but for the weights."""
    files.config.architectures = [type(files.skeleton).__name__]
    files.config.save_pretrained(folder)
    files.save_beside_weights(folder)
    tokenizer = copy.deepcopy(files.tokenizer)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(files.chat.end_token_id)
    tokenizer.chat_template = with_fixed_date(tokenizer.get_chat_template())
    tokenizer.save_pretrained(folder)
    if job.model.base:
        for file in folder_of(job.model.base, session).glob("tokenizer.model"):
            shutil.copyfile(file, folder / file.name)  # transformers no longer writes it, and some families need it


def _require_known(job: ExportJob, files: ChatFiles, folder: Path) -> None:
    """Convert and load the vocabulary alone, which shows in seconds whether the family and the tokenizer are known."""
    file = folder.with_suffix(".gguf")
    family = files.config.model_type
    if cause := failure_of(sys.executable, job.converter, folder, "--vocab-only", "--outfile", file):
        raise InputError(
            f"format: llama.cpp's converter does not know this {family} model or its tokenizer ({cause}). Set "
            "PREFECT_INTEGRATIONS_FINETUNE_LLAMA_CPP to a newer checkout, or serve it with vLLM after `pull --merge`."
        )
    if cause := failure_of("llama-tokenize", "--model", file, "--prompt", "a"):
        raise InputError(f"format: this llama.cpp cannot load {family} models ({cause}). Upgrade llama.cpp.")


def convert(job: ExportJob, files: ChatFiles, merged: Path, file: Path) -> None:
    # Not bf16, whose three fewer bits would round much of an adapter away.
    write_merged(files, merged, torch.float16)
    plain = file if job.exporting.quantize == "none" else merged.with_suffix(".gguf")
    name = job.model.version
    cause = failure_of(sys.executable, job.converter, merged, "--outtype=f16", "--outfile", plain, "--model-name", name)
    shutil.rmtree(merged)
    if not cause and plain != file:
        cause = failure_of("llama-quantize", plain, file, job.exporting.quantize)
    if cause:
        raise ExportRefused(f"llama.cpp could not convert the model: {cause}")


def _speed(write: Callable[[list[int]], object], rows: list[Row]) -> float:
    """`write` reads a prompt and writes `_TIMED_TOKENS` tokens."""
    started = time.perf_counter()
    timed = rows[:_TIMED_ROWS]
    for row in timed:
        write(row.prompt)
    return _TIMED_TOKENS * len(timed) / (time.perf_counter() - started)


def _measured(losses: list[list[float]], speed: float, rows: list[Row], file: Path) -> Measured:
    """Also write the rows' losses as a language model's evaluation has them."""
    table = {"row": [row.position for row in rows], "tokens": list(map(len, losses)), "loss": list(map(fmean, losses))}
    file.parent.mkdir(parents=True)
    pq.write_table(pa.table(table), file)
    figures = {"rows": len(rows), "tokens": sum(map(len, losses)), "loss": fmean(chain(*losses))}
    return Measured(scores=figures, speed=speed)


def _as_requested(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})


def _run_export(
    server: Server, rows: list[Row], files: ChatFiles, session: Session, file: Path
) -> tuple[Measured, list[bool]]:
    """Also returns, for each row whose prompt the server changes, whether it has tools."""
    losses = []
    changed = []
    advance = session.counting(len(rows))
    ends = files.chat.end_token_ids
    for row in rows:
        tools = row.messages[0].get("tools") if row.messages else None
        prompt = server.prompt(list(map(_as_requested, row.messages)), tools) if row.messages else row.prompt
        forced = [server.force(prompt + row.answer[:place], row.answer[place]) for place in row.scored]
        if row.answer[row.scored[-1]] in ends and not forced[-1][1]:
            raise ExportRefused("llama.cpp does not stop at the token that ends this model's answers. Use vLLM.")
        losses.append([loss for loss, _ in forced])
        if prompt != row.prompt:
            changed.append(bool(tools))
        advance(1)
    letter = files.tokenizer.encode("a", add_special_tokens=False)[-1]
    speed = _speed(lambda prompt: server.repeat(prompt, letter, _TIMED_TOKENS), rows)
    return _measured(losses, speed, rows, file), changed


@torch.no_grad()
def _run_original(inputs: Inputs, rows: list[Row], file: Path) -> Measured:
    strategy = inputs.strategy(ranks.join(inputs.job.hardware), ranks.claim_machine(inputs.job.hardware))
    model = inputs.files.for_running(inputs.job, inputs.max_length, strategy)
    losses = []
    model.network.eval()
    for row in rows:
        ids = np.array(row.prompt + row.answer)
        places = torch.tensor(row.scored) + len(row.prompt)
        with strategy.autocast():
            logits = padded_logits(model.network, [ids], places - 1)
        losses.append(token_losses(logits, torch.from_numpy(ids)[places]).tolist())

    def write(prompt: list[int]) -> None:
        with strategy.autocast():
            model.network.generate(torch.tensor([prompt]), min_new_tokens=_TIMED_TOKENS, max_new_tokens=_TIMED_TOKENS)

    return _measured(losses, _speed(write, rows), rows, file)


def export(job: ExportJob, session: Session) -> Exported:
    store = open_store(job.store)
    (split,) = job.dataset.info.splits
    merged = session.folder / "merged"
    for model in filter(None, [job.model, job.model.base]):
        fetch_model(model, store, session, weights=False)
    files, max_length = open_for(job, session)
    assert isinstance(files, ChatFiles)
    _describe(job, files, session, merged)
    _require_known(job, files, merged)
    rows = list(_rows(Path(job.dataset.uri, f"{split}.parquet"), files, max_length))
    if not rows:
        raise InputError("max_eval_rows: none of these rows has an answer within the model's max_length. Raise it.")

    session.note("Converting to GGUF.")
    fetch_model(job.model, store, session)
    folder = Path(job.folder, "files")
    folder.mkdir()
    convert(job, files, merged, folder / GGUF_FILE)
    ends = files.end_tokens()
    context = min(files.limit, max(max_length, _CONTEXT))
    (folder / MODELFILE).write_text(modelfile(files.tokenizer, job.model.name, ends, context), encoding="utf-8")

    session.note(f"Scoring {len(rows):,} rows with llama-server, and then with torch.")
    losses = f"predictions/{split}.parquet"
    log = session.folder / "server.log"
    with serving(folder / GGUF_FILE, max_length + 256, torch.get_num_threads(), log) as server:
        exported, changed = _run_export(server, rows, files, session, Path(job.folder, "export", losses))
    original = _run_original(local_inputs(job, files, max_length, session), rows, Path(job.folder, "original", losses))
    return Exported(original=original, export=exported, rows_changed=len(changed), rows_with_tools=sum(changed))
