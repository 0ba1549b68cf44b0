# shellcheck shell=bash
# Bash completion for lmsuite's programs. Each describes its own subcommands and options, with --help=table.

# _lmsuite_offer START WORD...
_lmsuite_offer() {
    local word
    for word in "${@:2}"; do
        [[ $word != "$1"* ]] || COMPREPLY+=("$word")
    done
}

# _lmsuite_offer_stock START PROGRAM FOLDER: the names of the JSON files in that folder of the program's own install.
_lmsuite_offer_stock() {
    local path file
    path=$(realpath -- "$(type -P -- "$2")" 2>/dev/null) || return 0
    while IFS= read -r file; do
        _lmsuite_offer "$1" "${file%.json}"
    done < <(find "${path%/*/*}/share/lmsuite/$3/" -maxdepth 1 -name '*.json' -printf '%f\n' 2>/dev/null)
}

# _lmsuite_value START PROGRAM OPTION VALUE_NAME CHOICES. Paths are left to readline, which knows how to quote them.
_lmsuite_value() {
    local choices
    IFS='|' read -ra choices <<<"$5"
    _lmsuite_offer "$1" "${choices[@]}"
    case $3 in
        --recipe) _lmsuite_offer_stock "$1" "$2" configs/recipes ;;
        --model_config) _lmsuite_offer_stock "$1" "$2" configs ;;
    esac
    case $4 in
        DIR) compopt -o dirnames ;;
        *FILE* | *DIR* | *PATH*) compopt -o default ;;
        *'|auto') _lmsuite_offer "$1" auto ;;
    esac
}

_lmsuite() {
    local program=${1/#\~\//$HOME/} start=$2 option=$3 table name value choices words=()
    COMPREPLY=()
    table=$("$program" --help=table 2>/dev/null </dev/null) || table=''
    if ((COMP_CWORD > 1)) && [[ ${COMP_WORDS[1]} != -* && $'\n'$table == *$'\n'"${COMP_WORDS[1]}"$'\n'* ]]; then
        table=$("$program" "${COMP_WORDS[1]}" --help=table 2>/dev/null </dev/null)
    fi
    # Bash makes three words of --option=value.
    [[ $option != = ]] || option=${COMP_WORDS[COMP_CWORD - 2]}

    while IFS=$'\t' read -r name value choices; do
        if [[ -n $value && ${name//-/_} == "${option//-/_}" && $start != --* ]]; then
            _lmsuite_value "$start" "$program" "$name" "$value" "$choices"
            return
        elif [[ $name == -* ]]; then
            [[ $start != -* ]] || words+=("$name")
        elif ((COMP_CWORD == 1)); then
            words+=("$name")
        fi
    done <<<"$table"

    if [[ $start == --* ]]; then
        start=${start#--}
        start=--${start//-/_}
    fi
    _lmsuite_offer "$start" "${words[@]}"
    compopt -o default
}

complete -F _lmsuite lm-tokenize lm-shard lm-train lm-eval lm-convert lm-sweep lm-wandb
