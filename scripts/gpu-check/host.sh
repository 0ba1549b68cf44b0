# shellcheck shell=bash
# What the GPU host has: its tools, NVIDIA's libraries and Python.

PACKING_NOTE=$ROOT/packed-from # only an archive has it
python=${LMSUITE_PYTHON:-python3}

refuse() {
    say "$@"
    exit 2
}

in_archive() {
    [[ -f $PACKING_NOTE ]]
}

source_version() {
    if in_archive; then
        cat "$PACKING_NOTE"
    else
        git -C "$ROOT" describe --always --dirty --abbrev=12 2>/dev/null || echo unknown
    fi
}

toolkit_folder() {
    local nvcc
    nvcc=$(system_nvcc) && realpath "$(dirname "$(realpath "$nvcc")")/.."
}

# pip_folders lib|include: those of pip's nvidia-* packages, one a line.
pip_folders() {
    "$python" - "$1" 2>/dev/null <<'PYTHON' || true
import pathlib, sys, nvidia
for root in nvidia.__path__:
    print(*sorted(pathlib.Path(root).glob(f"*/{sys.argv[1]}")), sep="\n")
PYTHON
}

# nvidia_library FILE_NAME: prints its path. The toolkit's comes first, as the one that matches its headers.
nvidia_library() {
    local folder toolkit
    while IFS= read -r folder; do
        if [[ -n $folder && -f $folder/$1 ]]; then
            realpath --no-symlinks "$folder/$1"
            return
        fi
    done < <(
        if toolkit=$(toolkit_folder); then printf '%s\n' "$toolkit"/{lib64,lib}; fi
        tr : '\n' <<<"${LD_LIBRARY_PATH:-}"
        PATH=$PATH:/sbin ldconfig -p 2>/dev/null | sed -n "s|.* => \(.*\)/$1\$|\1|p"
        pip_folders lib
    )
    return 1
}

# Prints the names of the NVIDIA libraries that a module or a library needs.
nvidia_needs_of() {
    grep -aoE 'lib(cublasLt|cublas|cusolver|cusparse|nvJitLink|nccl|cupti)\.so\.[0-9]+' "$1" | sort -u
}

# link_nvidia_library FILE_NAME: a packed module looks in lib/nvidia, and cuSOLVER looks beside itself for its own needs.
# LD_LIBRARY_PATH would also reach PyTorch, which must keep its own cuBLAS.
link_nvidia_library() {
    local name path folder=$ROOT/build/lib/nvidia
    path=$(nvidia_library "$1") || refuse "$1 is in neither the CUDA toolkit nor $python's packages;" \
        "put its folder on LD_LIBRARY_PATH, or use --rebuild if this host has another release of CUDA"
    mkdir -p "$folder"
    ln -sfn "$path" "$folder/$1"
    [[ $1 == libcusolver.* ]] || return 0
    for name in $(nvidia_needs_of "$path"); do
        [[ $name == libcusolver.* ]] || link_nvidia_library "$name"
    done
}

link_nvidia_libraries() {
    local name
    for name in $(nvidia_needs_of "$ROOT/build/lib/lmsuite-cuda.so"); do
        link_nvidia_library "$name"
    done
    for name in $(nvidia_needs_of "$ROOT/build/tests/gpu/kernel-trace.so" 2>/dev/null); do
        ! nvidia_library "$name" >/dev/null || link_nvidia_library "$name" # only the profile needs it
    done
}

# Those to compile for, such as 90.
gpu_architectures() {
    if [[ -n ${CUDAARCHS:-} ]]; then
        echo "$CUDAARCHS"
    else
        nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -u | grep -xE '[0-9]+' ||
            refuse "nvidia-smi shows no GPU to compile for; run on a GPU node, or set CUDAARCHS, such as 90 for an H100"
    fi
}

describe_gpus() {
    nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null | sort | uniq -c |
        sed -E 's/^ *([0-9]+) (.*), ([^,]*)$/\1 x \2, driver \3/' | paste -sd ';' | grep . ||
        echo "unknown to nvidia-smi"
}

describe_software() {
    local nvcc name path
    sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release 2>/dev/null || true
    if nvcc=$(system_nvcc); then "$nvcc" --version | sed -n 's/.*, V\([0-9.]*\)$/nvcc \1/p'; fi
    "$python" - 2>/dev/null <<'PYTHON' || true
import importlib.metadata as metadata, platform
print("Python", platform.python_version())
for name in ("torch", "transformers"):
    print(name, metadata.version(name))
PYTHON
}

# describe_libraries MODULE: the files that the loader gives it, and their own idea of their versions.
describe_libraries() {
    ldd "$1" 2>/dev/null | sed -nE 's/^\slib(cublasLt|cusolver|nccl)\.so\S* => (.*) \(0x.*/\2/p' | "$python" -c '
import ctypes, os, sys
for path in sys.stdin.read().splitlines():
    library, version = ctypes.CDLL(path), ctypes.c_int()
    if hasattr(library, "ncclGetVersion"):
        library.ncclGetVersion(ctypes.byref(version))
        print("NCCL", version.value, "from", os.path.realpath(path))
    elif hasattr(library, "cusolverGetVersion"):
        library.cusolverGetVersion(ctypes.byref(version))
        print("cuSOLVER", version.value, "from", os.path.realpath(path))
    else:
        print("cuBLASLt", library.cublasLtGetVersion(), "from", os.path.realpath(path))' 2>/dev/null || true
}
