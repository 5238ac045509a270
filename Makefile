PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-slow test-device lint

demo: .venv/installed
	$(BIN)/torchrun --standalone --nproc-per-node 2 train.py recipe=tiny device=cpu run.dir=outputs/demo
	$(BIN)/myelin generate outputs/demo --prompt 'def ' --temperature 0.7 --max-tokens 120

test: .venv/installed
	$(PYTEST)

test-slow: .venv/installed-all .venv-pcluster/installed
	$(PYTEST) -m slow

# In the active environment if there is one: Neuron's packages come from AWS's index.
test-device: $(if $(VIRTUAL_ENV),,.venv/installed)
	$(if $(VIRTUAL_ENV),python,$(BIN)/python) -m tests.device_report

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[test]'
	touch $@

.venv/installed-all: .venv/installed
	$(INSTALL) --editable '.[test,lint,titan,wandb]'
	touch $@

# Apart, because its pins clash with ours.
.venv-pcluster/installed:
	$(PYTHON) -m venv .venv-pcluster
	.venv-pcluster/bin/pip install --quiet aws-parallelcluster==3.16.1
	touch $@
