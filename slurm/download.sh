#!/usr/bin/env bash
# usage: slurm/download.sh [--train_files N] [--validation_files N]
#
# Gets the first files of C4 (allenai/c4, en) into DATA/c4, and T5's tokenizer into DATA/t5-base, from huggingface.co.
# With DATASET=OWNER/NAME/PATTERN in the site file, it gets the first files that match, into DATA/OWNER--NAME.
# It runs where it is started, since compute nodes often have no internet. Run it again to resume. A file gets its name
# once it has the hub's checksum.
#   --train_files N        at most; C4 has 1,024 of about 320 MB (default: the site file's TRAIN_FILES)
#   --validation_files N   of C4's 8 (default: VALIDATION_FILES)
# HF_ENDPOINT names a mirror, and HF_TOKEN raises the hub's rate limit. The script waits out that limit, and gives up
# after six tries that bring no new bytes. It follows https_proxy, which must allow huggingface.co and every name under
# hf.co on port 443. https://huggingface.co/docs/hub/datasets-downloading lists those names.
#
# In a DATASET, OWNER/NAME@REVISION picks a revision, and * also matches across folders. The folder of the raw text may
# be a link to your site's copy. All of its files are then used, so raise --time in CPU_JOB.
#
# A dataset is never replaced unasked, since its runs could not resume. To grow it, raise TRAIN_FILES, run this script,
# remove DATA/train.h5 and DATA/train-*.bin, and run pipeline.sh. Once both datasets exist, you may delete the raw text
# and DATA/tokens-*, but a change of TOKENIZER is then not noticed.
#SBATCH --job-name=download --output=%x-%j.log --time=12:00:00
here=$(dirname "$(realpath "$0")") script=download.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"

