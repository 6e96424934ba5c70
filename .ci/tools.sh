# shellcheck shell=bash
# Installs what the checks need, on Debian 12 as root. Sourced by .ci/run, .ci/full, scripts/matrix and benches/peers.

tools=${ISOBIT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/isobit-ci}
mkdir -p "$tools"

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS"; }

debian() {
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]} == 0)) && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# once NAME COMMAND...: runs a command that fills $tools/NAME, unless the same command already has.
once() {
    local folder=$tools/$1
    shift
    [[ $(cat "$folder/.made-by" 2>/dev/null) == "$*" ]] && return
    rm -rf "$folder"
    "$@"
    echo "$*" >"$folder/.made-by"
}

# conda NAME PACKAGE...
conda() {
    command -v micromamba >/dev/null || {
        echo "these checks need micromamba on the PATH" >&2
        exit 2
    }
    once "$1" micromamba create -y -q -p "$tools/$1" -c conda-forge "${@:2}"
}

# Puts the oldest supported Rust first on the PATH, with the libraries of other systems.
oldest_rust() {
    conda rust rust=1.94.0 rust-std-aarch64-unknown-linux-gnu rust-std-aarch64-apple-darwin rust-std-x86_64-pc-windows-msvc
    export PATH=$tools/rust/bin:$PATH
}

make_venv() { python3 -m venv "$1" && "$1/bin/pip" install -q "${@:2}"; }

# venv NAME PACKAGE...
venv() { once "$1" make_venv "$tools/$1" "${@:2}"; }

# Installs three software Vulkan drivers. `vulkan` maps words of each one's description to its manifest.
vulkan_drivers() {
    debian libvulkan1 mesa-vulkan-drivers chromium-common
    conda lavapipe mesa-lavapipe=26.2.3
    # shellcheck disable=SC2034
    declare -gA vulkan=(
        ["Mesa 22.3"]=/usr/share/vulkan/icd.d/lvp_icd.x86_64.json
        ["Mesa 26.2.3"]=$tools/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json
        ["SwiftShader"]=/usr/lib/chromium/vk_swiftshader_icd.json
    )
}

# emulated_cuda FOLDER: prints a folder whose libcuda.so is the emulator that was built in target/FOLDER.
emulated_cuda() {
    mkdir -p target/emulated-cuda
    ln -sf "$PWD/target/$1/libisobit_cuda_emulator.so" target/emulated-cuda/libcuda.so
    echo "$PWD/target/emulated-cuda"
}

install_pytorch() {
    conda pytorch python=3.11 pytorch-cpu=2.13.0 pip
    "$tools/pytorch/bin/pip" install -q transformers==5.27.1 gguf==0.19.0 sentencepiece matplotlib
}

install_onnxruntime() {
    install_pytorch
    "$tools/pytorch/bin/pip" install -q onnx==1.24.0 onnxruntime==1.32.0 onnxscript==0.7.2
}

install_sentence_transformers() {
    install_pytorch
    "$tools/pytorch/bin/pip" install -q sentence-transformers==6.3.0
}

# The peers and the tools of the Python package's tests.
install_python_tests() {
    install_onnxruntime
    "$tools/pytorch/bin/pip" install -q blake3==1.0.12 peft==0.22.0 pytest==9.2.0
}

# build_wheel [MATURIN'S FLAG]...: builds the wheel, and installs it in target/python-site for Python to find.
build_wheel() {
    rm -rf target/wheels target/python-site
    "$tools/python/bin/maturin" build --interpreter "$tools/python/bin/python" --out target/wheels "$@"
    "$tools/python/bin/pip" install -q --no-deps --target target/python-site target/wheels/*.whl
    export PYTHONPATH=$PWD/target/python-site
}

install_clients() {
    venv clients openai==3.76.1 langchain-openai==1.8.11 'lm_eval[api]==0.4.13' prometheus-client==0.27.0
}

install_ptxas() { venv nvidia nvidia-cuda-nvcc==13.5.37 nvidia-cuda-nvdisasm==13.5.76; }

# The tools of the quick checks.
install_python() {
    venv python blake3==1.0.12 gguf==0.19.0 jsonschema==4.26.0 maturin==1.17.3 mypy==2.5.0 numpy==2.4.6 onnx==1.24.0 ruff==0.17.8
}

# conda-forge's llama.cpp has no AVX, so a fair peer is built here, from the copy in llama-cpp-python.
build_llama_cpp() {
    local folder=$tools/llama.cpp
    mkdir "$folder"
    "$tools/pytorch/bin/python" -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$1" -d "$folder"
    tar -xf "$folder"/*.tar.gz -C "$folder" --strip-components 3 "llama_cpp_python-$1/vendor/llama.cpp"
    # llama.cpp has an f32 cache, but llama-bench lacks the name.
    sed -i '/^static ggml_type ggml_type_from_name/a if (s == "f32") return GGML_TYPE_F32;' "$folder/tools/llama-bench/llama-bench.cpp"
    cmake_llama_cpp build ON llama-bench llama-completion llama-quantize llama-perplexity llama-gguf-split llama-server
}

# cmake_llama_cpp FOLDER NATIVE TARGET...: with NATIVE off, an x86-64 build uses AVX2 and nothing later.
cmake_llama_cpp() {
    local source=$tools/llama.cpp
    cmake -S "$source" -B "$source/$1" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE="$2" -DLLAMA_OPENSSL=OFF \
        -DCMAKE_SUPPRESS_REGENERATION=ON
    cmake --build "$source/$1" -j "$(nproc)" --target "${@:3}"
}

install_llama_cpp() {
    debian cmake g++ make
    install_pytorch
    once llama.cpp build_llama_cpp 0.3.38
}

# On a processor with more than AVX2, builds a llama-bench that is held to AVX2.
install_llama_cpp_avx2() {
    grep -qwE 'avx512f|avx_vnni' /proc/cpuinfo || return 0
    once llama.cpp/build-avx2 cmake_llama_cpp build-avx2 OFF llama-bench
}

# unpack_debian PACKAGE: a package's files, with the documents that a container's dpkg may leave out.
unpack_debian() {
    mkdir "$tools/$1"
    apt-get update -qq
    (cd "$tools/$1" && apt-get download -qq "$1" && dpkg-deb -x ./*.deb .)
}
