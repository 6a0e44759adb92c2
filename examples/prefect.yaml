# The tutorial's deployment. It retrains every Monday at 03:00 UTC.
pull: []
deployments:
  - name: tickets
    entrypoint: prefect_finetune.flows.auto.auto
    work_pool:
      name: finetune-local
    parameters:
      data: tickets.csv
      model: sentence-transformers/all-MiniLM-L6-v2
      validation_fraction: 0.3
      promote: production
    schedules:
      - cron: 0 3 * * 1
