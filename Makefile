PYTHON ?= python3
BIN := .venv/bin
CORE := -e '.[compiled]' hypothesis psutil pytest pytest-timeout
BENCHMARKS ?= policy gymnasium_envs compiled kernels agents atari procgen_speed send_recv rollout overlap \
	normalize snapshots sb3_ppo serving ray_speed journal saving footprint chaos

.PHONY: run test lint docs bench test-floors test-core test-windows third-party

run: .venv/.base
	$(BIN)/envloom run CartPole-v1 --num-envs 64 --steps 2000 --seed 0

test: .venv/.dev
	$(BIN)/python tests/each_file.py $(TESTS)

# The core's tests on the oldest dependencies that pyproject.toml allows, with no extra but Numba.
test-floors: build/floors/.packages
	PYTHONDONTWRITEBYTECODE= build/floors/bin/pytest -q @tests/floors.txt

build/floors/.packages: pyproject.toml
	$(PYTHON) -m venv --clear build/floors
	$(PYTHON) -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*p["dependencies"], *p["optional-dependencies"]["compiled"], sep="\n")' < $< \
		| sed 's/>=/==/' > build/floors/pins.txt
	build/floors/bin/pip install --quiet -c build/floors/pins.txt $(CORE)
	touch $@

# The same tests on the newest dependencies, in any Python: make test-core PYTHON=python3.14
test-core:
	$(PYTHON) -m venv --clear build/core
	build/core/bin/pip install --quiet $(CORE)
	PYTHONDONTWRITEBYTECODE= build/core/bin/pytest -q @tests/floors.txt

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The manual, and a reference from the docstrings: open site/index.html
docs: .venv/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# EnvPool's Procgen needs Qt 5: apt-get install libqt5gui5
bench: .venv/.bench
	$(BIN)/python -m compileall -q src
	set -e; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py; echo; done

# Tries other people's envs, and rewrites the table of docs/third-party.md.
third-party: build/uv/.packages
	build/uv/bin/python tools/third_party/table.py $(FAMILIES)

build/uv/.packages:
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet uv
	touch $@

# A real Windows Python, under Wine. It needs micromamba, and: apt-get install wine wine64
test-windows: .venv/.dev .wine/.packages
	$(BIN)/python tests/windows/under_wine.py $(TESTS)

.wine/.python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.wine/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	touch $@

# Unlike pip, uv can choose the dependencies of another platform.
.wine/.packages: .wine/.python build/uv/.packages pyproject.toml tests/windows/requirements.txt
	build/uv/bin/uv pip install --quiet --python build/uv --python-version 3.11 \
		--python-platform x86_64-pc-windows-msvc --target .wine/python/Lib/site-packages \
		-r pyproject.toml -r tests/windows/requirements.txt
	touch $@

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: .venv/.base requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/.bench: .venv/.dev benchmarks/requirements.txt
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	touch $@
