from prefect_finetune.cli import main

main()
