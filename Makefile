# Each target does all its own set-up. PYTHON names the interpreter from which .venv is made.
PYTHON ?= python3
VENV := .venv
PIP := $(VENV)/bin/python -m pip install --quiet --no-compile
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# pip compiles nothing, so without a cache each new interpreter would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all test-cpp test-python sanitize lint bench clean

# torch 2.15 is the newest with TorchScript. Silero's package is there for its ONNX file alone.
$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade "pip>=25.1"
	$(PIP) --group base
	$(PIP) --no-deps silero-vad==6.2.3
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.base pyproject.toml
	$(PIP) --group $(patsubst .%,%,$(@F))
	touch $@

# Without its dependencies OpenVINO has no telemetry.
$(VENV)/.bench: $(VENV)/.base pyproject.toml
	$(PIP) --group bench
	$(PIP) --no-deps openvino
	touch $@

SOURCES := $(shell find csrc cmake -type f) CMakeLists.txt setup.py pyproject.toml
$(VENV)/.built: $(VENV)/.base $(SOURCES)
	ONNXRNN_BUILD_DIR=build/dev $(PIP) --no-build-isolation --editable ".[verify]"
	touch $@

setup: $(VENV)/.built

demo: setup
	$(VENV)/bin/python examples/silero_vad_demo.py $(if $(WAV),--wav "$(WAV)")

# After setup, ccache has the kernels for the C++ tests.
test: setup test-cpp test-python

# The same, with the slow tests: every real model in every form.
test-all: SELECTION :=
test-all: test

# $(call googletest,FOLDER,CMAKE OPTIONS,TEST OPTIONS)
define googletest
	cmake -S . -B build/$(1) -GNinja -DONNXRNN_OPS=OFF -DONNXRNN_TESTS=ON $(2) --log-level=WARNING
	cmake --build build/$(1)
	build/$(1)/tests/cpp/onnxrnn_tests --gtest_brief=1 $(3)
endef

test-cpp: $(VENV)/.base
	$(call googletest,tests)

SELECTION := -m "not slow"
test-python: setup $(VENV)/.test
	$(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile \
	  --no-loadscope-reorder $(SELECTION) $(PYTEST)

# These need CMake and Ninja, but not torch. SANITIZE takes more CMake options.
ADDRESS := -DONNXRNN_SANITIZE=address,undefined $(SANITIZE)
THREADED := --gtest_filter='Crew.*:Interruption.*:*Threads.*'
sanitize:
	$(call googletest,address,$(ADDRESS))
	$(call googletest,thread,-DONNXRNN_SANITIZE=thread -DONNXRNN_BASELINE_ONLY=ON,$(THREADED))

lint: setup test-cpp $(VENV)/.lint
	scripts/lint.sh

bench: setup $(VENV)/.bench
	$(VENV)/bin/python benchmarks/run.py $(BENCH)

clean:
	rm -rf build dist $(VENV)/.built python/*.egg-info
	rm -rf python/onnxrnn/lib python/onnxrnn/include python/onnxrnn/_built_with.py python/onnxrnn/_C.*.so
