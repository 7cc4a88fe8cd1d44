#!/usr/bin/env bash
# Installs ortcache as users do, outside the checkout, and runs the main job from each install:
# the wheel with the oldest dependencies that it allows, and `pip install git+file://`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
uv=$checkout/.venv/bin/uv
python=$checkout/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONDONTWRITEBYTECODE

git clone --quiet "$checkout" "$scratch/source"
"$uv" build --quiet --out-dir "$scratch/dist" "$scratch/source"
"$uv" build --quiet --out-dir "$scratch/dist" "$scratch/source/client"

# The tests, with no source beside them.
mkdir "$scratch/tests-only"
cp -r "$scratch/source"/{tests,pyproject.toml} "$scratch/tests-only"
cd "$scratch/tests-only"
runner=(pytest pytest-xdist hypothesis psutil huggingface-hub)
main_job=tests/e2e/test_main_job.py::test_the_whole_story

"$uv" venv --quiet --python "$python" "$scratch/oldest"
install=("$uv" pip install --quiet --compile-bytecode --python "$scratch/oldest/bin/python")
oldest=$("$python" -c 'import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for needed in project["dependencies"] + project["optional-dependencies"]["remote"]:
    print(needed.replace(">=", "=="))')
# shellcheck disable=SC2086
"${install[@]}" "$scratch"/dist/ortcache-*.whl $oldest "${runner[@]}"
"$scratch/oldest/bin/pytest" -q -n 3 $main_job tests/cli tests/test_public_surface.py \
    tests/store/test_index.py tests/compiler/test_recipes.py tests/daemon/test_watching.py \
    tests/model/test_reports.py tests/model/test_bad_input.py \
    tests/model/test_pairs.py::test_golden_digests \
    tests/store/test_remote.py::test_a_shared_folder_with_uploads_and_concurrent_pushes

"$scratch/oldest/bin/ortcache" env | grep -q LD_PRELOAD
native=$("$scratch/oldest/bin/ortcache" env --native-dir)
ls "$native"/{ortcache.h,ortcache.pc,ortcache-config.cmake,ortcache-config-version.cmake}

# This one has no C compiler.
"$python" -m venv "$scratch/git"
CC=/nonexistent "$scratch/git/bin/pip" install --quiet "git+file://$checkout" "${runner[@]}"
"$scratch/git/bin/pytest" -q $main_job
ORTCACHE_DIR=$scratch/cache "$scratch/git/bin/ortcache" doctor | grep "without a C compiler"

"$uv" venv --quiet --python "$python" "$scratch/client"
"$uv" pip install --quiet --offline --python "$scratch/client/bin/python" "$scratch"/dist/ortcache_client-*.whl
"$scratch/client/bin/python" -c 'import ortcache; assert ortcache.lookup("m.onnx").state == "bypassed"'
