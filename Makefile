# Every target sets up what it needs. docs/development.md says what each one shows.

PYTHON ?= python3
VENV ?= .venv
PIP_FLAGS ?=
PYTEST_FLAGS ?=
MICROMAMBA ?= micromamba
CONDA_ONEDNN ?= build/onednn-3.13
TORCH ?= 2.14.1
LONG ?=
EMULATE ?= ON

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --constraint constraints.txt $(PIP_FLAGS)
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)
WORKERS ?= --numprocesses 2
BUILD_INPUTS := pyproject.toml constraints.txt $(shell find native)
CPP_SOURCES := $(shell find native tests -name '*.[ch]pp' -o -name '*.[ch]')
DEV := $(VENV)/.installed-dev
SANITIZED := build/sanitized-emulate-$(EMULATE)

# Only to import them takes longer than many a rerun.
WITHOUT_OPINFOS := tests/ops tests/kernels --ignore tests/ops/test_opinfo.py

ifeq ($(filter-out 0,$(LONG)),)
FORM := -m "not long"
HEAVY := -m "heavy and not long"
PROFILE := brief
PROPERTIES := $(WORKERS) $(WITHOUT_OPINFOS) -m hypothesis
WIDE := $(WORKERS) $(WITHOUT_OPINFOS) -m "not heavy" -k "hypothesis or avx512 or kernels"
ISAS := SSE41
else
FORM :=
HEAVY := -m heavy
PROFILE := long
PROPERTIES := $(WORKERS) tests/ops tests/kernels
WIDE := $(PROPERTIES)
ISAS := SSE41 AVX2
endif
PROFILED := HYPOTHESIS_PROFILE=$(or $(HYPOTHESIS_PROFILE),$(PROFILE))

# With more threads than cores, OpenMP's spinning makes a test a hundred times slower.
PASSIVE := OMP_WAIT_POLICY=passive

WIDEST := from primcache.kernels import routing; print(routing.isa())
CAPPED := PRIMCACHE_MAX_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2
# The tests whose kernels depend on the instruction set.
BY_WIDTH := tests/kernels tests/ops $(patsubst %,tests/models/test_%.py,backend precision)

# Each of these is one file of tests/robustness.
ONE_FILE := test-sweep test-memory test-huge test-stress test-exit test-allocation
# The longest come first, so that several jobs end at about the same time.
ROBUSTNESS := test-sanitizers test-heavy test-install test-onednn313 test-threads test-lowest
ROBUSTNESS += test-isa $(ONE_FILE)

.PHONY: setup demo test bench lint robustness test-torch test-ray wheel clean $(ROBUSTNESS)

setup: $(DEV)

demo: $(DEV)
	$(BIN)/python examples/demo.py

test: $(DEV)
	$(PASSIVE) $(PYTEST) $(WORKERS) -m "not heavy"
	if [ "$$($(BIN)/python -c '$(WIDEST)')" = avx512 ]; then \
		$(CAPPED) $(PASSIVE) $(PROFILED) $(PYTEST) $(WORKERS) -m "not heavy" $(BY_WIDTH); \
	fi

bench: $(VENV)/.installed-bench
	$(BIN)/python -m bench

wheel: $(DEV)
	$(BIN)/python scripts/build_wheel.py dist

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)

robustness: $(ROBUSTNESS)

test-heavy: $(DEV)
	$(PASSIVE) $(PYTEST) $(WORKERS) $(HEAVY)

test-isa: $(DEV)
	for isa in $(ISAS); do \
		ONEDNN_MAX_CPU_ISA=$$isa $(PASSIVE) $(PROFILED) $(PYTEST) $(PROPERTIES) || exit; \
	done

test-threads: $(DEV)
	$(PASSIVE) $(PROFILED) $(PYTEST) $(PROPERTIES) --threads 1
	$(PASSIVE) $(PROFILED) $(PYTEST) $(PROPERTIES) --threads 4

# This build needs a newer libstdc++ than the system's, which torch would otherwise load first.
CONDA_LIBRARY := $(abspath $(CONDA_ONEDNN))/lib/libdnnl.so.3
ON_CONDA := LD_PRELOAD=$(dir $(CONDA_LIBRARY))libstdc++.so.6 PRIMCACHE_DNNL_LIBRARY=$(CONDA_LIBRARY)
IOMP_LIBRARY := $(abspath build/onednn-iomp)/lib/libdnnl.so.3

ifneq ($(CI)$(wildcard $(CONDA_LIBRARY))$(shell command -v $(MICROMAMBA)),)
test-onednn313: $(DEV) $(CONDA_LIBRARY) $(IOMP_LIBRARY)
	CONDA_LIBRARY=$(CONDA_LIBRARY) IOMP_LIBRARY=$(IOMP_LIBRARY) MICROMAMBA=$(MICROMAMBA) \
		$(PASSIVE) $(PYTEST) tests/robustness/test_other_onednn.py
	$(ON_CONDA) $(PASSIVE) $(PYTEST) tests/robustness/test_newer_onednn.py
	$(ON_CONDA) $(PASSIVE) $(PROFILED) $(PYTEST) $(PROPERTIES)
else
test-onednn313:
	@echo "SKIPPED $@: install micromamba, or set CONDA_ONEDNN to a prefix that has oneDNN 3.13."