readonly HUB=${HF_ENDPOINT:-https://huggingface.co} TRIES=6

# request URL CURL_OPTION...: sets `code` and `headers`, those of every redirect, and on failure `problem`.
# The token is kept off the command line, where other users would see it; curl sends it to no other host.
request() {
    local status=0
    headers=$(curl --silent --show-error --fail --location --dump-header - --connect-timeout 30 --speed-time 60 \
        --speed-limit 1000 --stderr - --header @<(printf '%s' "${HF_TOKEN:+Authorization: Bearer $HF_TOKEN}") "$@" |
        tr -d '\r') || status=$?
    code=$(sed -En 's,.*HTTP/[0-9.]+ ([0-9]{3}).*,\1,p' <<<"$headers" | tail -n 1)
    problem=$(sed -n 's/.*curl: ([0-9]*) //p' <<<"$headers")
    return $status
}

header() {
    sed -n "s/^$1: *//Ip" <<<"$headers" | sed -n 1p
}

# has_checksum FILE CHECKSUM: the hub gives a large file's SHA-256, and a small one's hash as a Git object.
has_checksum() {
    [[ -e $1 ]] || return
    if ((${#2} == 64)); then
        [[ $(sha256sum <"$1") == "$2  -" ]]
    else
        [[ $({ printf 'blob %d\0' "$(stat -c %s "$1")" && cat "$1"; } | sha1sum) == "$2  -" ]]
    fi
}

# try_download URL FILE: the checksum comes with the hub's redirect. The storage behind it has an ETag of its own.
try_download() {
    local checksum status=0 partial=$2.partial
    request "$1" --head --output /dev/null || return
    checksum=$(header x-linked-etag)
    problem="the answer has no checksum, so it may be a proxy's page"
    [[ ${checksum:-$(header etag)} =~ \"([0-9a-f]{40}|[0-9a-f]{64})\" ]] || return
    checksum=${BASH_REMATCH[1]}
    if ! has_checksum "$partial" "$checksum"; then
        request "$1" --continue-at - --output "$partial" || status=$?
        ((status != 23)) || die "$partial: cannot be written; free some space, or set another DATA"
        # What has arrived is kept, unless the server will not go on from there.
        ((status == 0 || status == 33)) || [[ $code == 416 ]] || return 1
        if ! has_checksum "$partial" "$checksum"; then
            rm -f "$partial"
            ((status != 0)) || problem="what arrived does not have the hub's checksum"
            return 1
        fi
    fi
    sync "$partial" && mv "$partial" "$2"
}

# try_listing URL FILE: sets `page`, the hub's JSON. It passes through FILE.partial, as the headers take stdout.
try_listing() {
    local status=0
    request "$1" --output "$2.partial" || status=$?
    page=$(cat "$2.partial" 2>/dev/null) || true
    rm -f "$2.partial"
    ((status == 0)) || return 1
    problem="the answer is no list of files, so it may be a proxy's page"
    [[ $page == '['*']' ]]
}

# keep_trying FUNCTION URL FILE: only tries that bring no new bytes are counted.
keep_trying() {
    local url=$2 file=$3 failures=0 most=0 bytes pause
    until "$@"; do
        [[ ! $code =~ ^40[134]$ ]] ||
            die "$url: $problem; check ${DATASET:+DATASET, }HF_ENDPOINT, HF_TOKEN and your proxy"
        bytes=$(stat -c %s "$file.partial" 2>/dev/null) || bytes=0
        if ((bytes > most)); then most=$bytes; else failures=$((failures + 1)); fi
        ((failures < TRIES)) || die "$url: $problem; run this again to resume, on a node that reaches the internet"
        pause=$((failures ** 2))
        if [[ $code == 429 && "$(header retry-after);$(header ratelimit)" =~ (^|\;\ *t=)([0-9]+) ]]; then
            pause=${BASH_REMATCH[2]}
        fi
        say "${file##*/}: $problem; trying again in $pause s"
        sleep "$pause"
    done
}

# Prints a path as a URL spells it.
url_path() {
    local LC_ALL=C i
    for ((i = 0; i < ${#1}; i++)); do
        if [[ ${1:i:1} == [-A-Za-z0-9_./] ]]; then printf %s "${1:i:1}"; else printf %%%02X "'${1:i:1}"; fi
    done
}

# download PATH_ON_HUB FOLDER [NAME]
download() {
    local file=$2/${3:-${1##*/}}
    [[ ! -e $file ]] || return 0
    mkdir -p "$2"
    keep_trying try_download "${HUB%/}/$(url_path "$1")" "$file"
    say "got $file"
}

# Sets `matches`, the paths below hub_folder of DATASET's files, in order. The hub lists them in pages.
# Only the query of its link to the next page is followed, so the token goes to no other host.
list_dataset() {
    local url query='?recursive=true' page path name next='<[^>?]*(\?[^>]*)>; *rel="next"'
    local -A entries=() folders=()
    url=${HUB%/}/api/datasets/$repository/tree/$revision$(url_path "$hub_folder")
    while true; do
        keep_trying try_listing "$url$query" "$RAW/listing"
        while read -r path; do
            path=/$(printf %b "${path//\\\"/\"}")
            entries[$path]=yes folders[${path%/*}/]=yes
        done < <(grep -oE '"path": *"([^"\]|\\.)*"' <<<"$page" | sed -E 's/^"path": *"(.*)"$/\1/')
        [[ $(header link) =~ $next && ${BASH_REMATCH[1]} != "$query" ]] || break
        query=${BASH_REMATCH[1]}
    done
    matches=()
    while IFS= read -rd '' path; do
        name=${path#"$hub_folder"/}
        # shellcheck disable=SC2053 # The right side is a pattern.
        [[ -n ${folders[$path/]:-} || /$name == */.* || ${name//\//--} != $raw_pattern ]] || matches+=("$name")
    done < <(printf '%s\0' / "${!entries[@]}" | LC_ALL=C sort -z | tail -zn +2)
    ((${#matches[@]} > 0)) || refuse "the site file's DATASET: no file matches $DATASET; correct the pattern"
}

download_dataset() {
    local name
    list_dataset
    for name in "${matches[@]:0:TRAIN_FILES}"; do
        download "datasets/$repository/resolve/$revision$hub_folder/$name" "$RAW" "${name//\//--}"
    done
    printf 'dataset: %s\nfiles: %d\n' "$DATASET" ${#matches[@]} >"$DATA/downloaded"
    if ((TRAIN_FILES < ${#matches[@]})); then
        say "$RAW has the first $TRAIN_FILES of the ${#matches[@]} files that match; TRAIN_FILES gets more"
    else
        say "$RAW has all ${#matches[@]} files that match"
    fi
}

# download_split SPLIT COUNT TOTAL
download_split() {
    local i
    for ((i = 0; i < $2; i++)); do
        download "$(printf 'datasets/allenai/c4/resolve/main/en/c4-%s.%05d-of-%05d.json.gz' "$1" $i "$3")" "$RAW"
    done
}

while (($# > 0)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
        --train[-_]files) TRAIN_FILES=${2:-} ;;
        --validation[-_]files) VALIDATION_FILES=${2:-} ;;
        -h) show_help ;;
        *) refuse "unknown option '$1'; see --help" ;;
    esac
    shift $(($# > 1 ? 2 : 1))
done
require_count --train_files "$TRAIN_FILES" "$([[ -n $DATASET ]] || echo 1024)"
require_count --validation_files "$VALIDATION_FILES" 8
command -v curl >/dev/null || refuse "curl is not on PATH; install it, or load its module in the site file"

[[ -z $DATASET ]] || require_own "$DATA/downloaded" '^dataset: '
mkdir -p "$RAW"
[[ ! -s $DATA/downloading ]] ||
    refuse "$DATA/downloading: is not this script's mark, and would be removed; move it away"
touch "$DATA/downloading"
[[ $TOKENIZER != "$DATA/t5-base" ]] || download google-t5/t5-base/resolve/main/tokenizer.json "$TOKENIZER"
if [[ -n $DATASET ]]; then
    download_dataset
else
    download_split validation "$VALIDATION_FILES" 8
    download_split train "$TRAIN_FILES" 1024
    say "$RAW has the first $TRAIN_FILES training and $VALIDATION_FILES validation files"
fi
rm -f "$DATA/downloading"
