"""Teach a language model to answer support tickets, and then to prefer polite answers."""

from prefect import flow

from prefect_finetune.api import DataSource, Recipe, download, evaluate, fine_tune, tag


@flow(log_prints=True)
def instruct_then_preference() -> None:
    helper = fine_tune(download("chats.jsonl"), "HuggingFaceTB/SmolLM2-135M-Instruct", Recipe(batch_size=1))
    pairs = download(DataSource(data="pairs.jsonl", validation_fraction=0.3))
    polite = fine_tune(pairs, helper, Recipe(batch_size=1))
    print(evaluate(polite, pairs).metrics)
    tag(polite, "polite")


if __name__ == "__main__":
    instruct_then_preference()
