#!/usr/bin/env bash
# usage: scripts/gpu-check/rebuild.sh
#
# Recompiles an archive's CUDA module with nvcc alone, for the cards present or for CUDAARCHS (such as "80;90").
# A file is compiled again only if it, a header that it includes, the options or nvcc have changed.
set -euo pipefail
# shellcheck source=common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
source "$ROOT/scripts/gpu-check/host.sh"

(($# == 0)) || usage_error "takes no arguments"
in_archive || die "is for an archive; a checkout has CMake's build"
nvcc=$(system_nvcc) || die "there is no nvcc; put it on PATH, or set CUDA_HOME"
architectures=$(gpu_architectures)
cd "$ROOT" # relative names have no spaces, and so survive the lists of dependencies
objects=build/objects
mkdir -p "$objects"

choose_options() {
    local architecture folder
    options=(-O2 -I . -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 "-Xcompiler=-fPIC,-fvisibility=hidden")
    for architecture in ${architectures//;/ }; do
        options+=("-gencode=arch=compute_$architecture,code=sm_$architecture")
    done
    say "compiling for ${architectures//$'\n'/;}"
    # These come after the toolkit's own headers. The links keep spaces away from nvcc's parsing of -Xcompiler.
    while IFS= read -r folder; do
        [[ -d $folder ]] || continue
        ln -sfn "$folder" "$objects/include-${#options[@]}"
        options+=("-Xcompiler=-idirafter,$objects/include-${#options[@]}")
    done < <(pip_folders include)
    { "$nvcc" --version && echo "${options[*]}"; } >"$objects/options"
}

# compile SOURCE: on success, OBJECT.sums holds the checksums of all that went into the object.
compile() {
    local object=$objects/${1##*/}.o language=(-Xcompiler=-std=c11)
    # Spills are shown but allowed: another release of nvcc must not stop the checks.
    [[ $1 == *.c ]] || language=(-std=c++17 -lineinfo "-Xptxas=-warn-spills,-warn-lmem-usage")
    sha256sum --check --status "$object.sums" 2>/dev/null && return
    echo "compiling $1"
    rm -f "$object.sums"
    "$nvcc" "${options[@]}" "${language[@]}" -MMD -MF "$object.d" -c "$1" -o "$object"
    tr -s ' \\\t' '\n' <"$object.d" | grep -E '^(\./)?kernels/' | xargs sha256sum "$objects/options" >"$object.sums"
}

# The largest start first, since the slowest file sets the time.
compile_all() {
    local source by_size
    mapfile -t by_size < <(ls -S "${sources[@]}")
    for source in "${by_size[@]}"; do
        while (($(jobs -rp | wc -l) >= $(nproc))); do sleep 0.1; done
        compile "$source" &
    done
    wait
    for source in "${sources[@]}"; do
        [[ -s $objects/${source##*/}.o.sums ]] || die "$source did not compile"
    done
}

link_module() {
    local name major inputs=("${sources[@]/#kernels\/cuda/$objects}") libraries=()
    major=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
    # cuSOLVER's number is one behind the toolkit's in CUDA 12 and 13.
    for name in libcublas{Lt,}".so.$major" "libcusolver.so.$((major - 1))" libnccl.so.2; do
        link_nvidia_library "$name"
        libraries+=("-l:$name")
    done
    # nvcc would hand $ORIGIN to a shell, so its host compiler reads that from a file.
    echo "-Wl,--no-undefined,--disable-new-dtags,-rpath=\$ORIGIN/nvidia" >"$objects/linker-options"
    "$nvcc" -shared -cudart static "${inputs[@]/%/.o}" -L build/lib/nvidia "${libraries[@]}" \
        -Xcompiler "@$objects/linker-options" -o "$objects/module.so"
    mv "$objects/module.so" build/lib/lmsuite-cuda.so
    echo "linked build/lib/lmsuite-cuda.so"
}

sources=(kernels/cuda/*.c kernels/cuda/*.cu)
choose_options
compile_all
link_module
