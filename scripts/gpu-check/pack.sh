# shellcheck shell=bash disable=SC2154 # gpu-check.sh sets the options and $work
# The archive. It is laid out as a checkout with its build and ../shared, so the same scripts and tests run in both.

readonly ARCHIVE_FOLDER=lmsuite-gpu-check ARCHIVE_LIMIT_MIB=50 PACKED_DOCUMENTS=3000
# These belong to the host: its driver and nvcc's output may need newer ones than ours.
readonly HOST_LIBRARIES='/(ld-linux[^/]*|lib(c|m|dl|rt|pthread|resolv|util|stdc\+\+|gcc_s)\.so[^/]*)$'

pack_sources() {
    (cd "$ROOT" && cp -r --parents LICENSE configs kernels docs/gpu.md \
        scripts/{common.sh,gpu-check.sh,gpu-check} tests/conftest.py tests/{bench,gpu,support}/*.py "$packed")
    source_version >"$packed/${PACKING_NOTE##*/}"
}

# pack_binary FILE FOLDER: copies it into that folder of the build, and the libraries that it needs into lib/bundled.
# An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and beats the host's LD_LIBRARY_PATH.
pack_binary() {
    local library copy bundled=$packed/build/lib/bundled folder=$packed/build/$2
    mkdir -p "$folder" "$bundled"
    cp -L "$1" "$folder"
    patchelf --force-rpath --set-rpath "\$ORIGIN/$(realpath --relative-to="$folder" "$bundled")" "$folder/${1##*/}"
    while IFS= read -r library; do
        copy=$bundled/${library##*/}
        [[ ! $library =~ $HOST_LIBRARIES && ! -f $copy ]] || continue
        cp -L "$library" "$copy"
        [[ -z $(patchelf --print-rpath "$copy") ]] || patchelf --remove-rpath "$copy"
    done < <(ldd "$1" | sed -nE 's/.* => (.*) \(0x.*/\1/p')
}

pack_programs() {
    local program launcher library
    launcher=$(realpath "$LMSUITE_MPIEXEC")
    [[ -x ${launcher%/*}/hydra_pmi_proxy && $launcher == *hydra* ]] ||
        refuse "--pack needs a build with MPICH: other MPIs load plug-ins and daemons from where they are installed"
    for program in "$LMSUITE_BUILD"/bin/lm-* "$launcher" "${launcher%/*}/hydra_pmi_proxy"; do
        pack_binary "$program" bin
    done
    ln -s "${launcher##*/}" "$packed/build/bin/mpiexec"
    cp "$module" "$packed/build/lib"
    patchelf --force-rpath --set-rpath "\$ORIGIN/nvidia" "$packed/build/lib/${module##*/}"
    mkdir -p "$packed/build/share/lmsuite" "$packed/build/tests/gpu"
    ln -s ../../../configs "$packed/build/share/lmsuite/configs"
    for library in "$LMSUITE_BUILD"/tests/gpu/*.so; do
        cp "$library" "$packed/build/tests/gpu"
        patchelf --force-rpath --set-rpath "\$ORIGIN/../../lib/nvidia" "$packed/build/tests/gpu/${library##*/}"
    done
}

# By their bare names, the libraries to preload are looked up through the programs' RPATH.
pack_emulator() {
    local library name preloaded names=()
    pack_binary "$emulator" tests/emulator
    mapfile -t -d : preloaded <"${emulator%/*}/preload.txt"
    for library in "${preloaded[@]}"; do
        name=$(patchelf --print-soname "$library" 2>/dev/null) || true
        names+=("${name:-${library##*/}}")
        cp -L "$library" "$packed/build/lib/bundled/${names[-1]}"
    done
    (IFS=: && printf %s "${names[*]}") >"$packed/build/tests/emulator/preload.txt"
}

pack_data() {
    local data=${packed%/*}/shared c4_files=("$c4"/*train*.json.gz)
    mkdir -p "$data"
    if [[ -d $SHARED/golden ]]; then
        cp -rL "$SHARED/golden" "$data"
    else
        say "there is no $SHARED/golden, so the archive will skip the golden cases"
    fi
    if [[ -f ${c4_files[0]} && -e $tokenizer ]]; then
        mkdir -p "$data"/{data/c4,tokenizers/t5}
        head -n $PACKED_DOCUMENTS < <(gzip -dc "${c4_files[0]}") | gzip >"$data/data/c4/c4-train.json.gz"
        if [[ -d $tokenizer ]]; then
            cp -L "$tokenizer"/{tokenizer,special_tokens}*.json "$data/tokenizers/t5" 2>/dev/null || true
            [[ -f $data/tokenizers/t5/tokenizer.json ]] || refuse "--tokenizer: $tokenizer has no tokenizer.json"
        else
            cp -L "$tokenizer" "$data/tokenizers/t5/tokenizer.json"
        fi
    else
        say "there is no C4 in $c4 or no $tokenizer, so the archive will skip the benchmarks; see --c4 and --tokenizer"
    fi
    chmod -R u+w "$data"
}

pack() {
    local mib packed=$work/$ARCHIVE_FOLDER/lmsuite draft=$work/draft-${archive##*/}
    [[ $archive =~ \.tar(\.(xz|zst|gz))?$ ]] || refuse "--pack: $archive is no tar archive's name; end it in .tar.xz"
    [[ -d $(dirname "$archive") && -w $(dirname "$archive") ]] || refuse "--pack: cannot write $archive"
    have patchelf || "$ROOT/scripts/setup.sh" pack
    have patchelf || refuse "--pack needs patchelf"
    mkdir -p "$packed"
    pack_sources
    pack_programs
    if $emulated; then pack_emulator; fi
    pack_data
    say "compressing"
    # Most of the archive is x86 machine code, which xz's filter makes more compressible.
    XZ_OPT="--x86 --lzma2=preset=2,dict=8MiB -T0" \
        tar --create --auto-compress --file "$draft" --owner=0 --group=0 -C "$work" $ARCHIVE_FOLDER
    mib=$(($(stat -c %s "$draft") >> 20))
    ((mib < ARCHIVE_LIMIT_MIB)) || die "the archive would have $mib MiB, and must have under $ARCHIVE_LIMIT_MIB;" \
        "use .tar.xz, or a build with -DLMSUITE_USE_ONEDNN=OFF"
    mv "$draft" "$archive"
    say "wrote $archive ($mib MiB); unpack it on the GPU host, and run $ARCHIVE_FOLDER/lmsuite/scripts/gpu-check.sh"
}
