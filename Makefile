PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-sharded test-servers test-clusters bench lint constraints

demo: .venv/.installed
	$(BIN)/prefect-finetune run demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not ecs and not docker and not slurm and not ssh and not sharded"

# Every strategy on several processes, with kills and resumes.
test-sharded: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m sharded

# The suites that go through a worker and a container's stand-in.
test-servers: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "ecs or docker"

# Real Slurm and SSH servers. Slurm needs root, for its network namespace.
test-clusters: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "slurm or ssh"

# FINETUNE_TEST_DATA gives the real models and rows; without it they are made up. The last needs SeaweedFS.
bench: .venv/.installed-dev .venv/aws/bin/aws
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks.engine $(if $(FINETUNE_TEST_DATA),--data "$(FINETUNE_TEST_DATA)")
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.overhead
	PATH="$$PATH:$(CURDIR)/.venv/aws/bin" $(BIN)/python -m benchmarks.store

# In an environment of its own, since it pins botocore.
.venv/aws/bin/aws: | $(BIN)/python
	$(PYTHON) -m venv .venv/aws
	.venv/aws/bin/python -m pip install --quiet awscli

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pin what is installed. torch's build (+cpu, +cu130) and its CUDA libraries depend on the machine.
constraints: .venv/.installed-dev
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip \
		| sed -E 's/\+[a-z0-9.]+$$//' | grep -Ev '^(nvidia|cuda|triton)' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[deepspeed,mlflow,tensorboard,wandb,dev]'
	touch .venv/.installed $@
