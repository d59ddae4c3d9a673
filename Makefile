# Ray has no build for a later Python.
PYTHON ?= python$(shell cat .python-version)
# The engines and peers that judge us have no builds for that one, and pin an older torch (constraints.txt).
OLDER_PYTHON ?= python3.11
VENV := .venv
BIN := $(VENV)/bin
ENGINES := .venv-engines
LOADERS := OMP_NUM_THREADS=1 PYTHONPATH=tests/support $(BIN)/python -m loaders
# The GPU targets install nothing: they use the Python that already has your CUDA or ROCm torch.
GPU_PYTHON ?= python3
# Options for the benchmarks, such as BENCH="--folder /mnt/nvme".
BENCH ?=

.PHONY: demo test test-arm test-engines test-peers engine-data lint format bench bench-all bench-quality bench-four-bit bench-formats bench-fine-tune bench-remote test-gpu bench-gpu soak fuzz audit

$(VENV)/demo: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet -e '.[transformers]'
	touch $@

$(VENV)/dev: $(VENV)/demo
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

# The peers pin their own versions of transformers, so each gets a venv.
PEER_llmcompressor := llmcompressor
PEER_msmodelslim := msmodelslim==26.1.0 transformers==4.57.6
PEER_modelopt := nvidia-modelopt==0.49.0 transformers accelerate
PEER_writers := llmcompressor bitsandbytes torchao amd-quark
.venv-llmcompressor/ready .venv-msmodelslim/ready .venv-modelopt/ready .venv-writers/ready: .venv-%/ready:
	$(OLDER_PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c constraints.txt $(PEER_$*)
	touch $@

# The engines' own wheels beside a CPU torch, with only what loading a model imports. Torch goes first, or a CUDA build
# of several GB comes instead.
$(ENGINES)/ready: tests/support/loaders/libraries.txt tests/support/loaders/engines.txt
	$(OLDER_PYTHON) -m venv $(ENGINES)
	$(ENGINES)/bin/pip install --quiet --no-compile -c constraints.txt torch
	$(ENGINES)/bin/pip install --quiet --no-compile -c constraints.txt -r tests/support/loaders/libraries.txt
	$(ENGINES)/bin/pip install --quiet --no-compile --no-deps -r tests/support/loaders/engines.txt
	touch $@

# A real S3 server for the tests, which use moto without it.
.seaweedfs:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

demo: $(VENV)/demo
	$(BIN)/python examples/demo.py

# The workers already fill the cores, and torch's threads would spin while they wait for one.
test: $(VENV)/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-engines: $(VENV)/dev $(ENGINES)/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup -m engines tests/engines

test-peers: $(VENV)/dev .venv-modelopt/ready .venv-msmodelslim/ready .venv-writers/ready
	$(BIN)/pytest -m peers tests/formats

.arm/python: tests/arm/install.sh $(VENV)/dev
	tests/arm/install.sh .arm $(BIN)/python

test-arm: .arm/python
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/arm/same_bytes.py
	OMP_NUM_THREADS=1 .arm/python -m pytest -m 'not gpu' --ignore tests/kernels/test_gpu_device.py tests/kernels tests/execution/test_to_*.py

engine-data: $(VENV)/dev $(ENGINES)/ready
	$(LOADERS).derive
	$(LOADERS).derive_cache_scales

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/python docs/generate.py

bench: $(VENV)/dev .venv-llmcompressor/ready
	$(BIN)/python -m benchmarks.headline --peers .venv-llmcompressor/bin/python $(BENCH)

bench-all: $(VENV)/dev .venv-llmcompressor/ready
	$(BIN)/pip install --quiet py-spy
	PYTHONPATH=tests/support $(BIN)/python -m benchmarks.survey --peers .venv-llmcompressor/bin/python $(BENCH)

bench-quality: $(VENV)/dev .venv-llmcompressor/ready .venv-msmodelslim/ready
	$(BIN)/python -m benchmarks.quality --llm-compressor .venv-llmcompressor/bin/python --msmodelslim .venv-msmodelslim/bin/msmodelslim $(BENCH)

bench-four-bit: $(VENV)/dev .venv-llmcompressor/ready .venv-msmodelslim/ready
	$(BIN)/python -m benchmarks.four_bit_quality --llm-compressor .venv-llmcompressor/bin/python --msmodelslim .venv-msmodelslim/bin/msmodelslim $(BENCH)

bench-formats: $(VENV)/dev .venv-llmcompressor/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.formats --llm-compressor .venv-llmcompressor/bin/python $(BENCH)

bench-fine-tune: $(VENV)/dev
	$(BIN)/python -m benchmarks.fine_tune $(BENCH)

bench-remote: $(VENV)/dev .seaweedfs
	PYTHONPATH=tests/support $(BIN)/python -m benchmarks.hub
	PYTHONPATH=tests/support $(BIN)/python -m benchmarks.stores $(BENCH)

test-gpu:
	CKPTCONV_REQUIRE_GPU=1 $(GPU_PYTHON) -m pytest -m gpu tests/kernels tests/execution tests/formats tests/tuning

bench-gpu:
	PYTHONPATH=tests/support $(GPU_PYTHON) -m benchmarks.gpu $(BENCH)

soak: $(VENV)/dev
	CKPTCONV_KILLS=200 $(BIN)/pytest tests/execution/test_resume.py -k killed
	CKPTCONV_KILLS=50 $(BIN)/pytest tests/storage/test_object_stores.py -k kills

fuzz: $(VENV)/dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/support/fuzz.py -max_total_time=300

audit: $(VENV)/dev $(ENGINES)/ready
	$(LOADERS).audit
	PYTHONPATH=. $(BIN)/python tests/support/audit_architectures.py
