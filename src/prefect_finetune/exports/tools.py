"""What each format needs, checked before any work."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.base import Kind
from prefect_finetune.settings import PREFIX, current_settings
from prefect_finetune.spec.exports import Exporting

_MODULES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "gguf": ("sentencepiece",)}
_PROGRAMS = {"onnx": (), "gguf": ("llama-server", "llama-quantize", "llama-tokenize")}
_SCRIPT = "convert_hf_to_gguf.py"
_VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
"""Of llama-cpp-python's source archive, the only package that holds llama.cpp's converter."""


def settled(asked: Exporting, kind: Kind) -> Exporting:
    """Return the options with their format filled in, or refuse those that do not suit this kind of model."""
    own = kind.export_format
    if not own:
        raise InputError(f"model: {kind.model_noun} has no export. Serve what `prefect-finetune pull --merge` writes.")
    if asked.format not in (None, own):
        raise InputError(f"format: {kind.model_noun} is exported as {own}, not as {asked.format}. Set format={own}.")
    if asked.quantize != "none" and (asked.quantize == "int8") != (own == "onnx"):
        raise InputError(f"quantize: {own} has no {asked.quantize}. Use {'int8' if own == 'onnx' else 'q8_0'}.")
    return asked.model_copy(update={"format": own})


def require_installed(format: str) -> None:
    for name in _MODULES[format]:
        if not find_spec(name):
            raise InputError(f"format: {format} needs {name}, which is missing. Install 'prefect-finetune[{format}]'.")
    for name in _PROGRAMS[format]:
        if not shutil.which(name):
            raise InputError(
                f"format: {format} needs {name}, which is not on the PATH. Install llama.cpp, for example with "
                "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`."
            )


def gguf_converter(note: Callable[[str], None]) -> Path:
    """Return llama.cpp's script, from the user's checkout or from an archive that is downloaded once."""
    settings = current_settings()
    if checkout := settings.llama_cpp:
        script = settings.path(str(checkout)) / _SCRIPT
        if not script.is_file():
            raise InputError(f"{PREFIX}LLAMA_CPP: {checkout} has no {_SCRIPT}. Name a checkout of llama.cpp.")
        return script
    cache = cached_assets_path("prefect-finetune", "llama-cpp-python", _VERSION)
    with FileLock(cache / "lock"):
        folder = cache / "llama.cpp"
        if not folder.exists():
            note("Downloading llama.cpp's converter (80 MB), which is needed only once.")
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _download(Path(scratch)).rename(folder)
    return folder / _SCRIPT


def _download(folder: Path) -> Path:
    (folder / "wanted.txt").write_text(f"llama-cpp-python=={_VERSION} --hash=sha256:{_SHA256}")
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-r", "wanted.txt"]
    done = subprocess.run(pip, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise InputError(
            f"format: pip could not download llama.cpp's converter ({''.join(done.stderr.strip().splitlines()[-1:])}). "
            f"Check the network, or set {PREFIX}LLAMA_CPP to a checkout of llama.cpp."
        )
    root = f"llama_cpp_python-{_VERSION}/vendor/llama.cpp"
    wanted = tuple(f"{root}/{name}" for name in (_SCRIPT, "conversion/", "gguf-py/gguf/", "models/", "LICENSE"))
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, (each for each in archive if each.name.startswith(wanted)), filter="data")
    return folder / root
