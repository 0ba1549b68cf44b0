#!/usr/bin/env bash
# usage: scripts/check-includes.sh [TREE]
#
# Checks that the includes in TREE (default: this checkout) point one way, and names each that does not:
#   - a stage includes itself, common/ and kernels/; common/ includes kernels/; kernels/ includes only itself
#   - a folder of common/ includes only those that this script lists for it
#   - a back end is included only by kernels/, by the choice of device and by the self-test
#   - no folders include each other in a cycle
#   - a header is named by its path from the top
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

stages=(tokenize shard train evaluate convert sweep upload)
declare -A below=(
    [base]=""
    [formats]="base"
    [runtime]="base"
    [data]="base formats"
    [text]="base formats"
    [documents]="base formats text"
    [foreign]="base formats data documents"
    [model]="base formats runtime data"
    [self_test]="base runtime model"
    [generation]="base formats runtime data text model"
)
back_ends='^kernels/(cpu|cuda)/' users_of_back_ends='^(kernels|common/runtime|common/self_test)/'

case ${1:-} in
    -h | --help) print_help && exit ;;
    -*) usage_error "unknown option '$1'" ;;
esac
(($# <= 1)) || usage_error "takes one folder at most"
cd "${1:-$ROOT}"
tops=(kernels common "${stages[@]}")

# "FILE LINE HEADER" for each include in quotes, and for ours in angle brackets.
list_includes() {
    local ours
    ours=$(IFS='|' && echo "${tops[*]}|tests")
    grep -rnE "^\s*#\s*include\s*(\"|<($ours)/)" "${tops[@]}" --include='*.[ch]' --include='*.cu' --include='*.cuh' \
        --include='*.[ch]pp' |
        sed -E 's/^([^:]*):([0-9]+):[^"<]*["<]([^">]*).*/\1 \2 \3/' | sort -k1,1 -k2,2n
}

# find_fault FILE HEADER: sets $fault, to nothing if the include is allowed.
find_fault() {
    local from=${1%%/*} to=${2%%/*} from_part=${1#*/} to_part=${2#*/}
    from_part=${from_part%%/*} to_part=${to_part%%/*} fault=""
    if [[ $2 == *./* || ! -f $2 ]]; then
        fault="is no path from the top; write it like common/base/log.h"
    elif [[ $to != "$from" && $to != kernels && ($to != common || $from == kernels) ]]; then
        fault="$from/ may not use $to/; move what they share down, to common/ or kernels/"
    elif [[ $2 =~ $back_ends && ! $1 =~ $users_of_back_ends ]]; then
        fault="belongs to one back end; use the table in kernels/device.h"
    elif [[ $from == common && $to == common && " $from_part ${below[$from_part]:-} " != *" $to_part "* ]]; then
        fault="common/$to_part is not below common/$from_part; move the code, or change the order in ${0##*/}"
    fi
}

includes=$(list_includes) || die "$PWD: is no checkout of lmsuite; name its top folder"
faults=0 edges=""
while read -r file line header; do
    find_fault "$file" "$header"
    if [[ $fault ]]; then
        echo "$file:$line: $header: $fault" >&2
        faults=$((faults + 1))
    else
        edges+="${file%/*} ${header%/*} $file:$line: $header"$'\n'
    fi
done <<<"$includes"

# tsort names the folders of each cycle. The rarest step among them is the likeliest mistake.
if ! complaint=$(cut -d' ' -f1,2 <<<"$edges" | sort -u | LC_ALL=C tsort 2>&1 >/dev/null); then
    cycle=$(awk '/loop:/ { if (seen++) exit; next } { printf "%s ", $2 }' <<<"$complaint")
    awk -v cycle=" $cycle" '
        $1 != $2 && index(cycle, " " $1 " ") && index(cycle, " " $2 " ") { count[$1, $2]++; place[$1, $2] = $3 " " $4 }
        END {
            for (step in count) if (!rarest || count[step] < count[rarest]) rarest = step
            print place[rarest] ": is in a cycle of folders (" substr(cycle, 2, length(cycle) - 2) "); move what they share down"
        }' <<<"$edges" >&2
    faults=$((faults + 1))
fi
((faults == 0))
