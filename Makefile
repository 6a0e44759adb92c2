PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-sharded test-servers test-clusters lint constraints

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
