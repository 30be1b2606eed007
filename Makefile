# Each target sets up what it needs in .venv. Pass options as in `make bench ARGS=overhead`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test sweeps lint bench gpu stand-in conformance operators programs interruptions soak notebooks run-notebooks docs check-install

# Checks and benchmarks leave the user's cache of compiled programs alone.
bench conformance operators programs interruptions soak run-notebooks check-install: export JAXSYNC_CACHE = off

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py $(ARGS)

# Each worker has one core, so a second torch thread would only spin.
test sweeps: export OMP_NUM_THREADS = 1
test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not sweep" $(ARGS)

sweeps: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m sweep $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

# A case that hangs ends its worker at the time limit, and fails. Another worker takes the rest.
GPU_CASES := -m pytest tests/gpu -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

stand-in: export OMP_NUM_THREADS = 1
stand-in: $(VENV)/.test
	$(BIN)/python tests/gpu/stand_in/run.py $(GPU_CASES) --numprocesses 2 --dist loadgroup $(ARGS)

# For a machine with NVIDIA GPUs. It stops at once unless both JAX and torch see one.
gpu: export JAX_PLATFORMS = cuda,cpu
gpu: $(VENV)/.test $(VENV)/.cuda13
	$(BIN)/python -c "import jax, torch; print(jax.devices('gpu'), torch.cuda.get_device_name())"
	XLA_FLAGS= $(BIN)/pytest --exitfirst tests/test_any_device.py \
		"tests/test_resnet.py::test_three_steps_equal_pytorch[1]"
	XLA_FLAGS= $(BIN)/python $(GPU_CASES) --numprocesses 1
	$(BIN)/python -m benchmarks train_step
	$(BIN)/python -m benchmarks wrapper

conformance: $(VENV)/.test
	$(BIN)/python -m conformance $(ARGS)

operators: $(VENV)/.test
	$(BIN)/python tests/bridge/op_db_sweep.py
	$(BIN)/python tests/bridge/module_db_sweep.py

programs: $(VENV)/.test
	XLA_FLAGS=--xla_backend_optimization_level=0 PYTHONPATH=tests $(BIN)/python -m rows.random_programs $(ARGS)

interruptions: $(VENV)/.test
	$(BIN)/python tests/interrupted_runs.py $(ARGS)

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak $(ARGS)

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks

# With JAXSYNC_QUICK=1 they run at reduced size, and their outputs are not kept.
run-notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter nbconvert notebooks/*.ipynb --to notebook \
		--execute --ExecutePreprocessor.record_timing=False \
		$(if $(JAXSYNC_QUICK),--output-dir build/notebooks,--inplace)
	$(BIN)/jupyter nbconvert --coalesce-streams $(if $(JAXSYNC_QUICK),build/)notebooks/*.ipynb

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

check-install:
	$(PYTHON) tests/check_install.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
