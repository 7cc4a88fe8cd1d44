#!/usr/bin/env bash
# Installs into .tools/ what some tests and benchmarks need. `make tools` runs it; it needs
# micromamba and npm.
#   older/             Python 3.10 with an older onnxruntime and ortcache-client
#   newer/             the same Python with the next onnxruntime, to upgrade to
#   onnxruntime-1.N/   that release and no ortcache, for four and those in ORTCACHE_TEST_RELEASES
#   python2.7/         an interpreter that is too old for the client
#   guests/            gevent and other libraries that patch a process
#   extensions/        onnxruntime-extensions and a Jupyter kernel, and no ortcache
#   fish/              that shell
#   ortcache-0.N.0/    each earlier release in full, to write stores and to act as an old client
#   piper/             the piper-tts package, and no ortcache
#   apps/              kokoro-onnx, fastembed and faster-whisper, only for `make bench`
#   model-builder/     onnxruntime-genai's builder of decoders, only for `make bench`
#   onnxruntime-cpp/   the C and C++ library with its headers
#   jemalloc/          an allocator with thread-local storage, to preload
#   node/              onnxruntime-node
#   native-apps/       sherpa-onnx and onnxruntime-genai
#   seaweedfs/         an S3 server
#   dask/              Dask's cluster, for the example that spreads builds over machines
#   openvino-shipped/  onnxruntime-openvino as it comes (x86-64 only)
#   openvino/          the same, with the frontend that it needs to load its own artifacts
#   plugins/           the newest onnxruntime with the QNN and WebGPU plugins (x86-64 only)
#   gpu/               onnxruntime-gpu without CUDA or TensorRT (x86-64 only)
#   vulkan/            Mesa's software GPU, for WebGPU
set -euo pipefail
cd "$(dirname "$0")/.."
: "${UV:=uv}" "${PYTHON:=python3}"
tools=$PWD/.tools
mkdir -p "$tools"
source scripts/conda.sh

venv() {
    local name=$1 python=$2
    shift 2
    [ -x "$tools/$name/bin/python" ] || "$UV" venv --quiet --clear --python "$python" "$tools/$name"
    "$UV" pip install --quiet --compile-bytecode --python "$tools/$name/bin/python" "$@"
}

# Installs a release of ortcache from its commit, unless a shallow clone lacks that commit.
earlier_release() {
    local version=$1 commit=$2
    [ -x "$tools/ortcache-$version/bin/ortcache" ] && return
    git cat-file -e "$commit" 2> /dev/null || return 0
    mkdir -p "$tools/source-$version"
    git archive "$commit" | tar -x -C "$tools/source-$version"
    venv "ortcache-$version" "$PYTHON" "$tools/source-${version}[remote]"
}

client=(--reinstall-package ortcache-client ./client)
conda python3.10 python=3.10
conda seaweedfs seaweedfs
venv older "$tools/python3.10/bin/python" onnxruntime==1.22.1 "${client[@]}"
venv newer "$tools/python3.10/bin/python" onnxruntime==1.23.2
for release in 1.20 1.22 1.24 1.30 ${ORTCACHE_TEST_RELEASES:-}; do
    [ "$release" = newest ] || venv "onnxruntime-$release" "$PYTHON" "onnxruntime==$release.*"
done
conda python2.7 python=2.7
venv guests "$PYTHON" onnxruntime gevent eventlet wrapt pytest pytest-socket freezegun pyfakefs
venv extensions "$PYTHON" onnxruntime onnxruntime-extensions ipykernel
conda fish fish
venv dask "$PYTHON" distributed
earlier_release 0.1.0 fdf3a9e
earlier_release 0.2.0 393aae4
venv piper "$PYTHON" piper-tts
conda onnxruntime-cpp "onnxruntime-cpp=1.24.*=*cpu*"
conda jemalloc libjemalloc
venv native-apps "$PYTHON" sherpa-onnx==2.0.4 onnxruntime-genai==0.18.0
[ -d "$tools/node/node_modules/onnxruntime-node" ] ||
    npm install --silent --ignore-scripts --no-package-lock --prefix "$tools/node" onnxruntime-node@1.31
if [ -n "${ORTCACHE_BENCH:-}" ]; then
    venv apps "$PYTHON" kokoro-onnx fastembed faster-whisper magika
    # PyPI's torch would bring gigabytes of CUDA.
    conda model-builder python=3.11 pytorch-cpu
    venv model-builder "$PYTHON" onnxruntime-genai==0.18.0 transformers onnx onnx-ir tqdm
fi

if [ "$(uname -sm)" = "Linux x86_64" ]; then
    conda ir-frontend --no-deps libopenvino-ir-frontend=2025.4.1 pugixml=1.15
    for name in openvino-shipped openvino; do
        venv $name "$PYTHON" onnxruntime-openvino==1.24.1 "${client[@]}"
    done
    capi=$(echo "$tools"/openvino/lib/python*/site-packages/onnxruntime/capi)
    cp -L "$tools"/ir-frontend/lib/{libopenvino_ir_frontend.so.2541,libpugixml.so.1} "$capi"
    venv plugins "$PYTHON" onnxruntime onnxruntime-qnn==2.7.0 onnxruntime-ep-webgpu==0.4.0 "${client[@]}"
    venv gpu "$PYTHON" onnxruntime-gpu
    conda vulkan mesa-lavapipe libvulkan-loader
    # The loader alone: the rest of that folder would replace the system's libraries.
    mkdir -p "$tools/vulkan/loader"
    ln -sf ../lib/libvulkan.so.1 "$tools/vulkan/loader/"
fi
rm -rf client/build client/*.egg-info
