#!/usr/bin/env bash
# Installs into .tools/ what some tests and benchmarks need. `make tools` runs it; it needs micromamba.
#   older/             Python 3.10 with an older onnxruntime and ortcache-client
#   newer/             the same Python with the next onnxruntime, to upgrade to
#   piper/             the piper-tts package, and no ortcache
#   seaweedfs/         an S3 server
#   openvino-shipped/  onnxruntime-openvino as it comes (x86-64 only)
#   openvino/          the same, with the frontend that it needs to load its own artifacts
set -euo pipefail
cd "$(dirname "$0")/.."
: "${UV:=uv}" "${PYTHON:=python3}"
tools=$PWD/.tools
mkdir -p "$tools"

conda() {
    local name=$1
    shift
    [ -e "$tools/$name/.done" ] && return
    rm -rf "${tools:?}/$name"
    micromamba create --quiet --yes --prefix "$tools/$name" --override-channels -c conda-forge "$@"
    touch "$tools/$name/.done"
}

venv() {
    local name=$1 python=$2
    shift 2
    [ -x "$tools/$name/bin/python" ] || "$UV" venv --quiet --clear --python "$python" "$tools/$name"
    "$UV" pip install --quiet --compile-bytecode --python "$tools/$name/bin/python" "$@"
}

client=(--reinstall-package ortcache-client ./client)
conda python3.10 python=3.10
conda seaweedfs seaweedfs
venv older "$tools/python3.10/bin/python" onnxruntime==1.22.1 "${client[@]}"
venv newer "$tools/python3.10/bin/python" onnxruntime==1.23.2
venv piper "$PYTHON" piper-tts

if [ "$(uname -sm)" = "Linux x86_64" ]; then
    conda ir-frontend --no-deps libopenvino-ir-frontend=2025.4.1 pugixml=1.15
    for name in openvino-shipped openvino; do
        venv $name "$PYTHON" onnxruntime-openvino==1.24.1 "${client[@]}"
    done
    capi=$(echo "$tools"/openvino/lib/python*/site-packages/onnxruntime/capi)
    cp -L "$tools"/ir-frontend/lib/{libopenvino_ir_frontend.so.2541,libpugixml.so.1} "$capi"
fi
rm -rf client/build client/*.egg-info
