#!/usr/bin/env bash
# usage: scripts/setup.sh [demo] [quick] [test] [lint] [fuzz] [pack] [venv] [slurm]
#
# Installs the Debian or Ubuntu packages that the build and the named groups lack, as root or through sudo.
# Where it cannot, it names them, and succeeds if CMake finds all that the build needs anyway.
# It also gets Apache Arrow, which they do not package, with arrow-library.sh.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

required=(build-essential cmake pkg-config libhdf5-dev libjansson-dev zlib1g-dev libxxhash-dev libutf8proc-dev
    libpcre2-dev libyaml-dev libzstd-dev libopenblas-openmp-dev liblapacke-dev)
optional=(libisal-dev libdnnl-dev) # faster gzip and products; not packaged for every architecture
python3 -m pip --version &>/dev/null || [[ -d $ROOT/.arrow ]] || optional+=(python3-pip ca-certificates) # for Arrow

case $(packaged_mpi) in
    mpich) required+=(libmpich-dev mpich) ;;
    openmpi) required+=(libopenmpi-dev openmpi-bin) ;;
esac

for group in "$@"; do
    case $group in
        demo) required+=(fortunes hdf5-tools) ;;
        quick) required+=(libcmocka-dev) ;;
        test) required+=(libcmocka-dev curl bash-completion man-db groff-base fonts-dejavu-core texlive-latex-recommended) ;;
        lint) required+=(git jq clang-format clang-tidy shellcheck libomp-dev) ;;
        # Older releases have libFuzzer in clang's own packages. llvm gives a report its function names.
        fuzz) required+=(clang libomp-dev python3) optional+=(libclang-rt-dev llvm) ;;
        pack) required+=(patchelf xz-utils) ;;
        slurm) required+=(slurmctld slurmd slurm-client munge iproute2) ;;
        venv) required+=(python3-venv ca-certificates) ;;
        -h | --help) print_help && exit ;;
        *) usage_error "unknown group '$group'" ;;
    esac
done

not_installed() {
    local package
    for package in "$@"; do
        # There is one line for each architecture.
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] ||
            echo "$package"
    done
}

# A password is asked only of an administrator at a terminal: on a cluster, a refused sudo is reported to the staff.
can_install() {
    have apt-get || return 1
    ((EUID == 0)) && return
    have sudo || return 1
    [[ -t 0 && " $(id -Gn) " =~ \ (sudo|admin|wheel)\  ]] || sudo -n true 2>/dev/null
}

apt_get() {
    local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@")
    if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi >&2
}

install_missing() {
    local package packages=("${missing_required[@]}")
    say "missing: ${missing[*]}"
    apt_get update || say "apt-get update failed: trying the package lists at hand"
    for package in "${missing_optional[@]}"; do
        if apt-get --simulate install "$package" &>/dev/null; then
            packages+=("$package")
        else
            say "$package is not available: building without it"
        fi
    done
    ((${#packages[@]} > 0)) || return 0
    say "installing with apt-get: ${packages[*]}"
    apt_get install -y --no-install-recommends "${packages[@]}"
}

cmake_finds_everything() {
    local folder status=0
    have cmake || return 1
    folder=$(mktemp -d)
    configure "$folder" || status=$?
    rm -rf "$folder"
    return $status
}

mapfile -t missing_required < <(not_installed "${required[@]}")
mapfile -t missing_optional < <(not_installed "${optional[@]}")
missing=("${missing_required[@]}" "${missing_optional[@]}")

report_missing() {
    if have apt-get; then
        say "cannot install without root. What is missing: apt-get install ${missing[*]}"
    else
        say "cannot install without apt. What is needed, by its Debian names: ${missing[*]}"
    fi
    ((${#missing_required[@]} == 0)) || cmake_finds_everything || die "the build lacks something named above"
    say "the build has what it needs: carrying on"
}

if ((${#missing[@]} > 0)); then
    if can_install; then install_missing; else report_missing; fi
fi
"$ROOT/scripts/arrow-library.sh"
