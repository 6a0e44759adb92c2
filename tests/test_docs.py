"""The manual against the code. test_install.py runs the README's commands."""

import re
import shlex

import pytest

from prefect_finetune.cli import main
from prefect_finetune.cli.output import parse_parameters
from prefect_finetune.coordinator.presets import bundled_presets, read_preset
from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.targets.saved import BACKENDS
from tests.support.environment import ROOT
from tests.support.processes import command as run
from tests.support.reference import commands_of, reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference(), "run `make reference`"


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
    assert page.name == "README.md" or f"- {page.name}\n" in (ROOT / "mkdocs.yml").read_text()


def manual_of(release):
    if not release:
        return "".join(page.read_text() for page in PAGES)
    if (found := run("git", "grep", "-h", "", release, "--", "README.md", "docs/*.md", cwd=ROOT)).status:
        pytest.skip(f"this copy's history lacks {release}")
    return found.out


@pytest.mark.parametrize("release", [None, "74b442a"])
def test_every_command_in_the_manual_is_valid(release):
    manual = manual_of(release)
    blocks = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    lines = [line.strip() for block in blocks for line in re.split("\n|&&", block)]
    lines += re.findall(r"`(prefect-finetune [^`]*-p [^`]*)`", manual)
    lines = [re.sub("^prefect deployment run", "prefect-finetune run", line).replace(" --watch", "") for line in lines]
    lines = [line for line in lines if "finetune/tickets" not in line]  # the tutorial's own deployment
    ours = [shlex.split(line, comments=True) for line in lines if line.startswith("prefect-finetune ")]
    assert len(ours) > 40
    assert [line for line in lines if re.search(r"\S# ", line)] == [], "a shell needs a space before a comment"
    for words in ours:
        path, command = next(each for each in commands_of(main) if f"{' '.join(words)} ".startswith(f"{each[0]} "))
        given = command.make_context(path, words[len(path.split()) :]).params
        values = parse_parameters(given.get("parameters", ()))
        if command.name in ("run", "plan") and (name := given["name"]) != "NAME":
            if name in bundled_presets():
                name, values = read_preset(name).deployment, values | {"preset": name}
            find_deployment(name).flow.validate_parameters(values)
        elif command.name == "add":
            block = BACKENDS[given["backend"]]
            block(**values)
            for gone in values.keys() - block.model_fields.keys():
                assert release, gone
                assert f"`{gone}`" in (ROOT / "CHANGELOG.md").read_text(), "a break needs its upgrade step"


def test_every_field_of_a_target_is_in_the_manual():
    text = "".join(
        (ROOT / f"docs/{name}.md").read_text()
        for name in ("targets", "docker", "clusters", "aws", "clouds", "kubernetes")
    )
    assert [field for kind in BACKENDS.values() for field in kind.model_fields if f"`{field}`" not in text] == []


def test_the_manual_shows_each_example():
    shown = re.findall(r'^--8<-- "(.*)"$', (ROOT / "docs/examples.md").read_text(), re.MULTILINE)
    assert {ROOT / path for path in shown} == {
        each for each in ROOT.glob("examples/*.py") if "@flow" in each.read_text()
    }
