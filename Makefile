# Each target does its own set-up. docs/internals/development.md says what they check and need.

PYTHON ?= python3
VENV := .venv
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
unexport MAKEFLAGS  # Ninja would try to join a job server that it has not been handed
unexport PYTHONDONTWRITEBYTECODE  # the large environments are compiled only as far as they are imported

NATIVE_SOURCES := $(shell find csrc -type f) CMakeLists.txt setup.py pyproject.toml
CXX_FILES := $(shell find csrc tests bench conformance -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-integration test-slow lint format bench bench-compare conformance sanitize emulate \
        test-install test-wheel test-oldest test-triton test-gpu-code count-instructions gpu-check clean

$(VENV)/requirements: requirements-dev.txt tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -r $<
	touch $@

$(VENV)/qk: $(VENV)/requirements $(NATIVE_SOURCES)
	$(IN_VENV) QK_BUILD_DIR=build/dev pip install -q --no-build-isolation --no-deps -e .
	touch $@

build: $(VENV)/qk

demo: build
	$(VENV)/bin/python -m qk demo

test: build
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -n auto --maxprocesses 8

test-integration: build
	$(VENV)/bin/pytest -m integration

test-slow: build
	$(VENV)/bin/pytest -m slow

lint: $(VENV)/requirements
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/requirements
	$(VENV)/bin/ruff format
	$(VENV)/bin/clang-format -i $(CXX_FILES)

RUN ?= build/bench/run.json

bench: build
	mkdir -p $(dir $(RUN))
	$(VENV)/bin/pytest bench -q --disable-warnings --show-capture=no --benchmark-quiet --benchmark-json $(RUN) $(ARGS)
	$(VENV)/bin/python bench/report.py $(RUN)

bench-compare: build
	$(VENV)/bin/python bench/report.py $(RUN) --against $(or $(OLD),$(error name the earlier run: OLD=file.json))

# --- The real runtimes. TOSA's model pins NumPy, so it has an environment of its own.

build/tosa/requirements: conformance/requirements-tosa.txt
	$(PYTHON) -m venv build/tosa
	build/tosa/bin/pip install -q -r $<
	touch $@

$(VENV)/conformance: conformance/requirements.txt $(VENV)/qk
	$(VENV)/bin/pip install -q -r $<
	touch $@

conformance: $(VENV)/conformance build/tosa/requirements
	OMP_NUM_THREADS=1 QK_TOSA_PYTHON=$(CURDIR)/build/tosa/bin/python \
	  $(VENV)/bin/pytest -n auto --maxprocesses 8 --dist worksteal conformance -k '$(ONLY)'

# --- The torch-free C++, on x86-64.

JOBS ?= 3000
COMPARE := tests/native/compare_backends
SANITIZERS := -O1;-g1;-fno-inline;-fsanitize=address,undefined,float-cast-overflow;-fno-sanitize-recover=all
CCACHE := $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
native = $(IN_VENV) cmake -G Ninja -S . -B build/$(1) --log-level=WARNING $(CCACHE) $(2) \
         && $(IN_VENV) cmake --build build/$(1)

sanitize: $(VENV)/requirements
	$(call native,sanitize,'-DQK_TEST_FLAGS=$(SANITIZERS)' -DQK_SIMDE=ON -DQK_CUDA_ON_HOST=ON)
	build/sanitize/$(COMPARE) $(JOBS) avx2 avx512 cuda

# NEON under QEMU must give x86's digest. The second run is on a processor without AVX, where any vector code
# that had leaked into the fallback would trap.
emulate: $(VENV)/requirements
	$(call native,neon,-DCMAKE_BUILD_TYPE=Release -DQK_TEST_FLAGS=-static -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	$(call native,x86,-DCMAKE_BUILD_TYPE=Release)
	qemu-aarch64 build/neon/$(COMPARE) $(JOBS) neon > build/neon/results || (cat build/neon/results; false)
	qemu-x86_64 -cpu Nehalem build/x86/$(COMPARE) $(JOBS) scalar > build/x86/results
	diff build/x86/results build/neon/results && cat build/neon/results

# --- Installing. One wheel, built with CUDA, must pass under a CUDA torch and a CPU-only one.

test-install: build
	$(VENV)/bin/pytest $(or $(INSTALL_TESTS),tests/install)

CUDA_VENV := build/venv-cuda
CPU_VENV := build/venv-cpu
# These need nothing of qk's but torch.
OP_TESTS := $(filter-out $(addprefix tests/test_,bench_report.py cli.py docs.py public.py stored%.py structure.py),$(wildcard tests/test_*.py))
# `make test` runs every ISA, and the kernels know nothing of which torch calls them. The tests still
# compare the kernels with the reference.
ONE_ISA := --backends scalar
TRITON_CODE_TESTS := $(wildcard tests/gpu/test_triton_*.py) tests/gpu/test_replay.py
IN_INTERPRETER := --backends triton-interpreter -m 'on_backend and not slow and not integration'

$(CUDA_VENV)/requirements: tests/requirements.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install -q --no-compile torch==2.14.1 -r $<
	touch $@

$(CUDA_VENV)/qk: $(CUDA_VENV)/requirements $(NATIVE_SOURCES) $(shell find python triton_kernels -name '*.py')
	rm -rf build/wheel build/lib.*
	QK_CUDA=1 $(CUDA_VENV)/bin/pip wheel -q --no-deps -w build/wheel .
	$(CUDA_VENV)/bin/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	touch $@

test-wheel: $(CUDA_VENV)/qk
	$(CUDA_VENV)/bin/pytest -q $(ONE_ISA) $(WHEEL_TESTS)
	$(PYTHON) -m venv $(CPU_VENV)
	$(CPU_VENV)/bin/pip install -q torch==2.13.0 numpy pytest hypothesis
	$(CPU_VENV)/bin/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	$(CPU_VENV)/bin/pytest -q $(ONE_ISA) $(addprefix tests/test_,backends.py gradients.py observe.py quant.py)

# The same wheel, under the oldest torch that qk supports and the Triton that comes with that.
OLDEST_VENV := build/venv-oldest

$(OLDEST_VENV)/requirements:
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install -q --no-compile torch==2.11.0 triton==3.6.0 numpy pytest hypothesis pydantic PyYAML regex tqdm
	touch $@

test-oldest: $(OLDEST_VENV)/requirements $(CUDA_VENV)/qk
	$(OLDEST_VENV)/bin/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	$(OLDEST_VENV)/bin/pytest -q $(ONE_ISA) $(OP_TESTS) $(TRITON_CODE_TESTS)
	$(OLDEST_VENV)/bin/pytest -q $(ONE_ISA) tests/gpu/test_models.py tests/quantization/test_fusion.py -k 'not onnx and not language'
	TRITON_INTERPRET=1 $(OLDEST_VENV)/bin/pytest -q $(IN_INTERPRETER) $(OP_TESTS)

# --- The GPU back ends. Only gpu-check needs a GPU.

test-triton: $(CUDA_VENV)/qk
	TRITON_INTERPRET=1 $(CUDA_VENV)/bin/pytest -q $(IN_INTERPRETER) $(TRITON_TESTS)

test-gpu-code: count-instructions
	$(CUDA_VENV)/bin/pytest -q tests/gpu/test_check.py tests/gpu/test_cuda_code.py $(TRITON_CODE_TESTS)
	$(CUDA_VENV)/bin/python tests/gpu/launch_cost.py

count-instructions: $(CUDA_VENV)/qk
	PYTHONPATH=tests/gpu $(CUDA_VENV)/bin/python tests/gpu/counts/count.py $(if $(ONLY),'$(ONLY)')

flag = $(if $(2),--$(1) $(2))

gpu-check:
	@PYTHONPATH="bench:$$PYTHONPATH" $(PYTHON) tests/gpu/check.py $(call flag,stages,$(STAGES)) $(call flag,backends,$(BACKENDS)) \
	  $(call flag,logs,$(LOGS)) $(call flag,seconds,$(LIMIT)) $(call flag,wheels,$(WHEELS))

clean:
	rm -rf $(VENV) build dist *.egg-info python/qk/*.so
