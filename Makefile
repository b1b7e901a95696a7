PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes half of the set-up, and few of them are ever imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
OLDEST := .venv/oldest/bin/python -m pip install --quiet --no-compile -c .venv/oldest/pins.txt
QUICK := _io _report api batching completion equivariant formats minmax multiloss neighbors \
	preference probes test_private.py lm/test_loss.py optim/test_spectral.py \
	finetune/test_data.py finetune/test_templates.py finetune/test_export.py cli/test_finetune.py
unexport PYTHONDONTWRITEBYTECODE

ifneq ($(wildcard ../shared/data),)
export THALWEG_DATA ?= $(abspath ../shared/data)
endif
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo quick quick-tests test test-oldest test-device lint docs figures peers package

demo: .venv/.product
	$(BIN)/thalweg finetune HuggingFaceTB/SmolLM2-135M-Instruct --demo --out runs/demo --force

# The linters run on one core, and the fast tests on the other.
quick: .venv/.development
	$(MAKE) --jobs 2 --output-sync lint quick-tests

quick-tests: .venv/.development
	$(BIN)/pytest --quiet $(addprefix tests/,$(QUICK))

test: lint
	$(BIN)/pytest --numprocesses 2

# The whole suite on the lowest version that pyproject.toml allows of each dependency.
test-oldest:
	$(PYTHON) -m venv --clear .venv/oldest
	$(PYTHON) .ci/oldest.py > .venv/oldest/pins.txt
	$(OLDEST) torch
	$(OLDEST) --editable ".[all,dev]"
	.venv/oldest/bin/pytest --numprocesses 2

# All that runs on the emulated device, with Triton's and Liger's kernels. They are kept out of the
# environment, since torch imports Triton wherever it finds it.
test-device: .venv/.development
	test -d .venv/kernels || $(INSTALL) --no-deps --target .venv/kernels triton liger-kernel
	THALWEG_TEST_ALL=1 PYTHONPATH=$(abspath .venv/kernels) $(BIN)/pytest tests/emulated

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build --strict

# Writes the saved results of benchmarks/ into the pages.
figures: .venv/.docs
	$(BIN)/python -m benchmarks.figures

# Installs the wheel and the git URL into clean environments, and uses them there.
package: .venv/.product
	$(INSTALL) build
	$(BIN)/python .ci/package.py

# What the scripts in benchmarks/ compare against. Of the last two, one module or one data set is
# used, and their requirements are large or too old.
peers: .venv/.development
	$(INSTALL) --editable ".[all,peers]"
	$(INSTALL) --no-deps fancyimpute==0.7.0 recbole

.venv/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.docs: .venv/.product
	$(INSTALL) --editable ".[docs]"
	touch $@

.venv/.development: .venv/.product
	$(INSTALL) --editable ".[all,dev]"
	touch $@
