/* This module tells what the name of an input says of it. The content decides wherever it can. */
#pragma once

#include "common/base/files.h"

/* LM_NAMED_TABLE is CSV and the like, and LM_NAMED_ROWS is Parquet or Arrow. */
typedef enum { LM_NAMED_OTHER, LM_NAMED_JSON, LM_NAMED_TEXT, LM_NAMED_TABLE, LM_NAMED_ROWS } lm_named_kind;

lm_named_kind lm_kind_by_name(const char *path);

/* This returns "x" for "dir/x.json.gz". Only the suffixes of compressions and of these kinds are dropped. */
lm_path lm_bare_name(const char *path);

/* This recognises what lies beside the data in a downloaded or cloned folder: a README, a script, checksums, a partial
 * download. */
bool lm_is_stray_name(const char *name);
