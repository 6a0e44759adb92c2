"""Installing the engine on a host: this very code, and the libraries at the versions that are here."""

import base64
import io
import re
import shlex
import sysconfig
import tarfile
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version
from itertools import chain
from pathlib import Path

import prefect_finetune
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.targets.cluster.shell import path_word

_EXTRAS = re.compile(r'extra == "(deepspeed|liger|mlflow|tensorboard|wandb)"')


@cache
def _sources() -> dict[str, Path]:
    root = Path(prefect_finetune.__file__).parent
    return {f"prefect_finetune/{file.relative_to(root).as_posix()}": file for file in sorted(root.rglob("*.py"))}


def requirements() -> list[str]:
    """Return the pins without Prefect, and without a suffix such as +cpu, so that pip takes the host's build."""
    wanted = [each for each in requires("prefect-finetune") or () if "extra" not in each or _EXTRAS.search(each)]
    pins = []
    for name in (re.split(r"[^\w.-]", each)[0] for each in wanted if not each.startswith("prefect")):
        with suppress(PackageNotFoundError):
            pins.append(f"{name}=={version(name).partition('+')[0]}")
    return sorted(set(pins))


class Installation:
    """Both parts have folders named for their content, so each is made once, and an upgrade harms no running job."""

    def __init__(self, folder: str, torch_index_url: str | None = None, uv: str | None = None) -> None:
        """With `uv`, the path of that program, the host needs no Python of its own."""
        self._uv = uv and path_word(uv)
        code = digest({name: file_digest(file) for name, file in _sources().items()})
        self._installs = [requirements()]
        if torch_index_url:  # first, so that the rest finds torch in place
            torch = next(pin for pin in requirements() if pin.startswith("torch=="))
            self._installs.insert(0, [f"--index-url={torch_index_url}", torch])
        self._venv = path_word(f"{folder}/environments/{digest(list(chain(*self._installs)))[:12]}")
        self._code = path_word(f"{folder}/code/{code[:12]}")

    @property
    def is_there(self) -> str:
        """A command that succeeds if it is."""
        return f"test -e {self._venv}/ready -a -e {self._code}/ready"

    @property
    def python(self) -> str:
        return f'env PYTHONPATH={self._code}"${{PYTHONPATH:+:$PYTHONPATH}}" {self._venv}/bin/python'

    @property
    def script(self) -> str:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for name, file in _sources().items():
                tar.add(file, name)
        venv = self._venv
        code = self._code
        pip = f"{venv}/bin/python -m pip install --quiet --disable-pip-version-check"
        create = f"""python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("python3 is older than 3.11.")'
  python3 -m venv --clear {venv}"""
        if self._uv:
            create = f"{self._uv} venv --quiet --clear --python {sysconfig.get_python_version()} {venv}"
            pip = f"{self._uv} pip install --quiet --python {venv}"
        installs = "\n  ".join(f"{pip} {shlex.join(arguments)}" for arguments in self._installs)
        return f"""set -e
mkdir -p {venv} {code}
exec 9>{venv}.lock
flock 9
if ! test -e {venv}/ready; then
  {create}
  {installs}
  touch {venv}/ready
fi
if ! test -e {code}/ready; then
  printf %s {base64.b64encode(archive.getvalue()).decode()} | base64 -d | tar -xzm --no-same-owner -C {code}
  touch {code}/ready
fi"""
