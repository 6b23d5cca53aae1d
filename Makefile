# `make bench` and `make test` each build their own virtual environment. `make gpu` uses the Python it is given.
PYTHON ?= python3
TORCH ?= torch==2.13.0
OUT ?= results

.PHONY: bench test lint test-oldest-triton gpu rehearse-gpu

bench: .venv-bench/ready
	.venv-bench/bin/tritensor bench $(ARGS)

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

test-oldest-triton: .venv-test/ready
	.venv-test/bin/pip install --quiet --no-deps --upgrade --target .venv-test/oldest-triton triton==3.6.0
	PYTHONPATH=$(CURDIR)/.venv-test/oldest-triton .venv-test/bin/python -m pytest -n auto --maxprocesses 8 $(ARGS)

gpu:
	$(PYTHON) -m benchmarks.gpu_run $(OUT)

rehearse-gpu:
	$(PYTHON) -m benchmarks.gpu_run $(OUT) --rehearse

.venv-bench/ready: EXTRAS = gpu,plot
.venv-test/ready: EXTRAS = gpu,plot,test,lint
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install "$(TORCH)" --editable ".[$(EXTRAS)]"
	touch $@
