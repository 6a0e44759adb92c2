"""Find the better of two learning rates, and route new tickets with that model."""

from prefect import flow

from prefect_finetune.api import Predicting, predict, sweep


@flow(log_prints=True)
def sweep_then_predict() -> None:
    found = sweep(
        "text", {"lr": [1e-4, 5e-4]}, data="tickets.csv", model="google/bert_uncased_L-2_H-128_A-2", epochs=10
    )
    routed = predict(f"@{found.best}", "new.csv", Predicting(top_k=2), output="routed.csv")
    print(f"Model {found.best} has routed {routed.rows} tickets into routed.csv.")


if __name__ == "__main__":
    sweep_then_predict()
