#!/usr/bin/env bash
# Installs into .tools/arm/ what runs ortcache for aarch64 on an x86-64 machine. `make test-arm`
# runs it; it needs micromamba.
#   qemu/               the emulator. Debian 12's qemu 7.2 is too old for the newest onnxruntime.
#   gcc/                a cross compiler
#   patchelf/           changes the path of a program's loader
#   headers/            onnxruntime's C headers
#   python/             Arm's own Python and system libraries, with ortcache and what its tests need
#   onnxruntime-1.24/   that release, over the other packages of python/
set -euo pipefail
cd "$(dirname "$0")/.."
: "${UV:=uv}" "${PYTHON:=python3}"
tools=$PWD/.tools/arm
mkdir -p "$tools"
source scripts/conda.sh

# Both Pythons have the same version, so that the host's can compile the bytecode for Arm's.
version=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')
python=$tools/python/bin/python$version
[ -e "$python" ] || rm -rf "$tools"/{python,onnxruntime-1.24}

conda qemu "qemu-execve-aarch64>=10"
conda gcc gcc_impl_linux-aarch64 sysroot_linux-aarch64=2.34
conda patchelf patchelf
conda headers --no-deps "onnxruntime-cpp=1.24.*=*cpu*"
conda python --platform linux-aarch64 "python=$version" sysroot_linux-aarch64=2.34 libstdcxx
libraries=$tools/python/aarch64-conda-linux-gnu/sysroot/lib64
# Wheels expect these two among the system's libraries.
cp -Lu "$tools"/python/lib/{libstdc++.so.6,libgcc_s.so.1} "$libraries"
# tests/arm/qemu.sh says why the loader is not left for qemu to find.
"$tools/patchelf/bin/patchelf" --set-interpreter "$libraries/ld-linux-aarch64.so.1" "$python"

install_for() {
    tests/arm/qemu.sh "$UV" pip install --quiet --link-mode copy --python "$@"
}

compile_bytecode() {
    # Some packages have files that are not meant to compile.
    "$PYTHON" -W ignore -m compileall -qq -j 0 \
        "$tools"/{python,onnxruntime-1.24}/lib/"python$version" || true
}

install_for "$python" -r pyproject.toml setuptools pytest pytest-xdist hypothesis psutil
older=$tools/onnxruntime-1.24
[ -x "$older/bin/python" ] ||
    tests/arm/qemu.sh "$UV" venv --quiet --clear --system-site-packages --python "$python" "$older"
install_for "$older/bin/python" --no-deps "onnxruntime==1.24.*"
compile_bytecode

# The build is in a copy, to keep Arm's objects out of the working tree.
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
cp -r cli client compiler config daemon host model native store workers pyproject.toml setup.py README.md LICENSE "$source"
rm -f "$source"/native/*.so
install_for "$python" --no-deps --no-build-isolation --no-cache --reinstall "$source"
compile_bytecode
