"""`finetune/auto` beside a frozen probe, on four real sets with 8 to 16 rows for each class.

    python -m benchmarks.few_labels DATA CORPORA

DATA is the folder of public data, and CORPORA the `corpora` folder of NLTK's.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks.auto import Splits, as_frame, chat, questions, run_on, with_common_classes


def _first(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    return rows.groupby("label").head(count)


def intents(data: Path) -> Splits:
    files = (data / f"intents/{name}.jsonl" for name in ("snips_train_2100", "snips_validate_700"))
    train, scored = (pd.read_json(file, lines=True).rename(columns={"intent": "label"}) for file in files)
    return _first(train[["text", "label"]], 8), scored[["text", "label"]]


def headlines(corpora: Path) -> Splits:
    def of_split(split: str) -> pd.DataFrame:
        entries = (line.split() for line in (corpora / "reuters/cats.txt").read_text().splitlines())
        files = [(topics[0], name) for name, *topics in entries if len(topics) == 1 and name.startswith(split)]
        stories = [(topic, (corpora / "reuters" / name).read_text("latin-1")) for topic, name in files]
        return as_frame([(topic, story.splitlines()[0].lower()) for topic, story in stories])

    train, scored = with_common_classes(_first(of_split("training"), 12), of_split("test"))
    return train, _first(scored, 30)


def best_probe(model: str, train: pd.DataFrame, scored: pd.DataFrame) -> float:
    """The best of three penalties on the scored rows themselves, which favours the probe."""
    encoder = SentenceTransformer(model, device="cpu")
    known, new = (encoder.encode(list(rows.text)) for rows in (train, scored))
    fits = (LogisticRegression(C=c, max_iter=1000).fit(known, train.label) for c in (1, 10, 100))
    return max(each.score(new, scored.label) for each in fits)


if __name__ == "__main__":
    data, corpora = map(Path, sys.argv[1:3])
    posts, scored_posts = chat(corpora, corpora)
    sets = {
        "intents": intents(data),
        "questions": questions(corpora, corpora),
        "headlines": headlines(corpora),
        "chat": (_first(posts, 16), _first(scored_posts, 60)),
    }
    for name, splits in sets.items():
        with tempfile.TemporaryDirectory() as folder:
            for split, rows in zip(("train", "validation"), splits, strict=True):
                rows.to_csv(Path(folder, f"{split}.csv"), index=False)
            result, minutes = run_on("auto", Path(folder))
            scored = pd.read_csv(Path(folder, "validation.csv"), keep_default_na=False)
        model = result["base_model"]["name"]
        figures = {
            "auto": result["metrics"]["validation"]["accuracy"],
            "its probe": result["probe"]["validation"]["accuracy"],
            "scikit-learn's best": round(best_probe(model, splits[0], scored), 3),
            "TF-IDF": result["tfidf"]["validation"]["accuracy"]["score"],
        }
        print(name, model, result["dataset"]["rows"], f"{minutes:.1f} min", figures, flush=True)
