# Needs only Python 3.11+ and make. `make test PYTHON=python3.13 VENV=.venv313` tries another.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

# Workers are short-lived processes, and would compile their imports each time.
unexport PYTHONDONTWRITEBYTECODE
export ORT_DISABLE_TELEMETRY = 1

.PHONY: env test test-slow test-windows test-arm providers lint format docs demo bench soak conformance fuzz tools clean

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

env: $(BIN)/uv
	@$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -e '.[remote]' --group dev

# The releases of onnxruntime that are compared with plain sessions, if not the usual five.
ifdef RELEASES
export ORTCACHE_TEST_RELEASES = $(RELEASES)
endif

# Those that take long, or need other programs than ours. CI runs both halves.
SLOW = tests/e2e/test_conformance.py tests/e2e/test_healing.py tests/e2e/test_releases.py \
	tests/e2e/test_soak.py $(wildcard tests/e2e/test_upgrade*.py) tests/client/test_guest.py \
	tests/compiler/test_openvino.py tests/model/test_fuzz.py tests/store/test_remote.py \
	tests/e2e/test_containers.py tests/compiler/test_toolchains.py tests/client/test_no_code_change.py \
	tests/daemon/test_durability.py tests/e2e/test_every_command.py \
	tests/e2e/test_temporary.py tests/e2e/test_enable.py tests/docs/test_first_steps.py \
	tests/hosts tests/providers tests/bundles tests/native tests/fleet

test: env
	$(BIN)/pytest -n 3 --dist worksteal $(addprefix --ignore ,$(SLOW)) $(ARGS)

test-slow: env
	$(BIN)/pytest -n 3 --dist worksteal $(SLOW) $(ARGS)

# The main job and what is special there. ARGS=tests runs all that is not marked.
WINDOWS = tests/e2e/test_every_command.py tests/windows

test-windows: env
	UV=$(BIN)/uv PYTHON=$(BIN)/python scripts/install-windows.sh
	scripts/wine.sh .tools/windows/venv/Scripts/python.exe -m pytest -n 2 --dist worksteal $(or $(ARGS),$(WINDOWS))

# Arm's own Python and wheels under qemu. ARGS=tests/e2e/test_main_job.py runs other tests there.
test-arm: env
	UV=$(BIN)/uv PYTHON=$(BIN)/python scripts/install-arm.sh
	tests/arm/qemu.sh .tools/arm/python/bin/python -m pytest -n 2 --dist worksteal $(or $(ARGS),tests/arm)

# For anyone who has the hardware: make providers ARGS="tensorrt trt_fp16_enable=1" APP=app/.venv/bin/python
providers: env
	ORTCACHE_TEST_PROVIDER="$(ARGS)" ORTCACHE_TEST_PYTHON="$(if $(APP),$(abspath $(APP)))" \
		$(BIN)/pytest tests/providers/test_any.py

C_FILES = native/*.[ch] native/*/*.c tests/native/*.[ch]* tests/arm/*.c examples/*/*.c
C_FLAGS = -std=c11 -D_GNU_SOURCE -Wall -Wextra -Wconversion -Wshadow -Werror

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux --exclude '/_?host/(windows|darwin)'
	$(BIN)/mypy --platform darwin --exclude '/_?host/(windows|linux|inotify)' --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --exclude '/_?host/(posix|linux|inotify|darwin)' --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports
	$(CC) $(C_FLAGS) -O2 -shared -fPIC -o /dev/null native/*.c native/*/*.c
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	$(BIN)/clang-tidy --quiet native/*.c native/*/*.c -- $(C_FLAGS)

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(C_FILES)

# The other onnxruntimes and programs that some tests and benchmarks need.
tools: env
	UV=$(BIN)/uv PYTHON=$(BIN)/python scripts/install-tools.sh

docs: env
	$(BIN)/python scripts/write-reference.py
	$(BIN)/python -m benchmarks.publish

demo: env
	$(BIN)/python examples/demo.py

bench: export ORTCACHE_BENCH = 1
bench: tools
	$(BIN)/python -m benchmarks $(ARGS)

soak: tools
	ORTCACHE_TEST_LONG=1 $(BIN)/pytest -s tests/e2e/test_soak.py

conformance: tools
	ORTCACHE_TEST_LONG=1 $(BIN)/pytest -s tests/e2e/test_conformance.py tests/e2e/test_releases.py $(ARGS)

fuzz: env
	ORTCACHE_TEST_LONG=1 $(BIN)/pytest -s tests/model/test_fuzz.py tests/model/test_properties.py tests/daemon/test_engine.py \
		tests/native/test_reader.py tests/native/test_matcher.py tests/compiler/test_matcher.py

clean:
	rm -rf $(VENV) .tools build client/build native/*.so *.egg-info client/*.egg-info
