"""Running bash scripts here or on another machine. A script goes in by standard input, so `ps` shows no secret."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from prefect_finetune.errors import TargetError, Unreachable

_SSH_FAILED = 255
_SSH_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=15",
    "RequestTTY=no",
    "LogLevel=ERROR",
)
_SECRETS = re.compile("PREFECT_|HF_TOKEN|HUGGING_FACE_HUB_TOKEN")
_OF_AN_ALLOCATION = re.compile(r"SLURM_(?!CONF|JWT$|CLUSTERS$)|SLURMD_|SRUN_|PMIX?_|OMPI_COMM_|CUDA_VISIBLE_DEVICES$")
"""A coordinator inside a Slurm job has these, and sbatch and srun would take them for the new job's."""


def without_tracebacks(output: str) -> str:
    """Leave only the last line of each of Python's tracebacks, which is its cause."""
    return re.sub(r"^Traceback \(most recent call last\):\n(?:  .*\n)*", "", output, flags=re.MULTILINE)


def cause_in(output: str) -> str:
    return " ".join(without_tracebacks(output).strip().splitlines()[-4:])


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str

    @property
    def error_text(self) -> str:
        return cause_in(self.err.strip() or self.out) or f"status {self.status}"

    def require(self, doing: str) -> str:
        if self.status:
            raise TargetError(f"{doing}: {self.error_text}")
        return self.out


@dataclass(frozen=True)
class Login:
    """Whatever is unset comes from the user's SSH configuration."""

    user: str | None = None
    private_key: str | None = field(default=None, repr=False)
    known_hosts: str | None = None
    config_file: str | None = None

    @contextmanager
    def options(self) -> Iterator[list[str]]:
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        options += ["-l", self.user] if self.user else []
        options += ["-F", str(Path(self.config_file).expanduser())] if self.config_file else []
        with tempfile.TemporaryDirectory() as folder:
            for option, text in (("IdentityFile", self.private_key), ("UserKnownHostsFile", self.known_hosts)):
                if text:
                    file = Path(folder, option)
                    file.touch(0o600)
                    file.write_text(f"{text.strip()}\n")
                    options += ["-o", f'{option}="{file}"']
            yield [*options, "-o", "IdentitiesOnly=yes"] if self.private_key else options


def without_secrets() -> dict[str, str]:
    """This process's environment, for a program that may pass it on to other machines."""
    withheld = [_SECRETS, _OF_AN_ALLOCATION] if "SLURM_JOB_ID" in os.environ else [_SECRETS]
    return {name: value for name, value in os.environ.items() if not any(p.match(name) for p in withheld)}


def path_word(path: str) -> str:
    """A path as one word of a script. A leading ~ is the home folder over there."""
    return '"$HOME"/' + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in variables.items())


@dataclass(frozen=True)
class Shell:
    host: str | None = None
    """[USER@]HOST[:PORT], or None for this machine."""
    login: Login = Login()

    def _ssh(self, options: list[str]) -> list[str]:
        return ["ssh", *options, "--", f"ssh://{self.host}" if ":" in str(self.host) else str(self.host)]

    def _run(self, command: list[str], script: str, seconds: float) -> Finished:
        try:
            done = subprocess.run(
                command,
                input=script.encode(),
                capture_output=True,
                timeout=seconds,
                env=without_secrets(),
                start_new_session=True,
            )
        except FileNotFoundError:
            raise TargetError(f"{command[0]} is not installed on this machine. Install it.") from None
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{self.host or 'This machine'} gave no answer within {seconds:g} s.") from None
        return Finished(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))

    def run(self, script: str, seconds: float = 60, login_shell: bool = False) -> Finished:
        # In brackets, all of it is read before any runs: a cut connection runs nothing, and no command eats the rest.
        script = f"(\n{script}\n) </dev/null\n"
        bash = ["bash", "-ls" if login_shell else "-s"]
        if not self.host:
            return self._run(bash, script, seconds)
        with self.login.options() as options:
            done = self._run([*self._ssh(options), *bash], script, seconds)
        if done.status != _SSH_FAILED:
            return done
        if "Host key verification failed" in done.err:
            raise Unreachable(
                f"The host key of {self.host} is unknown, or has changed. Check it with the machine's owner, "
                "then add it to known_hosts, or to the target's field of that name."
            )
        raise Unreachable(f"Cannot reach {self.host}: {done.error_text.rstrip('.')}.")

    @property
    def address(self) -> str:
        """The host's name, once the SSH configuration has had its say."""
        with self.login.options() as options:
            settings = self._run(self._ssh(["-G", *options]), "", 20).out.splitlines()
        return next((line.split()[1] for line in settings if line.startswith("hostname ")), str(self.host))
