# Every target sets up what it needs inside the checkout: .venv, .deps and build.
PYTHON ?= python3
BENCH ?=
SEED ?=
WHEEL ?=
RUNS ?= 1000000
FERRULE_GPU ?= auto

CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
CXX_FILES := $(shell find include src bindings tests examples benchmarks \
               -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cc' -o -name '*.cu')
BUILD_INPUTS := $(filter-out tests/% examples/% benchmarks/%,$(CXX_FILES)) \
                CMakeLists.txt bindings/CMakeLists.txt $(shell find cmake -type f) pyproject.toml
GCC_FOLDER = $(dir $(shell $(CXX) -print-libgcc-file-name))
ONEDNN := .deps/onednn
AARCH64 := .deps/aarch64-runtime
SYSROOT := $(AARCH64)/aarch64-conda-linux-gnu/sysroot
NO_DEVICES := --ignore=tests/gpu --ignore=tests/ascend

.PHONY: demo build test test-full test-aarch64 test-gpu-emulated test-gpu-compiled \
        test-ascend-mock fuzz gpu-check gpu-deps bench bench-c wheel lint format clean
.DELETE_ON_ERROR:

# For the CPU alone, unless there is a build already.
demo: $(or $(wildcard build/release/installed-*),build/release/installed-none)
	@$(BIN)/python examples/attention_step.py

build: build/release/installed-$(FERRULE_GPU)

test: build .venv/group-test build/sanitize build/emulator
	$(BIN)/pytest --native=build/sanitize --gpu-emulator=build/emulator -n 2

# Also needs the network, what test-gpu-compiled needs, clang-22, lld-22 and qemu-user.
test-full: build .venv/group-full build/sanitize-all build/sanitize-threads build/emulator \
           test-aarch64 test-gpu-compiled test-gpu-emulated test-ascend-mock
	$(BIN)/pytest --native=build/sanitize-all --gpu-emulator=build/emulator -m '' -n 2 $(NO_DEVICES)

test-aarch64: build .venv/group-test build/aarch64
	$(BIN)/pytest --native=build/aarch64 --qemu='qemu-aarch64 -L $(SYSROOT)' \
	  -k native -n 2 $(NO_DEVICES)

test-gpu-emulated: build .venv/group-test build/sanitize build/emulator
	$(BIN)/pytest --native=build/sanitize --gpu-emulator=build/emulator -m 'not compiled' -n 2 tests/gpu

test-ascend-mock: build .venv/group-test build/sanitize build/emulator
	$(BIN)/pytest --native=build/sanitize --gpu-emulator=build/emulator -m '' -n 2 tests/ascend

# Needs nvcc, and Debian's packages for HIP: see .ci/run.
test-gpu-compiled: build .venv/group-compiled build/hip
	$(BIN)/pytest -m compiled -n 2 tests/gpu

# Needs Debian's clang-22 and libclang-rt-22-dev. The corpus is kept, so a later run goes further.
fuzz: build/fuzz
	@mkdir -p build/fuzz/corpus
	cd build/fuzz && ./guided_fuzzer -runs=$(RUNS) -max_len=512 -len_control=0 -timeout=10 -verbosity=0 corpus

# These two use the caller's own Python, whose PyTorch is the one built for the GPU.
gpu-check gpu-deps: PATH := $(CALLERS_PATH)
gpu-check:
	@$(PYTHON) tools/gpu_check.py $(addprefix --wheel ,$(WHEEL))

gpu-deps:
	@$(PYTHON) tools/gpu_check.py --fetch-only

bench: build .venv/group-test $(ONEDNN)
	@LD_LIBRARY_PATH=$(CURDIR)/$(ONEDNN)/lib $(BIN)/ferrule bench $(BENCH)

bench-c: build
	@$(CXX) -std=c++23 -O2 -Iinclude benchmarks/c_abi.cc -Lbuild/release -lferrule \
	  -Wl,-rpath,$(CURDIR)/build/release -o build/c_abi
	@build/c_abi $(SEED)

# A manylinux wheel in dist, for the Python of .venv.
wheel: .venv/group-full
	rm -rf build/wheel
	FERRULE_GPU=$(FERRULE_GPU) $(BIN)/python -m build --wheel --outdir build/wheel
	$(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl

lint: build .venv/group-lint build/lint
	@$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@printf '%s\n' $(filter %.c %.cc %.cu,$(CXX_FILES)) | xargs -n 1 -P $$(nproc) $(BIN)/clang-tidy --quiet -p build/lint \
	  --extra-arg=--gcc-install-dir=$(GCC_FOLDER) --extra-arg=-idirafter$(GCC_FOLDER)include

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

build/release/installed-%: .venv/group-build $(BUILD_INPUTS)
	@rm -f build/release/installed-*
	@echo "Compiling Ferrule, which takes a few minutes."
	@FERRULE_GPU=$* $(BIN)/python -m pip install --quiet --no-build-isolation --editable . \
	  -Cbuild-dir=build/release -Ccmake.define.FERRULE_WERROR=$(if $(CI),ON,OFF) \
	  $(addprefix -Ccmake.define.,$(HEADERS))
	@touch $@

# Builds of the native tests, described in CMakePresets.json.
NATIVE := build/sanitize build/sanitize-all build/sanitize-threads build/fuzz build/aarch64 \
          build/emulator build/hip
.PHONY: $(NATIVE) build/lint
$(NATIVE): build/%: .venv/group-build
	$(BIN)/cmake --preset $* --log-level=WARNING
	$(BIN)/cmake --build $@ $(TARGET) -- --quiet

build/aarch64: | $(AARCH64)
build/emulator: TARGET := --target emulated_cuda doubled_ascend
build/sanitize-threads: TARGET := --target stress_runner
build/fuzz: TARGET := --target guided_fuzzer
build/hip: TARGET := --target ferrule_gpu

build/lint: .venv/group-build
	$(BIN)/cmake --preset lint --log-level=WARNING $(addprefix -D,$(HEADERS))

# A peer for benchmarks.
$(ONEDNN): | .venv/group-build
	$(BIN)/python tools/fetch.py linux-64 $@ 'onednn 3.13.* omp*'

$(AARCH64): | .venv/group-build
	$(BIN)/python tools/fetch.py noarch $@ sysroot_linux-aarch64==2.34 kernel-headers_linux-aarch64 \
	  libgcc-devel_linux-aarch64==16.2.0 libstdcxx-devel_linux-aarch64==16.2.0
