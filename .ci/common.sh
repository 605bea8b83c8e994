# What the checks share. Source it from the root of the checkout.
#
# Whatever they install goes into a temporary folder. To keep it between runs, name a folder in
# TVM_EP_CI_DIR.

if [ -n "${TVM_EP_CI_DIR:-}" ]; then
    mkdir -p "$TVM_EP_CI_DIR"
    tools=$(realpath "$TVM_EP_CI_DIR")
    scratch=$(mktemp -d)
else
    scratch=$(mktemp -d)
    tools=$scratch
fi
trap 'rm -rf "$scratch"' EXIT
export ORT_DISABLE_TELEMETRY=1 TVM_EP_CACHE_DIR="$scratch/cache"

step() {
    printf '\n== %s  (at %d s)\n' "$*" "$SECONDS"
    "$@"
}

install_from_debian() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local as_root=$([ "$EUID" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    DEBIAN_FRONTEND=noninteractive $as_root apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# install_from_conda FOLDER PACKAGES...
install_from_conda() {
    [ -d "$tools/$1" ] && return
    if ! command -v micromamba >/dev/null; then
        echo "this check needs micromamba: https://mamba.readthedocs.io" >&2
        return 1
    fi
    micromamba create --quiet --yes --channel conda-forge --prefix "$tools/$1" "${@:2}"
}

# ORT's wheels have its library, but no header.
install_ort_header() {
    install_from_conda ort --no-deps 'onnxruntime-cpp >=1.24,<1.28 *cpu'
    ORT_INCLUDE_DIR=$(dirname "$(find "$tools/ort/include" -name onnxruntime_c_api.h)")
    export ORT_INCLUDE_DIR
}

# install_wheel FOLDER PLATFORM WHEEL: for another system's Python 3.11, with what the tests need.
install_wheel() {
    uv export --quiet --frozen --no-dev --no-emit-project --no-hashes >"$scratch/locked.txt"
    uv pip install --quiet --target "$1" --python-platform "$2" --python-version 3.11 \
        --only-binary :all: --constraints "$scratch/locked.txt" --reinstall-package tvm-ep \
        "$3" hypothesis pytest pytest-xdist
}

# The tests run on a copy without the package's source, so that they import the installed wheel.
copy_tests() {
    mkdir "$scratch/tests"
    cp -r benchmarks docs examples pyproject.toml tests tuning_logs "$scratch/tests"
}

zig_cc() {
    uv tool run --quiet --from ziglang python-zig cc -O2 -s -Wall -Werror "$@"
}

# check_c_example TARGET ORT_LIBRARY COMMAND...
# Builds examples/run_context.c as run_context in the folder $deployed, with Zig for that target.
# The command must then run there the context model that this machine compiled for it.
deployed="$scratch/déployé 部署"
check_c_example() {
    local flags=() cpu=neoverse-n1
    if [[ $1 == *windows* ]]; then flags=(-municode) cpu=x86-64-v2; fi
    install_ort_header
    uv sync --quiet --inexact
    zig_cc -target "$1" "${flags[@]}" -I "$ORT_INCLUDE_DIR" examples/run_context.c "$2" \
        -o "$deployed/run_context"
    uv run --no-sync python -m tests.deployed make "$deployed" "$cpu"
    (cd "$deployed" && "${@:3}" </dev/null) | uv run --no-sync python -m tests.deployed compare
}
