PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

# gpu-check installs nothing: without .venv it uses the Python that is on the path.
GPU_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,python3)
GPU_TESTS := tests/multilora/test_operator.py tests/adapters tests/training/test_pack.py \
	tests/backbones/test_grouped_kernel.py tests/backbones/test_omni.py
GPU_RESULTS ?= benchmarks/results/gpu.json

.PHONY: install demo test lint gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/factory demo --workspace demo-workspace

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

gpu-check:
	$(GPU_PYTHON) -m pytest -q --numprocesses 8 $(GPU_TESTS) -k 'plain_loop or lora or bfloat16'
	PYTHONPATH=kernels $(GPU_PYTHON) -m benchmarks.gpu --out $(GPU_RESULTS)
