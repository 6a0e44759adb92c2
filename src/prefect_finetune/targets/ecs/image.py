"""Building the job's image and pushing it to ECR."""

import base64
import json
import math
import shutil
import subprocess
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from urllib3.exceptions import HTTPError

from prefect_finetune import __version__
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.formatting import describe_mib
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.targets.ecs.api import Aws

_INPUTS = ["Dockerfile", "pyproject.toml", "constraints.txt"]
_FOLDERS = ["src/prefect_finetune", "blocks", "deployments", "flows", "tasks"]
_PLATFORM = "linux/amd64"
_BUILDX = ["docker", "buildx"]
_PROGRESS_SECONDS = 10
_SILENT_SECONDS = 1800
"""The engine says nothing while it installs torch."""


def source_folder(given: Path | None) -> Path:
    """The checkout to build from: the one given, or the one that this package was installed from."""
    origin = json.loads(distribution("prefect-finetune").read_text("direct_url.json") or "{}").get("url", "")
    folder = given or (Path(url2pathname(urlsplit(origin).path)) if origin.startswith("file:") else None)
    if folder is None or not all((folder / name).exists() for name in [*_INPUTS, *_FOLDERS]):
        raise InputError(
            "The image is built from a checkout of prefect-finetune, and none was found. "
            "Give its folder with --source, or a ready image with --image."
        )
    return folder.resolve()


def image_tag(source: Path) -> str:
    """The version and a digest of what goes in, so that an unchanged image is not built twice."""
    files = [source / name for name in _INPUTS]
    files += [file for name in _FOLDERS for file in (source / name).rglob("*") if file.suffix in (".py", ".yaml")]
    return f"{__version__}-{digest({file.relative_to(source).as_posix(): file_digest(file) for file in files})[:12]}"


def _needs_buildx(client: Any) -> bool:
    """The engine's own builder cannot build for another processor, as it would have to on Apple silicon."""
    return bool(client.version()["Arch"] != "amd64")


def _require_logins() -> None:
    """Docker's library sends all of the user's logins with a build, and so runs every credential helper."""
    import docker

    try:
        with warnings.catch_warnings(action="ignore"):  # of a missing helper, which is raised too
            docker.auth.load_config().get_all_credentials()
    except (docker.errors.DockerException, docker.credentials.StoreError, ValueError) as error:
        raise TargetError(
            f"Docker's credential helper does not work ({error}). Mend it, or set DOCKER_CONFIG to a folder whose "
            "config.json holds {}; the image needs none of your logins."
        ) from None


def require_engine() -> None:
    import docker

    remedy = "give a ready image with --image, or use --no-build and push it from another machine."
    try:
        with closing(docker.from_env(timeout=20)) as client:
            needs_buildx = _needs_buildx(client)
    except (docker.errors.DockerException, OSError) as error:
        raise TargetError(
            f"Building the image needs a Docker engine, and none answers ({error}). Start one, {remedy}"
        ) from None
    if not needs_buildx:
        _require_logins()
    elif not (shutil.which("docker") and subprocess.run([*_BUILDX, "version"], capture_output=True).stdout):
        raise TargetError(f"Building an x86-64 image on this processor needs `docker buildx`. Install it, {remedy}")


def _follow(events: Iterable[dict[str, Any]], tell: Callable[[str], None]) -> None:
    """Show the build's steps and, now and then, how much has been pushed."""
    sent = {}
    told_at = -math.inf
    for event in events:
        if "error" in event:
            raise TargetError(event["error"])
        if event.get("stream", "").startswith("Step "):
            tell(event["stream"].strip())
        if event.get("status") == "Pushing":
            sent[event["id"]] = event["progressDetail"].get("current", 0)
            if time.monotonic() - told_at > _PROGRESS_SECONDS:
                told_at = time.monotonic()
                tell(f"Pushed {describe_mib(sum(sent.values()) // 2**20)}.")


def build_and_push(aws: Aws, source: Path, image: str, tell: Callable[[str], None]) -> None:
    import docker

    try:
        with closing(docker.from_env(timeout=_SILENT_SECONDS)) as client:
            if _needs_buildx(client):
                subprocess.run(
                    [*_BUILDX, "build", f"--platform={_PLATFORM}", "--load", "-t", image, source], check=True
                )
            else:
                _follow(client.api.build(str(source), tag=image, platform=_PLATFORM, rm=True, decode=True), tell)
            (grant,) = aws.call("ecr", "get_authorization_token")["authorizationData"]
            user, _, password = base64.b64decode(grant["authorizationToken"]).decode().partition(":")
            # Given with the push, since after a plain login an old one in the user's credential store would win.
            login = {"username": user, "password": password}
            _follow(client.api.push(image, auth_config=login, stream=True, decode=True), tell)
    except (TargetError, docker.errors.DockerException, subprocess.CalledProcessError, HTTPError, OSError) as error:
        raise TargetError(
            f"The image could not be built or pushed: {str(error).rstrip('.')}. The stack is kept; run this again."
        ) from None
