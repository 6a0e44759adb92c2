# The deployments, for `prefect-finetune up` and `prefect deploy --all` alike.
# It has no schedules, since `prefect deploy` would reset those that users have made.
name: prefect-finetune

# The flows come from the installed package, so there is no code to pull.
pull: []

definitions:
  coordinator: &coordinator
    work_pool:
      name: finetune-local
    # The flows check their own parameters, and explain a mistake in one line.
    enforce_parameter_schema: false

deployments:
  - <<: *coordinator
    name: glue
    entrypoint: prefect_finetune.deployments.bootstrap.glue  # it also creates the work pool and the schedule
  - <<: *coordinator
    name: demo
    entrypoint: prefect_finetune.flows.finetune.demo
  - <<: *coordinator
    name: text
    entrypoint: prefect_finetune.flows.finetune.text
  - <<: *coordinator
    name: instruct
    entrypoint: prefect_finetune.flows.finetune.instruct
  - <<: *coordinator
    name: preference
    entrypoint: prefect_finetune.flows.finetune.preference
  - <<: *coordinator
    name: grpo
    entrypoint: prefect_finetune.flows.finetune.grpo
  - <<: *coordinator
    name: distill
    entrypoint: prefect_finetune.flows.finetune.distill
  - <<: *coordinator
    name: tokens
    entrypoint: prefect_finetune.flows.finetune.tokens
  - <<: *coordinator
    name: seq2seq
    entrypoint: prefect_finetune.flows.finetune.seq2seq
  - <<: *coordinator
    name: embeddings
    entrypoint: prefect_finetune.flows.finetune.embeddings
  - <<: *coordinator
    name: auto
    entrypoint: prefect_finetune.flows.auto.auto
  - <<: *coordinator
    name: dataset
    entrypoint: prefect_finetune.flows.download.dataset
  - <<: *coordinator
    name: model
    entrypoint: prefect_finetune.flows.evaluate.model
  - <<: *coordinator
    name: batch
    entrypoint: prefect_finetune.flows.predict.batch
  - <<: *coordinator
    name: rows
    entrypoint: prefect_finetune.flows.review.rows
  - <<: *coordinator
    name: rows
    entrypoint: prefect_finetune.flows.label.rows
  - <<: *coordinator
    name: grid
    entrypoint: prefect_finetune.flows.sweep.grid
  - <<: *coordinator
    name: model
    entrypoint: prefect_finetune.flows.export.model
