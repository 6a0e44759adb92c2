"""`serve` beside a FastAPI route around transformers' pipeline, under 16 clients that send one row at a time.

python -m benchmarks.serving DATA [MODEL]
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median

import aiohttp
import pandas as pd

CLIENTS = 16
SECONDS = 6
ROUNDS = 3
PEERS = ("def", "async def")
"""FastAPI runs the first in threads, and the second one request after another. The faster counts."""
_PEER = """
import sys, uvicorn
from fastapi import FastAPI
from transformers import pipeline

app, model = FastAPI(), pipeline("text-classification", sys.argv[1], top_k=None)

@app.post("/predict")
{} predict(body: dict):
    return {{"model": "peer", "rows": model([row["text"] for row in body["rows"]])}}

uvicorn.run(app, port=int(sys.argv[2]), access_log=False, log_level="warning")
"""


@contextmanager
def server(command: list[str]) -> Iterator[str]:
    """The port is added to the command."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, command
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/predict"
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def load(url: str, texts: list[str], is_over: Callable[[Counter[str]], bool]) -> Counter[str]:
    """Return the answers by their model, and the failures by their status."""
    answers = Counter[str]()
    rows = cycle(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        while not is_over(answers):
            async with session.post(url, json={"rows": [{"text": next(rows)}]}) as response:
                answers[(await response.json())["model"] if response.ok else str(response.status)] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return answers


def rows_a_second(url: str, texts: list[str], seconds: float = SECONDS) -> float:
    began = time.monotonic()
    answers = asyncio.run(load(url, texts, lambda _: time.monotonic() > began + seconds))
    assert len(answers) == 1, answers
    return answers.total() / (time.monotonic() - began)


def command(*words: object) -> dict:
    done = subprocess.run(["prefect-finetune", *map(str, words), "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)


def main(data: Path, base: str, folder: Path) -> None:
    os.environ["PREFECT_INTEGRATIONS_FINETUNE_STORE"] = str(folder / "store")
    rows = pd.read_json(data / "intents/snips_validate_700.jsonl", lines=True)[["text", "intent"]]
    rows.to_csv(folder / "rows.csv", index=False)
    texts = list(rows.text)
    recipe = [f"-pdata={folder / 'rows.csv'}", f"-pmodel={base}", "-pgpus=0", "-plr=1e-4", "-pmax_length=64"]
    old, new = (command("run", "text", *recipe, f"-pmax_steps={steps}")["model"] for steps in (2, 3))
    command("tag", old["id"], "live")

    with (
        server(["prefect-finetune", "serve", "live", "--gpus=0", "--port"]) as ours,
        server([sys.executable, "-c", _PEER.format(PEERS[0]), old["uri"]]) as threaded,
        server([sys.executable, "-c", _PEER.format(PEERS[1]), old["uri"]]) as in_turn,
    ):
        urls = {"serve": ours, PEERS[0]: threaded, PEERS[1]: in_turn}
        for url in urls.values():
            rows_a_second(url, texts, 2)
        rounds = [{name: rows_a_second(url, texts) for name, url in urls.items()} for _ in range(ROUNDS)]
        speeds = {name: round(median(each[name] for each in rounds)) for name in urls}
        print(f"rows a second: {speeds}; {speeds['serve'] / max(speeds[name] for name in PEERS):.2f}x the faster peer")

        command("tag", new["id"], "live")
        moved = time.monotonic()
        answers = asyncio.run(load(ours, texts, lambda found: new["id"] in found or time.monotonic() > moved + 120))
        print(f"the new model answered after {time.monotonic() - moved:.1f} s under load; answers: {dict(answers)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), [*sys.argv, "sentence-transformers/all-MiniLM-L6-v2"][2], Path(scratch))
