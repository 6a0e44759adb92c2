"""SkyPilot's command line. It pins packages that we cannot, so it lives in an environment of its own."""

import json
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_finetune.errors import TargetError
from prefect_finetune.targets.cluster.shell import cause_in, without_secrets

OLDEST = (0, 14)
_SECONDS = 600
_TRIES_TO_END = 3
_PAUSE_SECONDS = 5


def plain(output: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output)


def cause_of(output: str) -> str:
    """SkyPilot's exception, without the hints that follow it."""
    errors = re.findall(r"^[\w.]+Error: (.*(?:\n(?!To fix|Hint).+){0,3})", output, re.MULTILINE)
    return cause_in(errors[-1] if errors else output)


@dataclass(frozen=True)
class Sky:
    program: str
    clouds: list[str]

    @property
    def _advice(self) -> str:
        wanted = f"skypilot[{','.join(self.clouds)}]>={'.'.join(map(str, OLDEST))}"
        return f"Install it apart from this package: uv tool install --with pip '{wanted}'. Or set sky_command."

    def start(self, *words: str, output: Any, secrets: dict[str, str] | None = None) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                [Path(self.program).expanduser(), *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=without_secrets() | {"PYTHONUNBUFFERED": "1"} | (secrets or {}),
                cwd=Path.home(),  # its server starts with the first command, and outlives a run's temporary folder
                start_new_session=True,
            )
        except OSError as error:
            raise TargetError(f"SkyPilot's `{self.program}` cannot be run ({error.strerror}). {self._advice}") from None

    def run(self, *words: str) -> str:
        with self.start(*words, output=subprocess.PIPE) as process:
            try:
                output = plain(process.communicate(timeout=_SECONDS)[0].decode(errors="replace"))
            except subprocess.TimeoutExpired:
                process.kill()
                raise TargetError(f"`sky {words[0]}` gave no answer within {_SECONDS} s.") from None
        if process.returncode:
            raise TargetError(f"`sky {words[0]}` failed: {cause_of(output)}")
        return output

    def ask(self, *words: str) -> Any:
        """Return a command's JSON, which may stand among notices."""
        output = self.run(*words, "--output", "json")
        start = re.search(r"^(\[\]?|\{\}?)$", output, re.MULTILINE)
        if not start:
            raise TargetError(f"`sky {words[0]}` gave no JSON: {cause_in(output)}")
        return json.JSONDecoder().raw_decode(output, start.start())[0]

    def clusters(self, *names: str) -> list[dict[str, Any]]:
        """Return the clusters of these names or patterns, as the clouds have them now."""
        return list(self.ask("status", "--refresh", *names))

    def end(self, names: list[str]) -> None:
        """`sky down` can end with status 0 and leave a cluster, so only the cluster's absence counts."""
        for tries in range(_TRIES_TO_END):
            time.sleep(tries * _PAUSE_SECONDS)
            with suppress(TargetError):
                self.run("down", "--yes", *names)
            with suppress(TargetError):
                names = [cluster["name"] for cluster in self.clusters(*names)]
            if not names:
                return
        raise TargetError(f"SkyPilot could not end {', '.join(names)}. `sky down {names[0]}` says why.")

    def require_version(self) -> str:
        found = re.search(r"version (\d+)\.(\d+)\S*", self.run("--version"))
        if not found or (int(found[1]), int(found[2])) < OLDEST:
            raise TargetError(f"`{self.program}` is {found[0] if found else 'no version'} of SkyPilot. {self._advice}")
        return found[0]

    def enabled_clouds(self) -> list[str]:
        """Return those of the clouds that SkyPilot can rent from."""
        workspaces = self.ask("check", *self.clouds, "huggingface")
        able = {name.lower(): what for each in workspaces.values() for name, what in each.items()}
        if "huggingface" in able:
            raise TargetError(
                "This SkyPilot would copy your Hub token to every machine. "
                f"Remove huggingface_hub from its environment and run `sky api stop`. {self._advice}"
            )
        return [cloud for cloud in self.clouds if "compute" in able.get(cloud, ())]
