"""Loading a user's code: a function in a file or a module, or a metric of the `evaluate` library."""

import ast
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from prefect_finetune.errors import FinetuneError, InputError, suggest
from prefect_finetune.formatting import listed
from prefect_finetune.keys import digest, file_digest

Function = Callable[[list[str], list[Any], list[Any]], Any]
"""From inputs, references and outputs to a number for each row or one for all, or to several by their names."""


@contextmanager
def explaining(spec: str, parameter: str = "metrics") -> Iterator[None]:
    try:
        yield
    except FinetuneError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{parameter}: {spec} failed ({type(error).__name__}: {error}). Mend it, or leave it out."
        ) from None


def _imported_by(file: Path, place: PurePath) -> Iterator[PurePath]:
    """Yield every path at which a module that the file imports could be. `place` is the file's own."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = []
        if isinstance(node, ast.ImportFrom):
            package = [*place.parts[: -node.level], *(node.module.split(".") if node.module else [])]
        for alias in node.names:
            module = PurePath(*package, *alias.name.split("."))
            for each in (module, *module.parents[:-1]):
                yield from (each.with_suffix(".py"), each / "__init__.py")


def _file_of(spec: str, folder: Path) -> Path:
    module = spec.rpartition(":")[0]
    return folder / (Path(module).expanduser() if module.endswith(".py") else f"{module.replace('.', '/')}.py")


def code_files(spec: str, folder: Path) -> dict[str, Path]:
    """Return a function's file and then the user's modules that it imports, by the paths that an import looks for.

    A function of an installed package has none.
    """
    file = _file_of(spec, folder)
    found = {PurePath(file.name): file} if file.is_file() else {}
    waiting = list(found)
    while waiting:
        place = waiting.pop()
        for path in _imported_by(found[place], place):
            root = next((root for root in (folder, file.parent) if (root / path).is_file()), None)
            if root and path not in found:
                found[path] = root / path
                waiting.append(path)
    return {path.as_posix(): each for path, each in found.items()}


def load_function(spec: str, folder: Path, parameter: str = "metrics") -> tuple[Callable[..., Any], str]:
    """Return the function and a digest of its code. A file is read afresh, so a worker sees every edit."""
    module, _, name = spec.rpartition(":")
    file = _file_of(spec, folder)
    if module.endswith(".py") and not file.is_file():
        raise InputError(f"{parameter}: there is no file at {file}. Check the path.")
    roots = [str(folder), str(file.parent)]
    sys.path[:0] = roots
    try:
        with explaining(spec, parameter):
            names = runpy.run_path(str(file)) if file.is_file() else vars(import_module(module))
            files = code_files(spec, folder).values() or [Path(names["__file__"])]
            source = digest(list(map(file_digest, files)))
    finally:
        for root in roots:
            sys.path.remove(root)
    if not callable(names.get(name)):
        functions = (each for each, value in names.items() if callable(value))
        raise InputError(f'{parameter}: {module} has no function "{name}". {suggest(name, functions)}')
    return names[name], source


class Module(NamedTuple):
    function: Function
    source: str
    takes_numbers: bool
    """Whether it wants classes by their number."""


def load_evaluate_module(place: str, name: str) -> Module:
    """`place` is a file, or the name of one of the library's own modules. `name` is that of the score to take."""
    import evaluate

    evaluate.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report each use
    with explaining(name):
        module = evaluate.load(place, module_type="metric", keep_in_memory=True)

    def compute(inputs: list[str], references: list[Any], outputs: list[Any]) -> Any:
        scores = module.compute(predictions=outputs, references=references)
        known = [each for each in (name, "score", *(scores if len(scores) == 1 else ())) if each in scores]
        if not known:
            raise InputError(f"metrics: {name} gives {listed(list(scores))}. Name one, as in {name}.{min(scores)}.")
        return scores[known[0]]

    features = module.features[0] if isinstance(module.features, list) else module.features
    takes_numbers = "int" in getattr(features.get("predictions"), "dtype", "")
    return Module(compute, file_digest(Path(inspect.getfile(type(module)))), takes_numbers)
