#!/usr/bin/env bash
# Installs Wine, and into .tools/windows/ Windows' own Python and wheels. `make test-windows` runs
# it; it needs micromamba, ld, and apt-get unless Wine is there.
#   prefix/, python/    Wine's C: drive, and the interpreter
#   venv/               ortcache, as Windows' pip installs it, and what its tests need
#   openvino/           onnxruntime-openvino with OpenVINO, and ortcache-client
#   onnxruntime-1.24/   that release and no ortcache
set -euo pipefail
cd "$(dirname "$0")/.."
: "${UV:=uv}" "${PYTHON:=python3}"
tools=$PWD/.tools/windows
mkdir -p "$tools"

if ! command -v wine > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends wine wine64
fi
if [ ! -e "$tools/python/.done" ]; then
    rm -rf "$tools/python"
    CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --platform win-64 \
        --prefix "$tools/python" --override-channels -c conda-forge python=3.11
    # Packages for any system land here, and to Windows this is the same name as Lib.
    rm -rf "$tools/python/lib"
    scripts/wine.sh winecfg -v win10
    touch "$tools/python/.done"
fi

# Rust's libraries, such as obstore and pydantic, import one function that Wine 8 has by another name.
random=$tools/prefix/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -e "$random" ]; then
    echo 'EXPORTS ProcessPrng = advapi32.SystemFunction036' > "$tools/random.def"
    ld -m i386pep --shared --entry 0 -o "$random" "$tools/random.def"
fi

# As Windows shares each drive.
mkdir -p "$tools/prefix/dosdevices/unc/localhost"
ln -sfn ../../c: "$tools/prefix/dosdevices/unc/localhost/c$"

venv() {
    local home=$tools/$1
    shift
    [ -e "$home/pyvenv.cfg" ] || scripts/wine.sh "$tools/python/python.exe" -m venv --without-pip "Z:$home"
    "$UV" pip install --quiet --python "$PYTHON" --python-platform x86_64-pc-windows-msvc \
        --python-version 3.11 --link-mode copy --target "$home/Lib/site-packages" "$@"
}

venv venv -r pyproject.toml --extra remote pip setuptools pytest pytest-xdist hypothesis psutil
venv openvino onnxruntime-openvino==1.24.1 openvino==2025.4.1 --reinstall-package ortcache-client ./client
venv onnxruntime-1.24 "onnxruntime==1.24.*"
rm -rf client/build client/*.egg-info
# What an app does with onnxruntime.tools.add_openvino_win_libs.
cat > "$tools/openvino/Lib/site-packages/openvino-libs.pth" << 'END'
import os, sys; os.environ["PATH"] = os.path.join(sys.prefix, r"Lib\site-packages\openvino\libs;") + os.environ.get("PATH", "")
END

source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
cp -r cli client compiler config daemon host model native store workers pyproject.toml setup.py README.md LICENSE "$source"
scripts/wine.sh "$tools/venv/Scripts/python.exe" -m pip install --quiet --disable-pip-version-check \
    --no-deps --no-index --no-build-isolation --no-compile --force-reinstall "Z:$source"
