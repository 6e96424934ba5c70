# shellcheck shell=bash disable=SC2154
# What the cells of scripts/matrix do. Each runs in a shell of its own, and fails at its first error.

# The exit code of a cell that this machine cannot run. Its last line says why.
SKIP=77
isobit=target/debug/isobit
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$tools}

conform() { $isobit conform "$@"; }

hash_of() { $isobit generate "Why is the sky blue?" --max-tokens 4 --json "$@" | grep -o '"hash":"[0-9a-f]*"'; }

# The real model gives cpu's hash with these options.
same_hash() {
    local ours theirs
    ours=$(hash_of "$@")
    theirs=$(hash_of)
    [[ $ours == "$theirs" ]]
}

native() {
    local devices
    devices=$($isobit devices)
    if grep "^cpu --isa $1  *unavailable" <<<"$devices" | grep -o 'this processor lacks.*'; then return $SKIP; fi
    conform --backend cpu --isa "$1"
}

neon() {
    debian qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    oldest_rust
    export CARGO_TARGET_DIR=target/arm
    cargo clippy --locked -p isobit-backend-cpu --target aarch64-unknown-linux-gnu -- -D warnings
    scripts/check-emulated neon
}

bochs() {
    debian bochs bochs-term bochsbios vgabios isolinux syslinux-common xorriso cpio
    scripts/check-emulated avx512
}

wgpu_tests() {
    export VK_ICD_FILENAMES=${vulkan[$1]}
    cargo test --locked --workspace --lib --test gpu -- --ignored --skip coremltools
    if [[ $1 == "Mesa 26.2.3" ]]; then same_hash --backend wgpu; fi
}

wgpu() {
    export VK_ICD_FILENAMES=${vulkan[$1]}
    # It mostly compiles shaders, on one core, so the rest runs meanwhile.
    scripts/check-gpu wgpu $isobit "$@" &
    trap wait EXIT
    wgpu_tests "$1"
    wait $!
}

# The generations differ only in `linear_int8`.
cuda() {
    LD_LIBRARY_PATH=$(emulated_cuda debug/deps)
    export LD_LIBRARY_PATH
    ISOBIT_EMULATOR_CAPABILITY=90 scripts/check-gpu cuda $isobit "emulator, sm_90" "$@"
    scripts/check-gpu cuda $isobit "emulator, sm_75" --kernel cuda/linear_int8 "$@"
}

use_evaluator() {
    venv coremltools coremltools==9.0 numpy==2.2.6
    export ISOBIT_EVALUATOR=$tools/coremltools/bin/python
}

# Ops that have no lowering are skipped, but every lowering must pass.
ane() {
    use_evaluator
    conform --backend ane --evaluator "$ISOBIT_EVALUATOR"
    cargo test --locked --workspace --lib -- --ignored coremltools
    cargo test --locked --workspace --test ane -- --ignored --skip real_models
}

ane_real_models() {
    use_evaluator
    cargo test --locked --workspace --test ane -- --ignored --nocapture real_models
}

rust_example() {
    local plugin=target/debug/deps/libisobit_example_backend.so
    scripts/check-gpu vault-demo $isobit "device thread" --plugin $plugin
    same_hash --plugin $plugin --backend vault-demo
}

# c_plugin SOURCE OUTPUT [FLAG...]: builds against the released header, as a plug-in in the wild was.
c_plugin() {
    cc -O2 -Wall -Wextra -Wno-unused-parameter -Werror -shared -fPIC -I conformance/released/v1 "examples/c-kernels/$1" -o "$2" "${@:3}"
}

