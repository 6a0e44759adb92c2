"""Copies stay on one side of a split, and rows that are merely alike do not."""

import random
from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from prefect_finetune.data.families import Content, families
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.writing import contents, write_dataset
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.sources import pin_data
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from tests.support.bench import rows_of
from tests.support.made_up import VARIATIONS, at_random, on_topics, save_csv, sentence, sentences, short
from tests.support.samples import write_rows


def families_of(texts):
    return families(Content([text], [text]) for text in texts).tolist()


def written(bench, file, earlier=(), **options):
    """Return the folder of a dataset for a model that was trained on the `earlier` ones, and what it left out."""
    rows, hold_out = pin_data(DataSource(data=str(file), **options), Access()).read(bench.scratch())
    kind, folder = kind_of(rows.schema.task), bench.scratch()
    trained = (row for each in earlier for row in contents(each / "train.parquet", kind))
    return folder, write_dataset(rows, hold_out, kind, Sampling(), folder, trained=trained)[1].left_out


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_texts_variants_are_one_family_under_its_own_name(variation):
    texts, chance = sentences(150), random.Random(0)
    found = families_of([*texts, *(VARIATIONS[variation](text, chance) for text in texts for _ in range(3))])
    assert found[150:] == [each for each in found[:150] for _ in range(3)]
    assert len(set(found)) > 130  # a few of these sentences share most words by chance
    assert variation in ("word", "signature") or found[:150] == families_of(texts)


def test_text_without_spaces_has_near_copies_too():
    text = "我昨天在网上买的那台洗衣机到现在还没有送到家里"
    others = ["".join(random.Random(seed).sample(text, 20)) for seed in range(20)]
    found = families_of([text, text.replace("昨天", "前天") + "。", *others])
    assert found[0] == found[1]
    assert len(set(found)) == 21


@pytest.mark.parametrize(
    "template",
    [
        lambda n, chance: f"my order {n} has not arrived at our house yet",
        lambda n, chance: f"what is {n} plus {chance.randrange(99)}?",
        lambda n, chance: f"please send a {short(chance)}",
        lambda n, chance: f"{' '.join(sentences(9))} {short(chance)} {short(chance)}",
        lambda n, chance: f"{' '.join(sentences(4, seed=n % 25))} {sentence(chance)}",
        lambda n, chance: " ".join(sentence(chance) for _ in range(12)),
    ],
    ids=["an id", "numbers", "slots", "boilerplate", "several instructions", "few words"],
)
def test_rows_from_a_template_still_split(template):
    chance = random.Random(0)
    sizes = Counter(families_of([template(n, chance) for n in range(800)]))
    assert len(sizes) > 600, sizes.most_common(3)
    assert max(sizes.values()) <= 20, sizes.most_common(3)


@pytest.mark.parametrize("greets", [False, True])
@pytest.mark.parametrize("window", [99, 2])
def test_the_turns_of_a_conversation_stay_on_one_side(bench, greets, window):
    chance, rows, owners = random.Random(0), [], {}
    for number in range(60):
        turns = [("Hello", "How can I help?")] * greets + [(short(chance) + "?", sentence(chance)) for _ in range(4)]
        owners |= {answer: number for _, answer in turns[greets:]}
        for end in range(1, len(turns) + 1):
            said = [zip(("user", "assistant"), turn, strict=True) for turn in turns[:end][-window:]]
            rows.append({"messages": [{"role": role, "content": text} for turn in said for role, text in turn]})
    write_rows(file := bench.scratch() / "turns.jsonl", chance.sample(rows, len(rows)))

    folder, _ = written(bench, file)

    train, held = ({owners.get(row["label"]) for row in rows_of(folder, split)} for split in ("train", "validation"))
    assert train & held == set()
    assert 2 < len(held) < 12


def test_trained_rows_and_their_near_copies_are_left_out_of_given_validation_rows(bench, tmp_path):
    train = at_random(200)
    known = train[:50] + [(f"Re: {text}", label) for text, label in train[50:60]]
    files = [
        save_csv(tmp_path / name, rows) for name, rows in {"a.csv": train, "b.csv": known + at_random(40, 1)}.items()
    ]
    folder, left_out = written(bench, files[0], validation_data=files[1])
    assert left_out == {"validation": 60}
    assert [row["text"] for row in rows_of(folder, "validation")] == [text for text, _ in at_random(40, 1)]
    with pytest.raises(InputError, match="each of the 200 rows of validation is a training row"):
        written(bench, files[0], validation_data=files[0])


def test_rows_that_are_merely_alike_are_scored(bench, tmp_path):
    train, others = on_topics(600), on_topics(300, seed=1)
    files = save_csv(tmp_path / "a.csv", train), save_csv(tmp_path / "b.csv", others)
    assert written(bench, files[0], validation_data=files[1])[1].get("validation", 0) == sum(
        row in train for row in others
    )


def memorised(folders):
    """Whether a model that knows these datasets' training rows by heart is right on the last one's scored rows."""
    train = [row for folder in folders for row in rows_of(folder, "train")]
    held = rows_of(folders[-1], "validation")
    words = TfidfVectorizer(ngram_range=(1, 2)).fit(row["text"] for row in train)
    known, asked = (words.transform(row["text"] for row in rows) for rows in (train, held))
    nearest = np.asarray((asked @ known.T).argmax(axis=1)).ravel()
    return [train[place]["label"] == row["label"] for place, row in zip(nearest, held, strict=True)]


@pytest.mark.parametrize("seed", range(8))
def test_random_labels_score_at_chance_however_rows_are_copied_varied_sorted_or_appended(bench, seed):
    chance, rows, folders = random.Random(seed), at_random(400, seed), []
    variations = chance.sample(list(VARIATIONS.values()), 3)
    originals = list(rows)
    for week in range(3):
        rows += [(chance.choice(variations)(text, chance), label) for text, label in chance.choices(originals, k=400)]
        rows += at_random(50, 100 * seed + week + 10)
        rows = chance.choice([list, sorted, lambda each: chance.sample(each, len(each))])(rows)
        options = {"split_by": chance.choice([None, "order"]), "validation_fraction": 0.4}
        folders.append(written(bench, save_csv(bench.scratch() / "rows.csv", rows), folders, **options)[0])
        right = memorised(folders)
        # Three and a half standard errors, where the rows of a family count as one.
        scored = len(set(families_of([row["text"] for row in rows_of(folders[-1], "validation")])))
        assert np.mean(right) == pytest.approx(0.25, abs=3.5 * (0.25 * 0.75 / scored) ** 0.5)