endif

$(CONDA_LIBRARY):
	@command -v $(MICROMAMBA) >/dev/null || { echo "Expected $(MICROMAMBA) on PATH."; exit 1; }
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $(CONDA_ONEDNN)) \
		--override-channels --channel conda-forge 'onednn=3.13.4=omp*'

$(IOMP_LIBRARY): | $(DEV)
	$(BIN)/python $(INSTALL) --ignore-installed --prefix $(abspath $(@D)/..) \
		onednn-cpu-iomp==2023.2.0 intel-cmplr-lib-rt==2023.2.0

# Python isn't built with the sanitizer, so its runtime is preloaded, with the libstdc++ whose
# exceptions it intercepts. Leaks at exit are Python's and torch's: a test looks for ours.
UNDER_SANITIZERS = ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	EMULATE=$(EMULATE) $(PASSIVE) $(PROFILED) $(SANITIZED)/bin/python -m pytest $(PYTEST_FLAGS) \
	--capture=sys

test-sanitizers: $(SANITIZED)/.installed $(DEV)
	$(UNDER_SANITIZERS) $(WORKERS) $(FORM) tests/robustness/test_sanitizers.py \
		tests/models/test_programs.py tests/models/test_image_programs.py tests/core/test_front.py
	$(UNDER_SANITIZERS) $(WIDE)

$(ONE_FILE): test-%: $(DEV)
	$(PASSIVE) $(PYTEST) $(FORM) tests/robustness/test_$*.py

test-install: $(DEV)
	$(PASSIVE) $(PYTEST) $(FORM) tests/install

# Ray is large and slow to start, so this is no part of `robustness`.
test-ray: $(DEV)
	$(BIN)/python $(INSTALL) --editable '.[ray]'
	$(PASSIVE) $(PYTEST) tests/robustness/test_ray.py

# Other versions go in a folder ahead of the environment's. One build of the extension serves all.
LOWEST := build/lowest
USE_OF_DEPENDENCIES := tests/cli/test_doctor.py tests/cli/test_report.py tests/testing \
	tests/report/test_rendering.py tests/test_first_use.py tests/test_metrics.py \
	tests/report/test_untidy_logs.py tests/report/test_cluster_logs.py \
	tests/core/test_cache_model.py tests/core/test_hard_overlaps.py \
	tests/ops/test_pointwise_refusals.py tests/accuracy/test_runs.py tests/models/test_damaged_files.py

test-lowest: $(LOWEST)/.installed
	PYTHONPATH=$(abspath $(LOWEST)) $(BIN)/python tests/install/lowest.py --check
	PYTHONPATH=$(abspath $(LOWEST)) $(PASSIVE) $(PROFILED) $(PYTEST) $(WORKERS) $(USE_OF_DEPENDENCIES)

$(LOWEST)/.installed: $(DEV)
	rm -rf $(LOWEST)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --target $(LOWEST) \
		$$($(BIN)/python tests/install/lowest.py)
	@touch $@

test-torch: $(DEV) $(TORCH:%=build/torch-%/.installed)
	for version in $(TORCH); do \
		PYTHONPATH=$(abspath build)/torch-$$version $(PASSIVE) $(PROFILED) $(PYTEST) $(WORKERS) \
			tests/core tests/pytorch tests/models tests/ops tests/test_first_use.py || exit; \
	done

build/torch-%/.installed: | $(DEV)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --target $(@D) torch==$*
	@touch $@

clean:
	rm -rf build dist $(VENV)/.installed-*

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-torch: constraints.txt | $(BIN)/pip
	@echo "Installing torch into $(VENV)."
	@$(BIN)/python $(INSTALL) "$$(grep '^torch==' constraints.txt)+cpu" 2>/dev/null || { \
		echo "pip sees no CPU-only torch, so it takes the default build: several GB, with CUDA."; \
		echo "To avoid that, stop and add PIP_FLAGS='--extra-index-url URL' to this command,"; \
		echo "with the URL that PyTorch's install page gives for the CPU."; \
		$(BIN)/python $(INSTALL) torch; }
	@touch $@

# llama.cpp is built for this processor, and without its examples.
LLAMA_CPP := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF
$(VENV)/.installed-bench: export CMAKE_ARGS = $(LLAMA_CPP)

$(DEV) $(VENV)/.installed-bench: $(VENV)/.installed-%: $(VENV)/.installed-torch $(BUILD_INPUTS)
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	@touch $@

# An environment with its own build of the extension, which borrows every other package. Building
# it needs none of those, and so can overlap their installation.
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('platlib'))"

$(SANITIZED)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m venv --clear --without-pip $(SANITIZED)
	SKBUILD_BUILD_DIR=$(SANITIZED)-native $(BIN)/python -m pip --python $(SANITIZED)/bin/python \
		install --quiet $(PIP_FLAGS) --no-deps --editable . --config-settings install.strip=false \
		--config-settings cmake.define.PRIMCACHE_SANITIZE=ON \
		--config-settings cmake.define.PRIMCACHE_EMULATE=$(EMULATE)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(SANITIZED)/bin/python $(SITE_PACKAGES))/borrowed.pth"
	@touch $@
