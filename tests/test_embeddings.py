"""Embeddings: their layouts, negatives, pooling and scores. test_kinds.py has all that kinds share."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from prefect_finetune.data.models import model_files
from prefect_finetune.errors import InputError
from prefect_finetune.keys import stage_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.embeddings.engine.files import EmbeddingsFiles
from prefect_finetune.kinds.embeddings.engine.modules import Modules
from prefect_finetune.kinds.embeddings.engine.objective import contrastive_loss
from prefect_finetune.kinds.embeddings.search import Search, bm25
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store import open_store
from prefect_finetune.store.index import look_up, point
from prefect_finetune.tasks.stage import staged_key
from tests.support.bench import assert_same_gradients
from tests.support.kinds import labelled_texts, searches
from tests.support.reading import read

TRIPLES = [(f"What is {n}?", f"[{n}]" if n else "It is none.", f"It is not {n}.") for n in range(4)]
PROMPTS = {"query": "red ", "passage": "a tree "}


def make_embedder(folder, base, pooling, *more):
    parts = [modules.Transformer(str(base), max_seq_length=10), modules.Pooling(32, pooling), *more]
    SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu").save(str(folder), create_model_card=False)
    return folder


def search_of(*rows):
    labels = [{"class": None, "positive": positive, "negatives": negatives} for _, positive, *negatives in rows]
    return Search.of([row[0] for row in rows], labels)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda q, p, n: {"Anchor": q, "Positive": p, "Negative": n}, {}),
        (lambda q, p, n: {"query": q, "pos": [p], "neg": [n, ""]}, {}),
        (lambda q, p, n: {"question": q, "negative_1": n, "negative_2": None, "passage": p}, {}),
        (
            lambda q, p, n: {
                "query": q,
                "positive_passages": [{"docid": 1, "text": p}],
                "negative_passages": [{"text": n}],
            },
            {},
        ),
        (lambda q, p, n: {"a": n, "b": p, "c": q}, {"kind": "embeddings", "text_columns": "c", "label_column": "b,a"}),
    ],
)
def test_every_layout_gives_the_same_rows(reads, make, options):
    found = reads(json.dumps([make(*each) for each in TRIPLES]), "rows.json", **options)
    assert found.summary["kind"] == "embeddings"
    assert found.rows == [(q, {"positive": p, "negatives": [n], "class": None}) for q, p, n in TRIPLES]


def test_other_files_keep_their_kind_and_scored_pairs_are_refused(reads):
    answered = json.dumps([{"question": q, "passage": n, "answer": p} for q, p, n in TRIPLES])
    assert reads(answered, "a.json").summary["kind"] == "instruct"
    scored = json.dumps([{"query": q, "passage": p, "label": len(p) > 3} for q, p, _ in TRIPLES])
    with pytest.raises(InputError, match=r"its pairs have labels or scores.* Keep those"):
        reads(scored, "a.json", kind="embeddings")


def test_the_real_file(real_data):
    summary = read(real_data / "retrieval/conala_test.json").summary
    assert summary["kind"] == "embeddings"
    assert summary["text_columns"] == ["intent"]
    assert summary["label_column"] == "code"


@pytest.mark.parametrize(
    ("pooling", "tokens"), [("mean", 8192), ("mean", 25), ("cls", 25), ("max", 25), ("lasttoken", 25)]
)
def test_the_loss_and_gradients_are_those_of_sentence_transformers(bench, tiny_model, tmp_path, pooling, tokens):
    folder = make_embedder(tmp_path / "base", tiny_model, pooling)
    rows = [row | {"negative": other["positive"]} for row, other in zip(searches(6), searches(6, 1), strict=True)]
    loop, loss = bench.first_step(bench.of_rows(rows), folder, packed=pooling != "max", tokens=tokens, max_length=None)

    theirs = SentenceTransformer(str(folder), device="cpu").eval()
    prompts = {"query": "red ", "positive": "a tree ", "negative": "a tree "}
    columns = [theirs.preprocess([prompt + row[name] for row in rows]) for name, prompt in prompts.items()]

    assert_same_gradients(
        loop.model.network, loss, theirs[0].auto_model, MultipleNegativesRankingLoss(theirs)(columns, None)
    )


def test_the_second_pass_has_the_dropout_of_the_first(bench, tiny_model, monkeypatch):
    from prefect_finetune.kinds.embeddings.engine.objective import EmbeddingsObjective

    seen, embed = {}, EmbeddingsObjective._embed

    def watched(self, module, rows, batch, device):
        seen.setdefault(tuple(batch), []).append(vectors := embed(self, module, rows, batch, device))
        return vectors

    monkeypatch.setattr(EmbeddingsObjective, "_embed", watched)
    bench.first_step(bench.of_rows(searches(6)), tiny_model, tokens=25, dropout=0.3)
    once, *twice = sorted(seen.values(), key=len)
    assert len(once) == 1 and len(twice) > 1
    torch.testing.assert_close(*zip(*twice, strict=True))


def test_duplicates_are_never_negatives():
    # The same document twice, a query with two documents, and a query that is another's negative.
    search, texts = search_of(("a", "x"), ("b", " X"), ("c", "y"), ("C", "z"), ("d", "w", "a", "y"))
    loss = contrastive_loss(torch.ones(len(texts), 1), search, np.arange(len(texts)))
    assert loss.item() == pytest.approx(math.log(5 * 6 * 5 * 5 * 7), abs=1e-4)


def test_texts_of_one_class_find_each_other(bench, tiny_model):
    dataset = bench.of_rows(labelled_texts(40, 0), labelled_texts(30, 1), kind="embeddings")
    scored = bench.evaluate(dataset, bench.train(dataset, tiny_model, max_steps=30, batch_size=20, lr=5e-3)).details
    assert scored["baseline"]["validation"]["ndcg_at_10"] < 0.9 < scored["metrics"]["validation"]["ndcg_at_10"]


def test_sentence_transformers_loads_the_result_and_gives_its_vectors_and_scores(bench, tiny_model, tmp_path):
    rows = [row | {"query": other["query"]} for row, other in zip(searches(40), searches(30) * 2, strict=False)]
    model = bench.train(
        dataset := bench.of_rows(rows),
        make_embedder(tmp_path / "base", tiny_model, "cls"),
        max_steps=3,
        max_length=None,
        query_prompt="blue ",
    )

    theirs, texts = (
        SentenceTransformer(model.uri, device="cpu"),
        ["the cat", "a dog sat under the old small tree on a mat"],
    )
    assert theirs[1].pooling_mode == "cls"
    assert theirs.prompts["query"] == "blue "
    assert theirs.prompts["document"] == "a tree "
    for role, encode in (("query", theirs.encode_query), (None, theirs.encode_document)):
        *found, empty = bench.predict([{"text": text} for text in [*texts, ""]], model, embed_as=role)
        np.testing.assert_allclose([row["prediction"] for row in found], encode(texts), atol=1e-5)
        assert empty["prediction"] is None

    theirs.max_seq_length, relevant = 64, {row["query"]: set() for row in rows}
    for row in rows:
        relevant[row["query"]].add(row["positive"])
    queries, corpus = ({row[name]: row[name] for row in rows} for name in ("query", "positive"))
    expected = InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[40])(theirs)
    found = bench.evaluate(dataset, model, max_length=64).details["metrics"]["validation"]
    names = {"ndcg_at_10": "ndcg@10", "mrr": "mrr@40", "recall_at_10": "recall@10"}
    assert found == pytest.approx(
        {"rows": len(queries), "documents": 40} | {a: expected[f"cosine_{b}"] for a, b in names.items()}
    )


def test_bm25_and_ties(bench, tiny_model):
    search, texts = search_of(("Cat", "cat cat dog"), ("owl", "dog"), ("dog", "a cat"))
    entries = np.arange(len(texts))
    score = bm25(texts, corpus := search.distinct(entries)[1])
    rarity = math.log(1 + 1.5 / 2.5)
    assert score(entries[:1], corpus)[0] == pytest.approx(
        [rarity * 2 / (2 + 1.2 * (0.25 + 0.75 * 1.5)), 0, rarity / 2.2]
    )
    assert search.run(entries, score)["rank"] == [1, 3, 2]

    scored = bench.evaluate(bench.of_rows(searches(20)), tiny_model)
    assert kind_of("embeddings").tfidf(bench.store, scored, "validation", "mrr").score("mrr") > 0.9


def test_a_module_that_would_be_dropped_is_refused(bench, tiny_model, tmp_path):
    folder = make_embedder(tmp_path / "base", tiny_model, "mean", modules.Dense(32, 8))
    with pytest.raises(InputError, match="it has a Dense module"):
        bench.check(bench.of_rows(searches(4)), folder)


def test_a_base_that_was_staged_without_its_pooling_is_staged_again(tmp_path, tiny_model):
    folder, store = make_embedder(tmp_path / "base", tiny_model, "cls"), open_store(str(tmp_path / "store"))
    model, whole = ModelSource(origin="hub", name="base", version="c0ffee"), model_files(folder, code=False)
    older = {name: file for name, file in whole.items() if name != "1_Pooling/config.json"}

    point(store, stage_key(model), store.publish("base", older, {}))
    assert staged_key(model, store) != stage_key(model)
    point(store, stage_key(model), store.publish("base", whole, {}))
    assert staged_key(model, store) == stage_key(model)

    (folder / "1_Pooling/config.json").unlink()
    with pytest.raises(ValueError, match="which says how it pools, is missing"):
        Modules.read(folder)


def test_a_prompt_that_the_file_has_already_is_read_once(bench, tiny_model):
    prompts = {"query_prompt": "red: ", "document_prompt": "blue: "}
    model = bench.train(bench.of_rows(searches(8)), tiny_model, max_steps=1, **prompts)
    texts = [{"text": text} for text in ("the cat", "red: the cat", "green: the cat")]
    bare, prefixed, other = (row["prediction"] for row in bench.predict(texts, model, embed_as="query"))
    assert prefixed == pytest.approx(bare, abs=1e-6)
    assert other != pytest.approx(bare, abs=1e-3)


@pytest.mark.parametrize("pooling", ["cls", "mean", "max", "lasttoken"])
def test_an_exports_vector_is_pooled_as_the_models_is(pooling):
    states = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    files = SimpleNamespace(modules=SimpleNamespace(pooling=pooling))
    found = EmbeddingsFiles.graph_outputs(files, {"last_hidden_state": states}, mask)["sentence_embedding"]
    for vector, own in zip(found, (states[0, :2], states[1, 1:]), strict=True):
        pooled = {"cls": own[0], "mean": own.mean(0), "max": own.amax(0), "lasttoken": own[-1]}[pooling]
        torch.testing.assert_close(vector, pooled / pooled.norm())


@pytest.mark.parametrize("prompt", [None, "query: "])
def test_a_model_with_a_prompt_is_trained_again_if_an_earlier_release_made_it(bench, tiny_model, prompt):
    job = bench.train_job(bench.of_rows(searches(20)), tiny_model, max_steps=1, query_prompt=prompt)
    model = bench.run(job)
    assert look_up(bench.store, [job.key]).artifact == model
    bench.store.write_record(f"keys/fine-tune/{job.key.digest}.json", {"artifact": model.path})
    found = look_up(bench.store, [job.key])
    assert (found.artifact is None) == bool(prompt)
    assert ("prompt twice" in found.reason) == bool(prompt)
