"""Retrain from a database every week, and export whichever model the tag moves to."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
from prefect import flow, get_client
from prefect.automations import Automation, EventTrigger, RunDeployment
from prefect_sqlalchemy import SqlAlchemyConnector

from prefect_finetune.api import DataSource, Recipe, download, fine_tune, promote

TAG = "weekly-router"


@flow(log_prints=True)
def weekly_retrain() -> None:
    rows = download(DataSource(data="sql://support", query="select text, label from tickets", validation_fraction=0.3))
    model = fine_tune(rows, "google/bert_uncased_L-2_H-128_A-2", Recipe(epochs=10, lr=5e-4))
    print(promote(model, rows, TAG).outcome)


def save_sample_database() -> None:
    """For your own database, save a block with its URL instead."""
    file = Path("support.db").resolve()
    with closing(sqlite3.connect(file)) as database:
        pd.read_csv("tickets.csv").to_sql("tickets", database, if_exists="replace", index=False)
    SqlAlchemyConnector(connection_info=f"sqlite:///{file}").save("support", overwrite=True)


def export_after_each_move() -> None:
    with get_client(sync_client=True) as client:
        if client.read_automations_by_name(name := f"export-{TAG}"):
            return
        export = client.read_deployment_by_name("export/model")
    moved = EventTrigger(expect={"prefect-finetune.tag.moved"}, match={"prefect.resource.name": TAG})
    action = RunDeployment(deployment_id=export.id, parameters={"model": f"@{TAG}", "tag": f"{TAG}-onnx"})
    Automation(name=name, trigger=moved, actions=[action]).create()


if __name__ == "__main__":
    save_sample_database()
    export_after_each_move()
    weekly_retrain()
    weekly_retrain.serve("mondays", cron="0 3 * * 1")
