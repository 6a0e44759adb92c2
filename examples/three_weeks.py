"""Three weeks of a ticket router: a first model from few labels, a new class, and a rollback."""

import shutil
import time
from pathlib import Path

import httpx
import pandas as pd
from prefect import flow

from prefect_finetune import api

TAG = "inbox-router"


def retrain() -> str:
    result = api.run("auto", data="sheets", promote=TAG)
    print(result["headline"])
    return result["model"]["id"]


def fill_in(sheet: str) -> None:
    """This stands for a person. It looks each row's label up."""
    labels = pd.read_csv("tickets.csv").set_index("text")["label"]
    rows = pd.read_csv(sheet)
    rows.assign(label=rows["text"].map(labels)).to_csv(sheet, index=False)


def wait_for(model: str, url: str) -> None:
    while httpx.get(f"{url}/health").json()["model"] != model:
        time.sleep(1)


def route(texts: list[str], url: str) -> list[str]:
    answer = httpx.post(f"{url}/predict", json={"rows": [{"text": text} for text in texts]}, timeout=60)
    return [row["prediction"] for row in answer.raise_for_status().json()["rows"]]


@flow(log_prints=True)
def three_weeks() -> None:
    Path("sheets").mkdir()
    shutil.copy("inbox.csv", "sheets/week1.csv")
    first = retrain()

    with api.serve(TAG, port=0, log="requests.jsonl") as url:
        print(f"Week 1: {route(['My card was charged twice'], url)}")

        route(list(pd.read_csv("traffic.csv")["text"]), url)
        print(f"Drift: {api.predict(f'@{TAG}', 'requests.jsonl').drift.detected}")
        api.run("review", model=TAG, data="requests.jsonl", rows=60, output="sheets/week2.csv")
        fill_in("sheets/week2.csv")
        retrain()
        wait_for(api.show(TAG)["id"], url)
        print(f"Week 2: {route(['The export button freezes the page.'], url)}")

        api.undo_tag(TAG)
        wait_for(first, url)
        print(f"Week 3: {route(['The export button freezes the page.'], url)}")


if __name__ == "__main__":
    three_weeks()
