"""The names that programs may rely on, as lines in tests/public.txt. `make record` adds lines, and never drops one."""

import os

from filelock import FileLock

from tests.support.environment import ROOT

FILE = ROOT / "tests/public.txt"
RECORDING = bool(os.environ.get("FINETUNE_TEST_RECORD"))


def assert_public(section, names):
    lines = {f"{section}: {name}" for name in names}
    if RECORDING:
        with FileLock(ROOT / ".pytest_cache/public.lock"):
            FILE.write_text("".join(f"{line}\n" for line in sorted({*FILE.read_text().splitlines(), *lines})))
    promised = {line for line in FILE.read_text().splitlines() if line.startswith(f"{section}: ")}
    assert sorted(promised - lines) == [], "these are public, and have gone or changed"
    assert sorted(lines - promised) == [], "these are new: `make record` makes them public"


def key_paths(value, path=""):
    """The path of everything inside the value."""
    if isinstance(value, dict):
        inside = [(f"{path}.{key}", each) for key, each in value.items()]
    else:
        inside = [(f"{path}[]", each) for each in value] if isinstance(value, list) else []
    return {found for place, each in inside for found in (place, *key_paths(each, place))}


def assert_public_json(command, value):
    assert_public(f"json {command}", key_paths(value))
    return value


def commands_of(group, path="prefect-finetune"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command
