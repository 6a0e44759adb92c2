"""What users of Prefect expect: a table of results, steps that are submitted and mapped, and assets."""

import sqlite3
from contextlib import closing

import pytest
from prefect import flow, unmapped
from prefect_sqlalchemy import SqlAlchemyConnector

from prefect_finetune import api as steps
from prefect_finetune.blocks import documents
from prefect_finetune.errors import InputError
from prefect_finetune.flows import predict
from tests.support.intents import intents, sheet
from tests.support.processes import wait_for
from tests.support.servers import events

CPU = steps.Compute(gpus=0)


def test_predictions_go_into_a_table_of_their_own(here, tiny_model, tmp_path):
    model = here.train(here.of_rows(intents(30)), tiny_model, max_steps=1)
    documents.save(SqlAlchemyConnector(connection_info=f"sqlite:///{tmp_path}/shop.db"), "shop")
    hostile = "red'); drop table inbox; --"

    def run(table, **values):
        source = {"data": "sql://shop", "query": "select id, text from inbox"}
        return predict.batch(model=f"@{model.id}", output=f"sql://shop/{table}", gpus=0, **source | values)

    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as database:
        database.execute("create table inbox (id integer, text text)")
        database.executemany("insert into inbox values (?, ?)", [(1, "a green cat"), (2, hostile)])
        run("routed")
        database.execute("create view sure as select id, text, typeof(confidence) from routed")
        database.execute("insert into inbox values (3, 'blue')")
        run("routed")
        expected = [(1, "a green cat", "real"), (2, hostile, "real"), (3, "blue", "real")]
        assert database.execute("select * from sure").fetchall() == expected
        run("routed", top_k=2)
        assert database.execute("select count(top_2) from routed").fetchone() == (3,)

        database.execute("update routed set prediction = 'corrected' where id = 1")
        for table, values, problem in [
            ("routed", {}, "is not as an earlier run left it"),
            ("inbox", {}, "is not as an earlier run left it"),
            ("inbox", {"overwrite": True}, "which would be lost"),
            ("a b", {}, "names no table"),
        ]:
            with pytest.raises(InputError, match=problem):
                run(table, **values)
        assert database.execute("select count(*) from routed where prediction = 'corrected'").fetchone() == (1,)
        run("routed", overwrite=True)
        assert database.execute("select * from sure").fetchall() == expected


def test_steps_are_submitted_and_mapped_and_make_assets(here, api, tiny_model, tmp_path):
    recipes = [steps.Recipe(max_steps=count, lr=3e-3, precision="fp32") for count in (1, 40)]

    @flow
    def compare():
        dataset = steps.download.submit(sheet(tmp_path / "rows.csv", intents(200, 77)))
        models = steps.fine_tune.map(dataset, str(tiny_model), recipes, unmapped(CPU))
        scores = steps.evaluate.map(models, dataset, CPU)
        with pytest.raises(InputError, match="Call it directly"):
            steps.fine_tune.submit(dataset, str(tiny_model), CPU, steps.Budget(confirm=True)).result()
        return dataset.result(), models.result(), scores.result(), steps.evaluate(models[1], dataset, CPU)

    dataset, models, scores, direct = compare()
    assert [each.training.steps for each in models] == [1, 40]
    worse, better = (each.metrics["validation"]["accuracy"] for each in scores)
    assert worse < better
    assert direct.id == scores[1].id

    def materialized(kind, reference):
        return wait_for(lambda: events(api, "prefect.asset.materialization", f"{kind} {reference.id}"), "an asset")[0]

    key = materialized("dataset", dataset)["resource"]["prefect.resource.id"]
    assert key.startswith("file:///") and key.endswith(f"/datasets/{dataset.id}")
    related = materialized("model", models[1])["related"]
    assert [each["prefect.resource.id"] for each in related if each["prefect.resource.role"] == "asset"] == [key]
