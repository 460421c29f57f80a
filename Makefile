PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint types tree reference installs

demo: .venv/.demo
	$(BIN)/shardmill demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/tree && PYTHONPATH=. $(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# What mypy infers for a mix of types can depend on the hash seed.
types: .venv/.dev tree
	cd build/tree && PYTHONHASHSEED=0 $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p shardmill

installs: .venv/.dev
	bash .ci/installs

reference: .venv/.dev
	$(BIN)/python docs/reference.py

# mypy and import-linter need the top-level folders inside the package that they install into.
tree:
	rm -rf build/tree && mkdir -p build/tree/shardmill
	ln -s $(addprefix $(CURDIR)/,$(wildcard shardmill/*) cli deployments flows tasks) build/tree/shardmill/

# .venv/.dev, .venv/.demo and .venv/.bench each stand for one installed extra.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
