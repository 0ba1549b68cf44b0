#include "common/documents/file_names.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#include "common/base/memory.h"

static const char *const COMPRESSED[] = {".gz", ".gzip", ".zst", ".zstd"};

static const struct {
    const char *suffix;
    lm_named_kind kind;
} KINDS[] = {
    {".json", LM_NAMED_JSON},  {".jsonl", LM_NAMED_JSON},  {".ndjson", LM_NAMED_JSON},  {".txt", LM_NAMED_TEXT},
    {".text", LM_NAMED_TEXT},  {".csv", LM_NAMED_TABLE},   {".tsv", LM_NAMED_TABLE},    {".parquet", LM_NAMED_ROWS},
    {".arrow", LM_NAMED_ROWS}, {".arrows", LM_NAMED_ROWS}, {".feather", LM_NAMED_ROWS},
};

/* These names may have one suffix or none. */
static const char *const STRAY_STEMS[] = {
    "readme",        "license",      "licence",      "copying",  "notice",    "citation", "changelog",
    "dataset_infos", "dataset_info", "dataset_dict", "manifest", "checksums", "md5sums",  "sha256sums",
};

static const char *const STRAY_PATTERNS[] = {
    "state.json",
    "_success",
    "_metadata",
    "_common_metadata",
    "cache-*.arrow",
    "index.html",
    "slurm-*.out",
    "*~",
    "*.py",
    "*.pyc",
    "*.sh",
    "*.ipynb",
    "*.yaml",
    "*.yml",
    "*.toml",
    "*.ini",
    "*.lock",
    "*.log",
    "*.md5",
    "*.sha1",
    "*.sha256",
    "*.crc",
    "*.png",
    "*.jpg",
    "*.jpeg",
    "*.gif",
    "*.svg",
    "*.part",
    "*.incomplete",
    "*.crdownload",
    "*.tmp",
    "*.bak",
    "*.bin",
    "*.h5",
    "*.partial-[0-9]*",
    "*.replaced-[0-9]*", /* These last four are our own outputs. */
};

static bool drop_suffix(lm_path *name, const char *suffix) {
    char *dot = strrchr(name->text, '.');
    bool there = dot && dot > name->text && strcasecmp(dot, suffix) == 0;
    if (there) *dot = '\0';
    return there;
}

static lm_named_kind drop_suffixes(lm_path *name) {
    for (int i = 0; i < LM_COUNT_OF(COMPRESSED); i++)
        drop_suffix(name, COMPRESSED[i]);
    for (int i = 0; i < LM_COUNT_OF(KINDS); i++)
        if (drop_suffix(name, KINDS[i].suffix)) return KINDS[i].kind;
    return LM_NAMED_OTHER;
}

lm_named_kind lm_kind_by_name(const char *path) {
    lm_path name = lm_path_name(path);
    return drop_suffixes(&name);
}

lm_path lm_bare_name(const char *path) {
    lm_path name = lm_path_name(path);
    drop_suffixes(&name);
    return name;
}

bool lm_is_stray_name(const char *name) {
    lm_path stem = lm_path_stem(name);
    for (int i = 0; i < LM_COUNT_OF(STRAY_STEMS); i++)
        if (strcasecmp(stem.text, STRAY_STEMS[i]) == 0) return true;
    for (int i = 0; i < LM_COUNT_OF(STRAY_PATTERNS); i++)
        if (fnmatch(STRAY_PATTERNS[i], name, FNM_CASEFOLD) == 0) return true;
    return false;
}
