# shellcheck shell=bash disable=SC2154 # gpu-check.sh sets the options and $work
# The parts: what each needs, its command, and how its end is judged.

readonly EXIT_SKIPPED=77 EXIT_TIMED_OUT=124 GRACE_SECONDS=15 PROBE_SECONDS=120

# Leaves in `self_test` the command for the device, and ends the script if there is no device.
choose_device() {
    local status=0 toolkit lacking
    export PYTHONPATH=$ROOT/tests${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
    export HWLOC_PLUGINS_PATH=/nonexistent # the host's plug-ins need not fit an archive's hwloc
    relax_open_mpi
    if toolkit=$(toolkit_folder); then PATH=$PATH:$toolkit/bin; fi # for compute-sanitizer
    self_test=("$LMSUITE_BUILD/bin/lm-train" --self_test --device cuda)
    if $emulated; then
        export LMSUITE_EMULATED=1
        lacking=$(lacking_packages pytest) && refuse "$lacking"
        self_test=("$python" -m support.cuda_target "${self_test[@]}")
    else
        unset LMSUITE_EMULATED
        if in_archive; then link_nvidia_libraries; fi
    fi

    # Any other failure is for the parts to show.
    timeout $PROBE_SECONDS "${self_test[@]}" --self_test_only allocate &>"$work/probe" || status=$?
    ((status != 2)) || refuse "nothing was checked:" \
        "$(tail -n 1 "$work/probe" | sed 's/^lm-train: error: //; s/^--device cuda: //; s/, or use --device cpu$//')"
    $emulated || ! grep -q emulator "$work/probe" || refuse "the module is the emulator; rehearse with --emulated"
}

# lacking_packages NAME...: succeeds, with a reason, if Python lacks any.
lacking_packages() {
    local names
    names=$("$python" -c 'import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))' \
        "$@" 2>/dev/null) || names=$*
    [[ -n $names ]] && echo "$python lacks $names; install them, or name another with LMSUITE_PYTHON"
}

# reason_to_skip PART: prints it, or fails if the part can run.
reason_to_skip() {
    case $emulated:$1 in
        *:self-test | *:rebuild) return 1 ;;
        true:*check) echo "compute-sanitizer needs a GPU" ;;
        true:bench-* | true:profile-*) echo "the emulator has no speed to measure" ;;
        *:bench-* | *:profile-*)

            if ! compgen -G "$(printf %q "$c4")/*train*.json.gz" >/dev/null || [[ ! -e $tokenizer ]]; then
                echo "needs C4 in $c4 and T5's tokenizer in $tokenizer; name others with --c4 and --tokenizer"
            elif [[ $1 == profile-* && ! -f $LMSUITE_BUILD/tests/gpu/kernel-trace.so ]]; then
                echo "the build found no CUPTI in its CUDA toolkit"
            elif ! lacking_packages torch transformers tokenizers h5py numpy; then
                "$python" -c 'import sys, torch; sys.exit(bool(torch.version.cuda))' 2>/dev/null &&
                    echo "$python's PyTorch was built without CUDA; name another with LMSUITE_PYTHON"
            fi
            ;;
        *) lacking_packages pytest h5py numpy ;;
    esac
}

# Leaves the part's command in `command`.
choose_command() {
    local pytest=("$python" -m pytest -v -rsP --tb=short --no-header -p no:cacheprovider --rootdir "$ROOT/tests")
    local benchmark=("$python" -m bench.gpu_speed "$c4" "$tokenizer") data=(--c4 "$c4" --tokenizer "$tokenizer")
    case $1 in
        rebuild) command=("$ROOT/scripts/gpu-check/rebuild.sh") ;;
        self-test) command=("${self_test[@]}") ;;
        *check) command=("${pytest[@]}" "$ROOT/tests/gpu/test_sanitizers.py" -k "$1") ;;
        bench-methods) command=("$python" -m bench.gpu_methods "${data[@]}") ;;
        profile-*) command=("$python" -m bench.gpu_profile "${data[@]}" --recipe "full_rank_${1#profile-}") ;;
        bench-*) command=("${benchmark[@]}" --model_config "$ROOT/configs/llama_${1#bench-}.json") ;;
        *) command=("${pytest[@]}" "$ROOT/tests/gpu/test_$1.py") ;;
    esac
}

stop_running_part() {
    [[ -z ${running:-} ]] || { kill "$running" && wait "$running"; } 2>/dev/null || true
}

# run_part PART: records its result, and fails if the part did.
run_part() {
    local command remark result status=0 log=$work/log started=$SECONDS
    if remark=$(reason_to_skip "$1"); then
        record "$1" SKIPPED "$remark"
        say "$1: SKIPPED: $remark"
        return
    fi
    say "$1: running"
    record "$1" UNFINISHED "the script was stopped during this part, or is still running"
    choose_command "$1"
    # After an interrupt, pytest still prints the failures so far. The host's pytest plug-ins only slow it down.
    TMPDIR=$work PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 timeout --signal=INT --kill-after=$GRACE_SECONDS "$limit" \
        "${command[@]}" </dev/null &>"$log" &
    running=$!
    wait "$running" || status=$?
    running=""
    [[ $1 != rebuild ]] || note_conditions # the module is another now

    remark=$(grep -a . "$log" | tail -n 1 | sed -E 's/^=+ | =+$//g' | cut -c 1-300) || true
    if ((status == 0)); then
        result=PASSED
    elif ((status == EXIT_SKIPPED)); then
        result=SKIPPED remark="$(sed -nE 's/^SKIPPED \[[0-9]+\] [^ ]*: //p' "$log" | sort -u | paste -sd ';') ($remark)"
    elif ((status == EXIT_TIMED_OUT || SECONDS - started > limit)); then
        result=FAILED remark="stopped at the limit of $limit s"
    else
        result=FAILED remark="exit status $status: $remark"
    fi
    record "$1" "$result" "$remark" "$log"
    [[ $result != FAILED ]] || tail -n 30 "$log" >&2
    say "$1: $result after $((SECONDS - started)) s: $remark"
    [[ $result != FAILED ]]
}
