"""Starting and stopping the server."""

import ipaddress
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import uvicorn

from prefect_finetune.client.loaded import loaded
from prefect_finetune.client.location import current_store
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.launch.engine import Listen
from prefect_finetune.serve.batching import Answered, Batcher, Request
from prefect_finetune.serve.following import Follower
from prefect_finetune.serve.routes import Service, make_app
from prefect_finetune.settings import PREFIX, current_settings
from prefect_finetune.spec.parameters import Predicting

_SHORTEST_TOKEN = 16
_STOP_SECONDS = 60


def _listening_socket(host: str, port: int, token: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (token or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"--host: other machines could reach {host}, so it needs a token. Set {PREFIX}SERVE_TOKEN."
            )
        listening = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"Port {port} of {host} cannot be used ({error.strerror}). Check --port and --host.") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer would wait 40 ms for an ACK
    return listening


@contextmanager
def _row_log(file: Path | None) -> Iterator[Callable[[Request, Answered], None]]:
    """Each request is one write to the end of the file, which is opened anew so that it can be rotated."""

    def append(lines: str) -> None:
        assert file
        with open(file, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as log:
            log.write(lines.encode())

    def log(request: Request, answered: Answered) -> None:
        served = {"served_at": datetime.now(UTC).isoformat(timespec="seconds"), "served_by": answered.model}
        try:
            append("".join(f"{json.dumps(record | served)}\n" for record in request.records))
        except OSError as error:  # a full disk must not stop the answers
            logging.getLogger(__name__).warning("Rows were not logged: %s", error)

    if file is None:
        yield lambda *_: None
        return
    if file.suffix != ".jsonl":
        raise InputError(f'--log: "{file}" does not end in .jsonl. Give such a file.')
    try:
        append("")
    except OSError as error:
        raise InputError(f'--log: "{file}" cannot be written ({error.strerror}). Give another file.') from None
    yield log


@contextmanager
def serving(
    reference: str,
    predicting: Predicting,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    log: Path | None = None,
    gpus: int | None = None,
    trust_remote_code: bool = False,
    listen: Listen = lambda _: None,
    tell: Callable[[str], object] = lambda _: None,
) -> Iterator[str]:
    """Yield the server's URL once it answers. It ends after the requests that it has taken."""
    saved = current_settings().serve_token
    token = token or (saved.get_secret_value() if saved else None)
    if token and len(token) < _SHORTEST_TOKEN:
        raise InputError(f"The token must have {_SHORTEST_TOKEN} characters or more. `openssl rand -hex 16` makes one.")
    store = current_store()
    load = partial(loaded, store, predicting=predicting, gpus=gpus, trust_remote_code=trust_remote_code, listen=listen)
    with ExitStack() as stack:
        listening = stack.enter_context(_listening_socket(host, port, token))
        log_rows = stack.enter_context(_row_log(log))
        batcher = Batcher(predicting)
        stack.callback(batcher.close)
        follower = Follower(store, reference, batcher, load, tell)
        stack.callback(follower.close)
        app = make_app(Service(batcher, follower, token, log_rows))
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_STOP_SECONDS)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        address, port = listening.getsockname()[:2]
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            if not thread.is_alive():
                raise TargetError("The server did not start. Run it again with --verbose.")
            time.sleep(0.01)
        yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
