#!/usr/bin/env bash
# Runs the demo and the main job, also on real models, with ortcache itself installed under other
# Pythons: conda-forge's oldest and newest, and the system's as an ordinary user.
#
# Usage: check-pythons.sh [conda-3.11 | conda-3.14 | system]...
# With MAKE_TARGETS=test, that target runs there too. `tools` needs Python 3.13 or earlier.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"

# Any id will do. It needs no account, as in most containers.
ORDINARY_USER=54321
main_job=(
    tests/e2e/test_main_job.py::test_the_whole_story
    "tests/e2e/test_releases.py::test_real_models[newest]"
)

[ $# -gt 0 ] || set -- conda-3.11 conda-3.14 system
for name in "$@"; do
    echo "== $name"
    home=$scratch/$name
    git clone --quiet --no-hardlinks "$checkout" "$home/ortcache"
    as_user=()
    if [ "$name" = system ]; then
        python=/usr/bin/python3
        if [ "$(id -u)" = 0 ]; then
            chown -R $ORDINARY_USER:$ORDINARY_USER "$home"
            as_user=(setpriv --reuid $ORDINARY_USER --regid $ORDINARY_USER --clear-groups
                env -u ORTCACHE_TEST_NO_SKIPS HOME="$home" USER=ordinary LOGNAME=ordinary
                PATH=/usr/local/bin:/usr/bin:/bin)
        fi
    else
        python=$home/conda/bin/python
        micromamba create --quiet --yes --prefix "$home/conda" --override-channels -c conda-forge \
            "python=${name#conda-}"
    fi
    cd "$home/ortcache"
    # shellcheck disable=SC2086
    "${as_user[@]}" make --no-print-directory PYTHON="$python" demo ${MAKE_TARGETS:-}
    "${as_user[@]}" .venv/bin/pytest -q --basetemp "$home/tests" "${main_job[@]}"
done
