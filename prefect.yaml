# The deployments, for `prefect-finetune up` and `prefect deploy --all` alike.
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
    entrypoint: prefect_finetune.flows.finetune.glue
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
    name: dataset
    entrypoint: prefect_finetune.flows.download.dataset
  - <<: *coordinator
    name: model
    entrypoint: prefect_finetune.flows.evaluate.model
  - <<: *coordinator
    name: batch
    entrypoint: prefect_finetune.flows.predict.batch
