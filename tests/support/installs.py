"""This package as a stranger gets it: built from a copy of the checkout, and installed outside it."""

import os
import shutil
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.environment import ROOT
from tests.support.processes import command


def must(*words, **options):
    done = command(*words, **options)
    assert done.status == 0, done.out + done.err
    return done


def clone(folder):
    """A repository of the working tree as it is now."""
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", *ignored))
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        must("git", *words, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


def _needs(package, extras, found):
    for requirement in map(Requirement, package.requires or ()):
        wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if wanted and (key := (requirement.name, *sorted(requirement.extras))) not in found:
            found[key] = distribution(requirement.name)
            _needs(found[key], requirement.extras, found)
    return found.values()


def clean_environment(folder, metadata):
    """It has what a package's metadata asks for and no more. Those are linked, since torch takes minutes to install."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in _needs(Distribution.at(metadata), (), {}):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    script = Path(sys.executable).with_name("prefect")
    shutil.copy(script, folder / "bin")
    (folder / "bin/prefect").write_text(f"#!{folder}/bin/python\n" + script.read_text().partition("\n")[2])
    return packages


def install(environment, source):
    """With no index, pip fails if the environment lacks a requirement."""
    options = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    must(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", *options, source)
