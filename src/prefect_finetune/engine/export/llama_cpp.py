"""llama.cpp's programs: its converter, its quantiser and its server."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from prefect_finetune.errors import ExportRefused
from prefect_finetune.launch.processes import stop_trees


def last_words(output: str) -> str:
    """Return the line of a program's output that says why it failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no output"]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def failure_of(*command: object) -> str | None:
    """Run a program, and return why it failed if it did."""
    done = subprocess.run(list(map(str, command)), env=_environment(), capture_output=True, text=True, errors="replace")
    return last_words(done.stderr) if done.returncode else None


class Server:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def _post(self, path: str, **body: Any) -> Any:
        response = self._client.post(path, json=body)
        if response.is_error:
            raise ExportRefused(f"llama-server cannot use the export: {response.text[:300]}")
        return response.json()

    def prompt(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> list[int]:
        """Return the tokens that a chat request would be turned into."""
        text = self._post("/apply-template", messages=messages, **{"tools": tools} if tools else {})["prompt"]
        return list(self._post("/tokenize", content=text, add_special=True)["tokens"])

    def force(self, before: list[int], token: int) -> tuple[float, bool]:
        """Return the loss of one token, and whether the server stops at it.

        The server gives no probabilities for a prompt's tokens. For one that it writes, it gives them without the bias.
        """
        options = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[token, 1e4]]}
        found = self._post("/completion", prompt=before, **options)
        (written,) = found["completion_probabilities"]
        if written["id"] != token or written["logprob"] is None:
            raise ExportRefused("The export gives NaN or infinite outputs in llama.cpp. Serve it with vLLM instead.")
        return min(-written["logprob"], 100.0), found["stop_type"] == "eos"

    def repeat(self, prompt: list[int], token: int, count: int) -> None:
        """Write one token again and again, which takes as long as any answer of that length."""
        self._post("/completion", prompt=prompt, n_predict=count, logit_bias=[[token, 1e4]], cache_prompt=False)


@contextmanager
def serving(file: Path, context: int, threads: int, log_file: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        key = secrets.token_hex()
    options = {"model": file, "host": "127.0.0.1", "port": port, "ctx-size": context, "parallel": 1, "device": "none"}
    words = [word for name, value in (options | {"threads": threads}).items() for word in (f"--{name}", str(value))]
    with log_file.open("w") as log:
        variables = _environment() | {"LLAMA_API_KEY": key}
        process = subprocess.Popen(["llama-server", "--jinja", *words], env=variables, stdout=log, stderr=log)
    headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=None, trust_env=False
        ) as client:
            while not _is_ready(client):
                if process.poll() is not None:
                    cause = last_words(log_file.read_text(errors="replace"))
                    raise ExportRefused(f"llama-server cannot load the export ({cause}). Upgrade llama.cpp.")
                time.sleep(0.1)
            yield Server(client)
    finally:
        stop_trees([process], grace=0)


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
