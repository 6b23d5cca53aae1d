# Each target builds its own virtual environment, but for `make gpu`, which uses the Python that it is given.
PYTHON ?= python3
# TORCH=torch takes the newest.
TORCH ?= torch==2.13.0
OUT ?= results
# The commit that `make diff-kernels` compares the working tree with.
BASE ?= HEAD
PYTEST = .venv-test/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal
# What Triton's version can change. The searches and the long lists of shapes try the planner, and one run is enough.
TRITON_TESTS = tests/kernels tests/executors tests/ops tests/ptx -k "not numpy" \
	-m "every_triton or not (exhaustive or hypothesis)"

.PHONY: bench test test-exhaustive cliffs diff-kernels lint test-oldest-triton test-numpy-alone gpu rehearse-gpu

bench: .venv-bench/ready
	.venv-bench/bin/tritensor bench $(ARGS)

test: .venv-test/ready
	$(PYTEST) $(ARGS)

test-exhaustive: .venv-test/ready
	TRITENSOR_EXAMPLES=$${TRITENSOR_EXAMPLES:-150} $(PYTEST) -m "exhaustive or hypothesis" $(ARGS)

cliffs: .venv-test/ready
	.venv-test/bin/python -m tests.ptx.cliffs $(ARGS)

diff-kernels: .venv-test/ready
	.venv-test/bin/python -m tests.ptx.diff $(BASE) $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-logo

test-oldest-triton: .venv-test/ready
	.venv-test/bin/pip install --quiet --no-deps --upgrade --target .venv-test/oldest-triton triton==3.6.0
	PYTHONPATH=$(CURDIR)/.venv-test/oldest-triton $(PYTEST) $(or $(ARGS),$(TRITON_TESTS))

test-numpy-alone:
	$(PYTHON) -m venv .venv-numpy
	.venv-numpy/bin/pip install --quiet --editable . pytest
	.venv-numpy/bin/python -m pytest --noconftest tests/test_numpy_alone.py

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
