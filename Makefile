PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

SKYPILOT := 0.14.1
LIGER := liger-kernel==0.8.7 triton==3.7.1
IAM_SIMULATE := 0.1.173
MARKED := sharded or ecs or boot or docker or slurm or ssh or sky or kubernetes or liger or llama or browser or install
MARKS ?= $(MARKED)

.PHONY: demo quick test test-marked test-slow reference bench lint docs constraints

demo: .venv/.installed
	$(BIN)/prefect-finetune run demo

# Reading, scores, keys, the store, plans and the engine's arithmetic, with no server.
QUICK := aws_calls conversations data docs fast gc models offers parameters preference store supervision templates

quick: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not (server or $(MARKED))" $(QUICK:%=tests/test_%.py)

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not ($(MARKED))"

# The suites that need servers or minutes. For some only: make test-marked MARKS="slurm or ssh"
test-marked: .venv/.installed-dev .venv/liger
	$(BIN)/pytest -n 2 --dist loadgroup -m "($(MARKS)) and not slow"

# Their long fault drills and whole journeys, for which CI has no time. Run them before a release.
test-slow: .venv/.installed-dev .tools/machine .venv/sky/bin/sky .venv/sky-node/wheels
	$(BIN)/pytest -n 2 --dist loadgroup -m "($(MARKS)) and slow"

reference: .venv/.installed-dev
	$(BIN)/python -m tests.support.reference > docs/reference.md

# FINETUNE_TEST_DATA gives the real models and rows; without it they are made up. The last two need SeaweedFS.
bench: .venv/.installed-dev .venv/liger .venv/aws/bin/aws
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks.engine $(if $(FINETUNE_TEST_DATA),--data "$(FINETUNE_TEST_DATA)")
	$(if $(FINETUNE_TEST_DATA),$(BIN)/python -m benchmarks.kinds --data "$(FINETUNE_TEST_DATA)")
	$(if $(FINETUNE_TEST_DATA),$(BIN)/python -m benchmarks.serving "$(FINETUNE_TEST_DATA)")
	$(if $(FINETUNE_TEST_DATA),$(BIN)/python -m benchmarks.rewards "$(FINETUNE_TEST_DATA)" intents)
	$(if $(FINETUNE_TEST_DATA),$(BIN)/python -m benchmarks.command "$(FINETUNE_TEST_DATA)")
	PYTHONPATH=.venv/liger $(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.install
	PATH="$$PATH:$(CURDIR)/.venv/aws/bin" $(BIN)/python -m benchmarks.store
	PATH="$$PATH:$(CURDIR)/.venv/aws/bin" $(BIN)/python -m benchmarks.first_step

# In an environment of its own, since it pins botocore.
.venv/aws/bin/aws: | $(BIN)/python
	$(PYTHON) -m venv .venv/aws
	.venv/aws/bin/python -m pip install --quiet awscli

# Apart, since torch and DeepSpeed would look for a GPU if they found Triton.
.venv/liger: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ $(LIGER)

# SkyPilot, which pins click, and what it installs on a node that has no network.
.venv/sky/bin/sky: | $(BIN)/python
	$(PYTHON) -m venv .venv/sky
	.venv/sky/bin/python -m pip install --quiet 'skypilot[slurm]==$(SKYPILOT)'

.venv/sky-node/wheels: | $(BIN)/python
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.10 pip uv
	$(@D)/bin/python -m pip wheel --quiet --wheel-dir $@ 'skypilot[slurm,remote]==$(SKYPILOT)' pip wheel 'setuptools<70'

# A Debian system, which the `boot` tests start in a virtual machine. Making it takes root.
.tools/machine:
	rm -rf $@.part && mkdir -p $@.part
	mmdebstrap --quiet --variant=essential --include=linux-image-cloud-amd64,tiny-initramfs,systemd-sysv,udev,dbus \
		--include=cloud-init,busybox,curl,mdadm,xfsprogs bookworm $@.part
	mv $@.part $@

# An IAM simulator, for the `iam` tests.
.tools/iam/node_modules:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) @cloud-copilot/iam-simulate@$(IAM_SIMULATE)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link or a page that is missing from mkdocs.yml fails it.
docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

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
	$(INSTALL) '.[deepspeed,kubernetes,mlflow,tensorboard,wandb,dev]' --no-compile
	touch .venv/.installed $@
