# shellcheck shell=bash
# Sourced by common.sh: where the raw text, the token files and the datasets lie in DATA, and which of them are done.

readonly HUB_PART='[[:alnum:]_][-[:alnum:]_.]*'

# is_hub_name TEXT: the programs look for such a name in Hugging Face's cache, unless it is a path that exists.
is_hub_name() {
    [[ ! -e $1 && $1 =~ ^($HUB_PART/)?$HUB_PART(@[-[:alnum:]_./]+)?$ ]]
}

# Sets RAW, the folder of the raw text, and for a DATASET also `repository`, `revision`, `hub_folder`, which is the
# pattern's part before any wildcard, and `raw_pattern`. A file below hub_folder has -- for each / in its name in RAW.
locate_raw_text() {
    local pattern fixed
    RAW=$DATA/c4
    [[ -n $DATASET ]] || return 0
    DATASET=${DATASET#hf://datasets/}
    [[ $DATASET =~ ^($HUB_PART/$HUB_PART)(@($HUB_PART))?/(.*[^/])$ && ! $DATASET =~ /\.\.?/|//|[[:cntrl:]] ]] ||
        refuse "the site file's DATASET: '$DATASET' is not OWNER/NAME/PATTERN, as in" \
            "'HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet'"
    [[ $DATASET =~ ^([^@/]+/[^@/]+)@?([^/]*)/(.*) ]]
    repository=${BASH_REMATCH[1]} revision=${BASH_REMATCH[2]} pattern=${BASH_REMATCH[3]//\*\*\//*}
    fixed=/${pattern%%[*?[]*}
    hub_folder=${fixed%/*} raw_pattern=${pattern:${#hub_folder}}
    RAW=$DATA/${repository/\//--}${revision:+@$revision}$hub_folder
    raw_pattern=${raw_pattern//\//--} revision=${revision:-main}
}

# list_raw_files [SPLIT]: sets `raw_files`, in the same order under every locale. Both splits of a DATASET come from all
# of its files.
list_raw_files() {
    local LC_ALL=C IFS='' file found
    if [[ -n $DATASET ]]; then
        # shellcheck disable=SC2206 # The pattern is to be expanded, and an empty IFS keeps it one word.
        found=("$RAW"/$raw_pattern)
    elif (($# > 0)); then
        found=("$RAW/c4-$1".*.json.gz)
    else
        found=("$RAW"/c4-{train,validation}.*.json.gz)
    fi
    raw_files=()
    for file in "${found[@]}"; do
        [[ ! -f $file || $file == *.partial ]] || raw_files+=("$file")
    done
}

# download.sh notes a DATASET in DATA/downloaded, with the number of files that match on the hub. Files that another
# pattern brought may be only some of this one's.
is_downloaded() {
    local split
    [[ ! -e $DATA/downloading && ($TOKENIZER != "$DATA/t5-base" || -e $TOKENIZER/tokenizer.json) ]] || return
    [[ -z $DATASET || ! -e $DATA/downloaded ]] || grep -qxF "dataset: $DATASET" "$DATA/downloaded" || return
    for split in train validation; do
        list_raw_files $split
        ((${#raw_files[@]} > 0)) || return
    done
}

# lm-tokenize's own message has the command that fetches a hub name.
require_cached_tokenizer() {
    local message
    [[ $TOKENIZER != bytes && $TOKENIZER != "$DATA/t5-base" ]] && is_hub_name "$TOKENIZER" || return 0
    message=$(lm-tokenize encode --tokenizer "$TOKENIZER" a 2>&1 >/dev/null) ||
        refuse "the site file's TOKENIZER: ${message##*error: }"
}

# Prints what tells one tokenizer from another. A hub name stands for itself, so its runs outlast the cache.
describe_tokenizer() {
    local file has_files=''
    if [[ -f $TOKENIZER ]]; then
        cat "$TOKENIZER"
    elif [[ -f $TOKENIZER/tokenizer.json ]]; then
        cat "$TOKENIZER/tokenizer.json"
    elif [[ -d $TOKENIZER ]]; then
        for file in "$TOKENIZER"/{{tokenizer,spiece}.model,merges.txt,{vocab,added_tokens,tokenizer_config}.json}; do
            [[ ! -f $file ]] || { cat "$file" && has_files=yes; }
        done
        [[ -n $has_files ]]
    else
        is_hub_name "$TOKENIZER" && echo "$TOKENIZER"
    fi
}

# Sets TOKENS. Each tokenizer and each DATASET has its own folder, so that a change never meets old token files.
find_token_folder() {
    local id
    is_downloaded || refuse "$RAW or the tokenizer is not complete; run $(quoted "$LMSUITE_SLURM/download.sh")"
    id=$(describe_tokenizer | sha256sum) || refuse "$TOKENIZER: holds no tokenizer; correct TOKENIZER in the site file"
    [[ $TOKENIZER != bytes ]] || id=bytes
    [[ -z $DATASET && $TEXT_FIELD == text ]] || id=$(sha256sum <<<"$id ${RAW#"$DATA"} $TEXT_FIELD")
    TOKENS=$DATA/tokens-${id:0:8}
}

# is_tokenized RAW_FILE: sets `token_file`. lm-tokenize drops a suffix of compression, and then one of a format.
is_tokenized() {
    local name=${1##*/} suffixes
    for suffixes in 'gz|gzip|zst|zstd' 'json|jsonl|ndjson|txt|text|csv|tsv|parquet|arrows?|feather'; do
        [[ ! ${name,,} =~ .\.($suffixes)$ ]] || name=${name%.*}
    done
    token_file=$TOKENS/$name.bin
    [[ -e $token_file && -e ${token_file%.bin}.h5 && ! $1 -nt $token_file ]]
}

# dataset_sources SPLIT: prints what the split's dataset would be made from.
dataset_sources() {
    list_raw_files "$1"
    echo "${TOKENS##*/}"
    [[ -z $DATASET ]] || echo "dataset: $DATASET"
    (cd "$RAW" && stat -L -c '%n %s' -- "${raw_files[@]##*/}")
}

# is_sharded SPLIT: a dataset is never replaced unasked, since its runs could not resume.
is_sharded() {
    [[ -e $DATA/$1.h5 ]] || return
    [[ -e $DATA/$1.sources ]] || return 0
    dataset_sources "$1" | cmp -s - <(grep -v '^options: ' "$DATA/$1.sources") ||
        refuse "$DATA/$1.h5: was made from other files or another tokenizer; remove it and $1-*.bin once its runs" \
            "have ended, or set another DATA"
}

# This holds also once the raw text is gone, so no run trains on an earlier DATASET unnoticed.
require_same_dataset() {
    local made_from
    [[ -e $DATA/train.h5 && -e $DATA/train.sources ]] || return 0
    made_from=$(sed -n 's/^dataset: //p' "$DATA/train.sources")
    [[ $made_from == "$DATASET" ]] ||
        refuse "$DATA/train.h5: was made from ${made_from:-C4}, not ${DATASET:-C4}; set another DATA for each DATASET"
}

require_run_data() {
    [[ -n ${uses_site_data:-} ]] || return 0
    require_same_dataset
    [[ -e $DATA/train.h5 && -e $DATA/validation.h5 ]] ||
        refuse "$DATA has no train.h5 and validation.h5 yet; run $(quoted "$LMSUITE_SLURM/pipeline.sh"), which" \
            "downloads and prepares ${DATASET:-C4} and then trains, or give --data_path"
}
