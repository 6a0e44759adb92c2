"""The task that SkyPilot is given for one job."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.cluster.install import Installation
from prefect_finetune.targets.cluster.shell import exports, path_word

_FOLDER = "~/.prefect-finetune"
_UV = "~/.local/bin/uv"
"""Where SkyPilot puts it on every machine."""

# SkyPilot copies the keys of every cloud that it finds to every machine, except where this setting forbids it.
_CAN_WITHHOLD_KEYS = ("aws", "gcp", "azure", "kubernetes", "oci", "vast", "nebius")
MACHINES_HAVE_A_ROLE = ("aws", "gcp")
"""Elsewhere a machine needs the keys of its own cloud to remove itself."""


@dataclass(frozen=True)
class MachineSettings:
    idle_minutes: int
    disk_gib: int
    python: str | None = None
    torch_index_url: str | None = None
    setup: list[str] = field(default_factory=list)
    most_seconds: float = math.inf
    """That one job may take."""


def _script(request: Request, settings: MachineSettings) -> str:
    """The installation is part of the job, and not of SkyPilot's `setup`, so that the deadline covers it."""
    lines = ["set -e", exports(request.environment), *settings.setup]
    own = Installation(_FOLDER, settings.torch_index_url, _UV)
    if not settings.python:
        lines.append(f"if ! {own.is_there}; then echo Installing the engine.; (\n{own.script}\n); fi")
    python = path_word(settings.python) if settings.python else own.python
    place = '--node="$SKYPILOT_NODE_RANK" --address="$(head -n 1 <<<"$SKYPILOT_NODE_IPS")"'
    needed = 0 if request.emulate_gpus else request.compute.gpus or 0
    node = request.node_command("--any-gpu-type", f"--rented-gpus={needed}")
    return "\n".join([*lines, f"exec {python} {node} {place}\n"])


def _resources(request: Request, settings: MachineSettings) -> dict[str, Any]:
    placement = request.placement
    resources: dict[str, Any] = {
        name: placement[name] for name in ("infra", "instance_type", "accelerators") if name in placement
    }
    return resources | {"use_spot": "spot" in placement, "disk_size": settings.disk_gib}


def _configuration(placement: dict[str, str]) -> list[str]:
    own = placement["infra"].partition("/")[0]
    withheld = [cloud for cloud in _CAN_WITHHOLD_KEYS if cloud != own or cloud in MACHINES_HAVE_A_ROLE]
    settings = [f"{cloud}.remote_identity=NO_UPLOAD" for cloud in withheld]
    if own == "vast" and "spot" in placement:  # SkyPilot would bid whatever the first host that it finds asks
        settings.append(f"vast.create_instance_kwargs.price={placement['price']}")
    return settings


def launch_arguments(request: Request, settings: MachineSettings, deadline: float, folder: Path) -> list[str]:
    """Write the task into `folder`, and return the arguments that run it. At the deadline the job saves and stops."""
    script = folder / "job.sh"
    script.write_text(_script(request, settings))
    limit = f"timeout --foreground --preserve-status --kill-after={LONGEST_STOP_SECONDS}"
    task = {
        "name": f"finetune-{request.token[:8]}",
        "num_nodes": request.compute.nodes,
        "resources": _resources(request, settings),
        "file_mounts": {f"{_FOLDER}/job.sh": str(script)},
        "run": f"left=$(({deadline:.0f} - $(date +%s)))\nexec {limit} $((left > 0 ? left : 1)) bash {_FOLDER}/job.sh\n",
    }
    file = folder / "task.yaml"
    file.write_text(yaml.safe_dump(task))
    options = ["--yes", "--fast", "--down", f"--idle-minutes-to-autostop={settings.idle_minutes}"]
    options += [f"--config={setting}" for setting in _configuration(request.placement)]
    return ["launch", *options, f"--cluster={request.placement['cluster']}", str(file)]
