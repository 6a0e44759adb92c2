"""`python fork_server.py SOCKET` imports torch or Prefect once, and forks for each command that it is handed.

It never imports this package, so every command still loads the code under test itself.
"""

import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

LIBRARIES = {
    "engine": [
        *(
            "accelerate",
            "bitsandbytes",
            "boto3",
            "deepspeed",
            "peft",
            "pyarrow.parquet",
            "scipy.sparse",
            "torch._dynamo",
        ),
        *(
            "torch.distributed.run",
            "torch.distributed.fsdp",
            "torch.distributed.tensor.parallel",
            "torch._inductor.config",
            "transformers.models.bert.tokenization_bert",
        ),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "bert", "llama")),
    ],
    "prefect": [
        *("sklearn.feature_extraction.text", "sklearn.linear_model", "sklearn.svm"),
        *("prefect.main", "prefect.flow_engine", "prefect.artifacts", "prefect.deployments", "prefect.workers.process"),
        *(
            "prefect.server.api.server",
            "prefect_aws",
            "prefect_docker.worker",
            "prefect_kubernetes",
            "matplotlib.figure",
            "pandas",
            "pyarrow.parquet",
            "scipy.stats",
        ),
    ],
}


def _watch(connection, forked, words):
    """Report how the forked process ends, or kill it if its proxy goes first."""

    # A launcher kills torchrun together with its ranks, which it cannot find behind the proxy.
    has_ranks = "torch.distributed.run" in words

    def kill_with_proxy():
        with suppress(OSError):
            connection.recv(1)
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(forked)
            for each in [*(process.children() if has_ranks else ()), process]:
                each.kill()

    if words[-1].endswith("job.json"):  # one that trains until a test has seen something should not delay that
        threading.Timer(15, os.setpriority, (os.PRIO_PROCESS, forked, 10)).start()
    threading.Thread(target=kill_with_proxy, daemon=True).start()
    with suppress(OSError):
        connection.sendall(b"%d\n" % forked)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]))
    os._exit(0)


def _take_over(request, streams):
    """Give this process the proxy's streams, folder, processors, network and environment."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    proxy = Path("/proc", str(request["pid"]))
    os.chdir(proxy / "cwd")
    os.sched_setaffinity(0, os.sched_getaffinity(request["pid"]))
    if (network := proxy / "ns/net").readlink() != Path("/proc/self/ns/net").readlink():
        with network.open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[1:1] = os.environ["PYTHONPATH"].split(os.pathsep)
    tempfile.tempdir = None
    if os.environ.get("PYTHONWARNINGS") == "ignore":
        warnings.simplefilter("ignore")
    if "torch" in sys.modules:
        os.environ.pop("FINETUNE_RANK_CORES", None)  # a rank that is bound would wait behind another test
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        import_module("transformers").logging.set_verbosity(os.environ.get("TRANSFORMERS_VERBOSITY", "warning").upper())
        if "FINETUNE_TEST_COLLECTIVES" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _record_collectives_at_exit(os.environ["FINETUNE_TEST_COLLECTIVES"])
    else:
        kube_config = sys.modules["kubernetes_asyncio.config.kube_config"]  # which read this as it was imported
        kube_config.KUBE_CONFIG_DEFAULT_LOCATION = os.environ.get("KUBECONFIG", os.devnull)
        import_module("prefect.context").refresh_global_settings_context()
        import_module("prefect.logging.configuration").setup_logging(incremental=False)


def _record_collectives_at_exit(folder):
    """Keep the names of a rank's last collectives, from torch's own flight recorder, if it ends well."""
    leave = os._exit

    def record_and_leave(status):
        if not status:
            trace = json.loads(sys.modules["torch"]._C._distributed_c10d._dump_fr_trace_json())
            names = [entry["profiling_name"] for entry in trace.get("entries", [])]
            with suppress(FileNotFoundError):  # its test is over
                Path(folder, f"{os.getpid()}.json").write_text(json.dumps(names))
        leave(status)

    os._exit = record_and_leave


def serve(address):
    """Returns in each forked process, with its request."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(address))
    listener.listen(64)
    select.select([listener], [], [])  # a run of tests that starts no such process pays for no import
    gc.disable()
    os.environ["DS_ACCELERATOR"] = "cpu"
    for name in LIBRARIES[address.name]:
        import_module(name)
    assert "prefect_finetune" not in sys.modules
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            streams = socket.recv_fds(connection, 1, 3)[1]
            with connection.makefile() as lines:
                request = json.loads(lines.readline())
            if forked := os.fork():
                for stream in streams:
                    os.close(stream)
                address.with_name(str(request["pid"])).write_text(str(forked))
                _watch(connection, forked, request["words"])
        _take_over(request, streams)
        return request


if __name__ == "__main__":
    request = serve(Path(sys.argv[1]))
    words, sys.path[0] = request["words"], "/nonexistent" if request["safe_path"] else str(Path.cwd())
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).parent)
        runpy.run_path(words[0], run_name="__main__")
