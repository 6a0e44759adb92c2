"""Which rows are held out."""

import random
from datetime import datetime, timedelta

import numpy as np
import pytest

from prefect_finetune.data.families import Content, families
from prefect_finetune.errors import InputError
from tests.support.bench import rows_of
from tests.support.made_up import sentences
from tests.support.samples import write_rows


def split_of(bench, rows, **options):
    file = bench.scratch() / "rows.jsonl"
    write_rows(file, ({"text": text, "label": label} for text, label in rows))
    dataset = bench.dataset(file, None, options=options)
    return {row["idx"] for row in rows_of(dataset.uri, "validation")}


@pytest.mark.parametrize("seed", range(5))
def test_a_split_by_order(bench, seed):
    chance = random.Random(seed)
    fraction = chance.choice([0.1, 0.2, 0.33, 0.7])
    rows = [(f"text {index}", label) for index, label in enumerate(chance.choices("bcd", [80, 17, 3], k=600))]
    repeats = [(text.upper() + " ", chance.choice("bcd")) for text, _ in chance.choices(rows, k=100)]
    more = [(f"later {index}", chance.choice("abcd")) for index in range(200)]

    by_order = {"split_by": "order", "validation_fraction": fraction}
    held = split_of(bench, rows, **by_order)
    grown = split_of(bench, rows + repeats + more, **by_order)

    for label in "bcd":
        members = [index for index, row in enumerate(rows) if row[1] == label]
        assert abs(len(held.intersection(members)) - fraction * len(members)) <= 1
    assert {index for index in grown if index < 600} == held
    assert all((600 + i in grown) == (int(text.split()[1]) in held) for i, (text, _) in enumerate(repeats))
    assert split_of(bench, rows, **by_order, split_seed=1) != held


def held_texts(bench, rows, **options):
    write_rows(file := bench.scratch() / "rows.jsonl", rows)
    return {row["text"] for row in rows_of(bench.dataset(file, None, options=options).uri, "validation")}


def tickets(count, **columns):
    return [
        {"text": f"text {n}", "label": "ab"[n % 2]} | {k: make(n) for k, make in columns.items()} for n in range(count)
    ]


@pytest.mark.parametrize("options", [{}, {"group_column": "customer"}])
def test_a_rows_side_does_not_depend_on_the_other_rows(bench, options):
    rows, chance = tickets(3000, customer=lambda n: f"c{n % 500}"), random.Random(0)
    held = held_texts(bench, rows, **options)
    assert 240 < len(held) < 360
    for count in (3000, 1000, 200):
        some = chance.sample(rows, count)
        assert held_texts(bench, some, **options) == held & {row["text"] for row in some}
    assert held_texts(bench, rows, **options, split_seed=1) != held


def test_a_group_stays_on_one_side_even_if_there_are_few(bench):
    rows = tickets(30, who=lambda n: ["Ann", "Bob", "Cy", " ANN", "bob", "cy "][n % 6])
    for seed in range(8):
        held = held_texts(bench, rows, group_column="who", split_seed=seed)
        sides = {(row["who"].strip().lower(), row["text"] in held) for row in rows}
        assert len(sides) == 3
        assert {side for _, side in sides} == {True, False}


START = datetime(2025, 12, 20, 9, 30)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%b %d, %Y",
        "%Y%m%d",
        "%s",
    ],
)
def test_the_newest_rows_are_held_out_however_dates_are_spelled(bench, spelling):
    rows = tickets(50, opened=lambda n: (START + timedelta(days=n // 2)).strftime(spelling))
    random.Random(0).shuffle(rows)
    assert held_texts(bench, rows, time_column="Opened") == {f"text {n}" for n in range(44, 50)}  # a day is not cut


def test_a_group_is_as_new_as_its_newest_row(bench):
    rows = tickets(20, day=lambda n: n, who=lambda n: f"c{n % 10}")
    assert held_texts(bench, rows, time_column="day", group_column="who") == {"text 9", "text 19"}


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["01/02/2026", "03/02/2026"], {}, 'row 1: "01/02/2026" could start with the day or the month'),
        (["13/02/2026", "02/14/2026"], {}, 'row 2: time_column holds "02/14/2026"'),
        (["2026-01-02", ""], {}, 'row 2: time_column holds ""'),
        (["2026-01-02", "soon"], {}, 'row 2: time_column holds "soon"'),
        (["2026", "2026"], {}, "no rows are newer"),
        (["1", "2"], {"split_seed": 1}, "leave split_by and split_seed out"),
        (["1", "2"], {"time_column": "wen"}, 'time_column names "wen", and there is no such column'),
        (["a", "A"], {"time_column": None, "group_column": "when"}, "there is only one group"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(bench, cells, options, message):
    with pytest.raises(InputError, match=message):
        held_texts(bench, tickets(2, when=cells.__getitem__), **{"time_column": "when"} | options)


@pytest.mark.parametrize("seed", range(3))
def test_every_class_of_two_different_rows_is_on_both_sides(bench, seed):
    rows = [(f"text {n}", "usual") for n in range(200)] + [(f"rare {n}", f"class {n // 2}") for n in range(40)]
    held = split_of(bench, [*rows, ("the only one", "lone")], split_seed=seed)
    assert sorted(rows[index][1] for index in held if index >= 200) == sorted(f"class {n}" for n in range(20))


@pytest.mark.parametrize("seed", range(10))
def test_a_much_repeated_text_is_not_what_is_scored(bench, seed):
    rows = [("thanks", "a")] * 100 + [(f"text {n}", "ab"[n % 2]) for n in range(100)]
    assert min(split_of(bench, rows, split_seed=seed, validation_fraction=0.4)) >= 100


@pytest.mark.parametrize("column", ["group_column", "time_column", None])
def test_the_rows_set_aside_respect_groups_time_and_copies(bench, tiny_model, column):
    texts = [f"{prefix}{text}" for text in sentences(40) for prefix in ("", "Re: ")]
    rows = [{"text": text, "label": "ab"[n // 2 % 2], "who": n // 4} for n, text in enumerate(texts)]
    write_rows(file := bench.scratch() / "rows.jsonl", rows)
    dataset = bench.dataset(
        file, None, options={"text_columns": "text", "label_column": "label"} | ({column: "who"} if column else {})
    )
    loop, _ = bench.first_step(dataset, tiny_model, keep="best", batch_size=2)

    places = np.array([row["idx"] for row in rows_of(dataset.uri, "train")])
    aside, trained = places[loop.set_aside], places[loop.schedule.rows]
    size = 4 if column else 2
    assert len(aside) > 0
    assert set(aside // size) & set(trained // size) == set()
    assert (aside.min() > trained.max()) == (column == "time_column")


def test_an_instruction_that_every_row_has_joins_no_rows():
    requests = [
        f"{start} {end}" for start in ("play some jazz by", "add this song to", "book a table in") for end in "xy"
    ]
    requests += sentences(40)
    instruction = "Which of the seven intents that we have listed below fits the following request best?"
    found = [
        families(Content([text], [text]) for text in texts)
        for texts in (requests, [f"{instruction} {each}" for each in requests])
    ]
    assert len(set(found[0])) == len(set(found[1])) == len(requests)
