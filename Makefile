PYTHON ?= python3
# The torch that .venv gets: the release that CI tests on. `make demo TORCH=torch` takes the newest instead.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Ray may start only with no network. Where that cannot be arranged, its tests skip, and in CI they fail.
OFFLINE = $(shell tools/offline --check 2>/dev/null && echo tools/offline)
EXTRAS := dev,atari,redis,sql,ray,plot,tensordict,sb3,minari,parquet,hdf5,video,zarr,pettingzoo,envpool

CORE := $(wildcard $(addprefix fastrl_lite/_core/*.,pyx pxd h)) setup.py
SANITIZER = LD_PRELOAD="$(shell $(CC) -print-file-name=libasan.so) $(shell $(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:handle_sigbus=0:allocator_may_return_null=1 PYTHONMALLOC=malloc
SANITIZED_TESTS := tests/core tests/samplers tests/migrations/test_old_buffers.py \
	$(addprefix tests/buffers/test_,by_key.py checksums.py directories.py frames.py)

.PHONY: core demo test lint docs bench soak sanitize versions

core: .venv/.core

demo: .venv/.core
	$(BIN)/fastrl-lite collect CartPole-v1 --steps 1000000 --num-envs 256 --nsteps 3 --seed 0 --out runs/cartpole --evict
	$(BIN)/fastrl-lite inspect runs/cartpole

test: .venv/.dev .venv/.core
	$(OFFLINE) $(BIN)/pytest -q -n 3 --dist loadfile
	$(OFFLINE) $(BIN)/nbdev-test

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" cython-lint fastrl_lite/_core/*.pyx fastrl_lite/_core/*.pxd
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev .venv/.core
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on PATH; conda-forge has it as quarto"; exit 1; }
	rm -rf _proc
	PATH="$(CURDIR)/$(BIN):$$PATH" $(OFFLINE) nbdev-docs

bench: .venv/.bench .venv/.core
	$(BIN)/python benchmarks/run.py $(ONLY)

soak: .venv/.dev .venv/.core
	PYTHONPATH=tests $(BIN)/python -m soak

# The tests of the core and of damaged files, on a copy that is built with bounds checks and the address sanitizer.
sanitize: .venv/.dev
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C build/sanitize
	cd build/sanitize && FASTRL_LITE_SANITIZE=1 $(CURDIR)/$(BIN)/python setup.py -q build_ext --inplace
	cd build/sanitize && $(SANITIZER) PYTHONPATH=. $(CURDIR)/$(BIN)/pytest -q $(or $(ONLY),$(SANITIZED_TESTS))

versions: .venv/.core
	$(PYTHON) tools/versions $(if $(ONLY),--only $(ONLY))

.venv/.torch:
	$(PYTHON) -m venv .venv
	@echo "Installing $(TORCH), which is a large download, and then compiling the core. Both happen once."
	$(BIN)/pip install "$(TORCH)"
	touch $@

.venv/.runtime: settings.ini | .venv/.torch
	$(BIN)/pip install -e .
	touch $@ .venv/.core

# The install builds the core, and this builds it again after an edit. make has looked at the dates before the install.
.venv/.core: $(CORE) | .venv/.runtime
	if [ ! -e $@ ] || [ -n "$$(find $(CORE) -newer $@)" ]; then \
	  $(BIN)/pip install -q "cython>=3.1" "setuptools>=77" && $(BIN)/python setup.py -q build_ext --inplace && touch $@; fi

.venv/.dev: settings.ini | .venv/.torch
	$(BIN)/pip install -q -e ".[$(EXTRAS)]"
	touch $@ .venv/.runtime .venv/.core

# ptan pins older versions of torch and Gymnasium than it needs.
.venv/.bench: .venv/.dev
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/pip install -q --no-deps ptan
	touch $@
