"""The Prefect UI in headless Chromium, with the store in a private bucket. Screenshots go to the test's folder."""

import re
import shutil
import uuid

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from prefect_finetune import blocks
from prefect_finetune.blocks import FinetuneStore, HuggingFaceCredentials, LlmEndpoint
from prefect_finetune.blocks.documents import documents_of, find, save
from prefect_finetune.targets import block_of
from tests.support import missing
from tests.support.environment import STORE
from tests.support.processes import wait_for
from tests.support.samples import make_data
from tests.support.site import Site

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.xdist_group("browser")]
_PATIENCE = 180_000
_SWITCHES_THAT_MAY_BE_UNSET = ("calibrate", "cross_validate", "gradient_checkpointing")
_ONLY_LOOPBACK = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"),
]


@pytest.fixture
def site(tmp_path, s3_url):
    site = Site(tmp_path, **{STORE: f"s3://tests/{uuid.uuid4().hex}", "AWS_ENDPOINT_URL_S3": s3_url})
    with site.up():
        yield site


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium is not installed")
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_ONLY_LOOPBACK)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(_PATIENCE)
        yield page
        browser.close()


def log_in(site, page):
    ui = site.url.replace("/api", "/v2")
    page.goto(ui)
    page.locator("input[type=password]").fill(site.password)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Deployments").first).to_be_visible()
    return ui


def start_from_the_form(page, values):
    main = page.get_by_role("main")
    expect(main.get_by_text("Each step learns from this many rows, over all GPUs together.")).to_be_visible()
    labels = re.findall(r"^(\w+)\s*\(Optional\)", main.inner_text(), re.MULTILINE)
    assert labels[:6] == ["task", "data", "model", "gpus", "epochs", "lr"]
    assert main.get_by_text('Property is type "None"').count() == len(_SWITCHES_THAT_MAY_BE_UNSET)

    page.get_by_role("button", name="Select task").click()
    expect(page.get_by_role("option")).to_have_count(9)
    page.get_by_role("option", name="rte").click()
    page.keyboard.press("Escape")
    for name, value in values.items():
        page.get_by_label(f"{name} (Optional)", exact=True).fill(str(value))
    name = page.get_by_role("textbox", name="Run Name").input_value()
    page.get_by_role("button", name="Submit").click()
    return name


def test_a_run_from_the_form_to_its_artifacts(site, page, s3_url, tmp_path, tiny_model):
    ui = log_in(site, page)
    data = make_data(tmp_path / "rows", "rte", validation=20)
    page.goto(f"{ui}/deployments/deployment/{site.api.read_deployment_by_name('finetune/glue').id}/run")
    values = {"data": data, "model": shutil.copytree(tiny_model, tmp_path / "tiny"), "gpus": 0}
    given = start_from_the_form(page, values | {"max_steps": 40, "lr": 0.003})
    (run,) = wait_for(site.api.read_flow_runs, "the run")
    page.goto("about:blank")  # the graph redraws without end, on the processors that training needs

    result = site.result(run.id)
    accuracy = f"{result['metrics']['validation']['accuracy']:.3f}"
    assert result["run"] == f"rte_tiny_{given}"
    assert result["training"]["steps"] == 40
    assert httpx.get(result["report"].replace("s3:/", s3_url), trust_env=False).status_code == 403

    with page.expect_response(re.compile("/graph-v2")) as graph:
        page.goto(f"{ui}/runs/flow-run/{run.id}?tab=Artifacts")
    nodes = dict(graph.value.json()["nodes"])
    after = {node["label"]: {nodes[each["id"]]["label"] for each in node["parents"]} for node in nodes.values()}
    assert after["fine-tune"] == {"download"}
    assert after["evaluate"] == {"download", "fine-tune"}
    main = page.get_by_role("main")
    for shown in (main.locator("canvas"), main.get_by_text(result["run"]), main.get_by_text("Completed").first):
        expect(shown).to_be_visible()
    expect(main.get_by_text(f"accuracy {accuracy} on validation")).to_be_visible()
    page.screenshot(path=tmp_path / "run.png")
    keys = ("summary", "metrics", "per-class", "progress-fine-tune", "confusion-matrix", "loss-curve")
    links = {key: main.get_by_role("link").filter(has_text=key).get_attribute("href") for key in keys}

    def open_artifact(key):
        page.goto(ui.removesuffix("/v2") + links[key])
        return page.get_by_role("tabpanel")

    for key in ("summary", "metrics"):
        expect(open_artifact(key).get_by_role("cell", name=accuracy, exact=True)).to_be_visible()
    expect(open_artifact("per-class").get_by_role("cell", name="not_entailment")).to_be_visible()
    expect(open_artifact("progress-fine-tune").get_by_text("Progress: 100%")).to_be_visible()
    for key in ("confusion-matrix", "loss-curve"):
        picture = open_artifact(key).get_by_alt_text("artifact-image")
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
    page.screenshot(path=tmp_path / "curve.png")


def test_every_block_survives_its_own_form_and_a_run_follows(site, page, tmp_path, data, tiny_model):
    ui = log_in(site, page)
    targets = {
        "docker": {"image": "trainer:1"},
        "ecs": {"cluster": "gpus", "image": "trainer:1"},
        "kubernetes": {"image": "trainer:1"},
        "slurm": {"partition": "gpu"},
        "ssh": {"hosts": ["gpu1"]},
        "sky": {"clouds": ["gcp"]},
    }
    with temporary_settings({PREFECT_API_URL: site.url, PREFECT_API_AUTH_STRING: site.password}):
        for backend, fields in targets.items():
            save(block_of(backend)(**fields), backend)
        save(FinetuneStore(folder=str(tmp_path / "folder")), "in-a-folder")
        save(HuggingFaceCredentials(token="hf_example"), "other")
        save(LlmEndpoint(url="http://127.0.0.1:9/v1", api_key="example"), "judge")

        def saved():
            found = {}
            for block in (getattr(blocks, name) for name in blocks.__all__):
                for document in documents_of([block]):
                    loaded = find(block, document.name)
                    found[document.id] = {field: getattr(loaded, field) for field in block.model_fields}
            return found

        before = saved()
        assert len(before) == len(blocks.__all__) + 1
        for document in before:
            page.goto(f"{ui}/blocks/block/{document}/edit")
            with page.expect_response(lambda answer: answer.request.method == "PATCH") as answer:
                page.get_by_role("button", name="Save").click()
            assert answer.value.ok, answer.value.text()
        assert saved() == before

    result = site.result(site.start(data=data, model=tiny_model, gpus=0, max_steps=2, tag="live"))
    page.goto(f"{ui}/artifacts/key/tag-live")
    page.get_by_role("main").locator("a[href*='/artifacts/artifact/']").first.click()
    expect(page.get_by_role("cell", name=result["model"]["id"][:12])).to_be_visible()
    page.screenshot(path=tmp_path / "tag.png")
