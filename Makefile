# Every target sets up what it needs. docs/development.md describes them.

PYTHON ?= python3
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# With these, ccache leaves the checkout's folder out of its keys, so that checkouts share a cache.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
# Without this, ccache passes over every file that uses a precompiled header.
export CCACHE_SLOPPINESS := pch_defines,time_macros

NVCC := $(firstword $(shell command -v nvcc) \
                    $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
CARDS := $(filter 8.% 9.% 10.% 11.% 12.%, \
           $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true))
CAN_RUN_GPU := $(and $(NVCC),$(CARDS))
GPU_BACKENDS := $(if $(CAN_RUN_GPU),$(if $(filter 9.0,$(CARDS)),hopper) portable)
BACKENDS ?= cpu emulated-hopper emulated-portable $(GPU_BACKENDS)
SAMPLED_BACKENDS ?=
# Without a card: the oldest, whose code differs the most, and Hopper.
ARCHITECTURES ?= $(if $(CARDS),native,80,90)
PACKAGED_ARCHITECTURES ?= all
packaged_cards = $(subst native,$(subst .,,$(or $(CARDS),all)),$(PACKAGED_ARCHITECTURES))
packages_hopper = $(findstring 90,$(subst all,90,$(packaged_cards)))
PACKAGED_BACKENDS ?= cpu $(if $(NVCC),portable $(if $(packages_hopper),hopper))

CPP_FILES = $(shell find include src tests examples -type f -regex '.*\.\(c\|cpp\|cu\|cuh\|h\|hpp\)')

on_if = $(if $(1),ON,OFF)

# $(call require,PROGRAM,HOW TO GET IT)
require = command -v $(1) >/dev/null || { echo "$(1) was not found. $(2)" >&2; exit 1; }

# $(call configure,FOLDER,OPTIONS)
configure = $(BIN)/cmake -S . -B $(1) -G Ninja -DPython_EXECUTABLE=$(BIN)/python $(2) $(CMAKE_FLAGS)

# $(call configure_main,WITH GPU KERNELS,WITH TESTS)
configure_main = $(call configure,build,-DATTENTILE_TORCH=ON -DATTENTILE_GPU=$(call on_if,$(1)) \
  -DATTENTILE_ARCHITECTURES=$(ARCHITECTURES) \
  -DATTENTILE_EMULATOR=$(call on_if,$(2)) -DATTENTILE_TESTS=$(call on_if,$(2)))

define compile_main
$(BIN)/cmake --build build -j $(JOBS)
mkdir -p python/attentile/lib
cp --remove-destination build/lib/libattentile*.so python/attentile/lib/
endef

# Without CXX, scikit-build-core calls the compiler by another name, and misses build/'s ccache keys.
pip_build_settings = CXX="$${CXX:-c++}" \
  CMAKE_ARGS="-DATTENTILE_ARCHITECTURES=$(PACKAGED_ARCHITECTURES) $(CMAKE_FLAGS)" \
  CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS)

check_packages = $(BIN)/python tests/install/check_packages.py --backends $(PACKAGED_BACKENDS)

.PHONY: demo test build lint format sanitize memcheck clean tools
.PHONY: wheel sdist check-wheel check-install
.NOTPARALLEL:

# The GPU kernels take minutes to compile, so the demo builds them only for a card that runs them.
demo: tools
	@$(if $(CARDS),,echo "No GPU from Ampere on was found, so the demo runs on the CPU.")
	$(call configure_main,$(CAN_RUN_GPU),)
	$(compile_main)
	$(BIN)/python examples/demo.py

build: tools
	$(call configure_main,$(NVCC),yes)
	$(compile_main)

# The workers fill the cores, so each gets one thread. malloc keeps the memory of freed tensors,
# which the FP64 reference would otherwise fault in again at every step.
test: build
	$(BIN)/ctest --test-dir build -j $(JOBS) --output-on-failure --no-tests=error
	set -e; for backend in $(BACKENDS); do \
	  echo "Testing the $$backend back end"; \
	  case " $(SAMPLED_BACKENDS) " in *" $$backend "*) marks=memcheck;; *) marks=;; esac; \
	  ATTENTILE_BACKEND=$$backend OMP_NUM_THREADS=1 \
	    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000 \
	    $(BIN)/python -m pytest -q -m "$$marks" -n $(JOBS) --maxprocesses 8 $(PYTEST_FLAGS); \
	done

lint: tools
	@$(call require,$(CLANG_FORMAT),On Debian: apt install clang-format-22)
	@$(call require,$(CLANG_TIDY),On Debian: apt install clang-tidy-22)
	$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(call configure_main,$(NVCC),yes)
	$(BIN)/python .ci/tidy.py build --clang-tidy $(CLANG_TIDY) --jobs $(JOBS)

format: .venv/installed
	@$(call require,$(CLANG_FORMAT),On Debian: apt install clang-format-22)
	$(CLANG_FORMAT) -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# -Og compiles a third faster than -O1, and the tests run as fast.
sanitize: tools
	$(call configure,build-sanitize,-DATTENTILE_SANITIZE=ON -DATTENTILE_GPU=OFF \
	  -DATTENTILE_EMULATOR=ON -DATTENTILE_TESTS=ON -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	  -DCMAKE_CXX_FLAGS_RELWITHDEBINFO="-Og -g1")
	$(BIN)/cmake --build build-sanitize -j $(JOBS)
	$(BIN)/ctest --test-dir build-sanitize -j $(JOBS) --output-on-failure --no-tests=error

# PyTorch's caching allocator would hide an overrun that stays inside one of its large blocks.
memcheck: export PATH := $(PATH):$(dir $(NVCC))
memcheck: build
	@$(call require,compute-sanitizer,It comes with the CUDA toolkit.)
	@$(if $(CARDS),,echo "make memcheck needs a GPU." >&2; exit 1)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	  OMP_NUM_THREADS=1 compute-sanitizer --tool memcheck --target-processes all --error-exitcode 1 \
	  $(BIN)/python -m pytest -q -m memcheck -n $(JOBS) --maxprocesses 6 $(PYTEST_FLAGS)

wheel: tools
	rm -f dist/*.whl
	$(pip_build_settings) $(BIN)/python -m pip wheel -v --no-build-isolation --no-deps -w dist .

sdist: .venv/installed
	rm -f dist/*.tar.gz
	$(BIN)/python -c 'from scikit_build_core.build import build_sdist; build_sdist("dist")'

# The checks build for what `make build` does, so that ccache has the kernels already.
check-wheel check-install: PACKAGED_ARCHITECTURES = $(ARCHITECTURES)

check-wheel: wheel
	$(check_packages) --borrow-dependencies --wheel dist/*.whl

check-install: wheel sdist
	$(pip_build_settings) $(check_packages) --wheel dist/*.whl --sdist dist/*.tar.gz --repository .

clean:
	rm -rf build build-sanitize build-wheel dist python/attentile/lib

tools: .venv/installed
	@$(call require,$(CXX),A C++20 compiler is needed. On Debian or Ubuntu: apt install g++)
	@$(if $(NVCC),,echo "nvcc was not found, so this build is for the CPU only. For the GPU," \
	  "install CUDA 13 or later: https://developer.nvidia.com/cuda-downloads")

.venv/installed: .ci/requirements.txt
	@$(call require,$(PYTHON),Python 3.10 or later is needed. On Debian or Ubuntu: apt install python3-venv)
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv || \
	  { echo "Python's venv module is needed. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -r $<
	echo "$(CURDIR)/python" > \
	  "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/attentile.pth"
	touch $@