openblas() {
    local plugin=target/matrix/openblas.so trace=target/matrix/openblas.json status=0 report refusal
    debian libopenblas-dev
    unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
    c_plugin openblas.c $plugin -lopenblas
    report=$(conform --plugin $plugin --backend cpu --kernel cpu/openblas) || status=$?
    echo "$report"
    ((status == 0))
    grep '^openblas  *bounded' <<<"$report"
    same_hash --plugin $plugin
    # In a step, 30 layers have 7 projections each, and there is one head.
    $isobit generate "Why is the sky blue?" --max-tokens 4 --plugin $plugin --allow-bounded --trace $trace | grep 'The sky is blue'
    [[ $(grep -c '"kernel":"cpu/openblas"' $trace) == $((4 * 211)) ]]

    c_plugin openblas.c $plugin -lopenblas -DCLAIM_EXACT
    refusal=$($isobit generate hi --model random:tiny --plugin $plugin 2>&1) || status=$?
    echo "$refusal"
    [[ $status == 2 && $refusal == *"cpu/openblas claims to be exact"*"case: matmul/"* ]]
}

c_matmul() {
    local plugin=target/matrix/matmul.so
    c_plugin matmul.c $plugin -O3 -march=native -ffp-contract=off -lm
    conform --plugin $plugin --backend cpu --isa scalar --kernel cpu/my-matmul
    same_hash --plugin $plugin
}

# NumPy's matmul is within the bound of f32, and is not exact.
numpy_vectors() {
    local vectors=target/matrix/vectors status=0 report
    venv numpy numpy==2.4.6
    rm -rf $vectors
    conform --op matmul --sample --export $vectors
    "$tools/numpy/bin/python" examples/test-vectors/numpy_matmul.py $vectors
    conform --judge $vectors --precision f32
    report=$(conform --judge $vectors) || status=$?
    echo "$report"
    [[ $status == 1 && $report == *"bits: output 0"* ]]
}

gpu_example() {
    local plugin=target/matrix/gpu.so trace=target/matrix/gpu.json
    LD_LIBRARY_PATH=$(emulated_cuda debug/deps)
    export LD_LIBRARY_PATH VK_ICD_FILENAMES=${vulkan[Mesa 26.2.3]}
    c_plugin gpu.c $plugin
    conform --plugin $plugin --backend "$1" --kernel "$1/my-neg"
    $isobit bench --op neg --shape 1000 --plugin $plugin --backend "$1" --trace $trace
    grep "$1/my-neg" $trace
}

# It builds without warnings, and has just the dependencies that mark it and the features that it implies.
feature_alone() {
    local flags=(--locked -p isobit --no-default-features --features "${1/none/}") found
    local -A marks=(
        [none]="" [ane]="prost" [cpu]="isobit-backend-cpu" [cuda]="cudarc libloading nvml-wrapper" [wgpu]="libloading nvml-wrapper wgpu"
        [conformance]="isobit-conformance minijinja" [plugins]="isobit-conformance libloading minijinja"
        [formats]="npyz" [onnx]="npyz" [models]="minijinja tokenizers" [hub]="minijinja tokenizers ureq"
        [json-schema]="llguidance minijinja tokenizers"
    )
    cargo clippy "${flags[@]}" -- -D warnings
    found=$(cargo tree "${flags[@]}" -e normal --prefix none | cut -d' ' -f1 | LC_ALL=C sort -u |
        { grep -xF "$(tr ' ' '\n' <<<"${marks[*]}")" || true; } | xargs)
    echo "found: $found"
    [[ $found == "${marks[$1]}" ]]
}

# `hub` builds C, which cannot be checked for another system. So does pest 2.9, under `npyz`, so the lock file keeps 2.8.
type_check() {
    oldest_rust
    CARGO_TARGET_DIR=target/arm cargo clippy --locked --target "$1" -p isobit -p isobit-core --no-default-features \
        --features cpu,cuda,wgpu,ane,plugins,models,onnx,blake3/pure -- -D warnings
}

# outside FEATURES BACKENDS
outside() {
    local found flags=(--manifest-path examples/outside/Cargo.toml --features "$1")
    cp Cargo.lock examples/outside/
    export CARGO_TARGET_DIR=target/outside
    cargo fmt --check "${flags[@]:0:2}"
    if [[ $1 == cpu,vault ]]; then cargo clippy "${flags[@]}" -- -D warnings; fi
    found=$(cargo run --release "${flags[@]}")
    echo "found: $found"
    [[ $found == "$2" ]]
}
