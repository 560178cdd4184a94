# Every target sets up what it needs inside the checkout: .venv, .deps and build.
PYTHON ?= python3
BENCH ?=

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
CXX_FILES := $(shell find include src bindings tests examples \
               -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cc' -o -name '*.cu')
BUILD_INPUTS := $(filter-out tests/% examples/%,$(CXX_FILES)) \
                CMakeLists.txt bindings/CMakeLists.txt $(wildcard cmake/*) pyproject.toml
ONEDNN := .deps/onednn

.PHONY: demo build test test-full test-aarch64 check-cuda-headers bench lint format clean
.DELETE_ON_ERROR:

demo: build
	@$(BIN)/python examples/attention_step.py

build: build/release/installed

test: build .venv/group-test build/sanitize
	$(BIN)/pytest --native=build/sanitize

# Also needs the network, nvcc, and Debian's g++-aarch64-linux-gnu and qemu-user.
test-full: build .venv/group-full build/sanitize-all check-cuda-headers test-aarch64
	$(BIN)/pytest --native=build/sanitize-all -m ''

test-aarch64: build .venv/group-test build/aarch64
	$(BIN)/pytest --native=build/aarch64 --emulator='qemu-aarch64 -L /usr/aarch64-linux-gnu' -k native

check-cuda-headers:
	@mkdir -p build
	nvcc -std=c++17 -arch=sm_90 -Werror all-warnings -Iinclude -Isrc \
	  -c tests/native/shared_headers.cu -o build/shared_headers.o

bench: build .venv/group-test $(ONEDNN)
	@LD_LIBRARY_PATH=$(CURDIR)/$(ONEDNN)/lib $(BIN)/ferrule bench $(BENCH)

lint: build .venv/group-lint build/lint
	@$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@printf '%s\n' $(filter %.c %.cc,$(CXX_FILES)) | xargs -n 1 -P $$(nproc) $(BIN)/clang-tidy --quiet -p build/lint
	$(BIN)/clang-tidy --quiet tests/native/shared_headers.cu -- -x c++ -std=c++17 -Iinclude -Isrc -D__global__=

format: .venv/group-lint
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build

.venv/ready:
	tools/make_venv.sh $(PYTHON) .venv
	@touch $@

.PRECIOUS: .venv/group-%
.venv/group-%: .venv/ready pyproject.toml
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@

# Set where tools/make_venv.sh had to fetch Python's headers.
HEADERS = $(patsubst %/Python.h,Python_INCLUDE_DIR=%,$(shell find $(CURDIR)/.venv/include -name Python.h))

build/release/installed: .venv/group-build $(BUILD_INPUTS)
	@echo "Compiling Ferrule, which takes a minute or two."
	@$(BIN)/python -m pip install --quiet --no-build-isolation --editable . \
	  -Cbuild-dir=build/release -Ccmake.define.FERRULE_WERROR=$(if $(CI),ON,OFF) \
	  $(addprefix -Ccmake.define.,$(HEADERS))
	@touch $@

# Builds of the native tests, described in CMakePresets.json.
NATIVE := build/sanitize build/sanitize-all build/aarch64
.PHONY: $(NATIVE) build/lint
$(NATIVE): build/%: .venv/group-build
	$(BIN)/cmake --preset $* --log-level=WARNING
	$(BIN)/cmake --build $@ -- --quiet

build/lint: .venv/group-build
	$(BIN)/cmake --preset lint --log-level=WARNING $(addprefix -D,$(HEADERS))

# A peer for benchmarks. This build needs a newer C++ runtime than Debian 12 has.
$(ONEDNN): | .venv/group-build
	$(BIN)/python tools/fetch.py linux-64 $@ 'onednn 3.13.* omp*' 'libstdcxx>=15'
