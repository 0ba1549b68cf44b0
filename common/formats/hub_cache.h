/* This module finds a hub name, such as t5-base, OWNER/NAME or OWNER/NAME@REVISION, in Hugging Face's local cache. It
 * only reads, and uses no network. */
#pragma once

#include "common/base/paths.h"

typedef enum { LM_HUB_TOKENIZER, LM_HUB_MODEL, LM_HUB_CONFIG } lm_hub_use;

/* This tells whether the text is spelt like a hub name. It asks no file system, so all ranks agree. */
bool lm_hub_is_name(const char *text);

/* This tells whether the text is spelt like a hub name, and is not a path that exists. */
bool lm_hub_is_meant(const char *text);

/* *path becomes the snapshot's folder, or for LM_HUB_CONFIG its config.json. Where the text is a path that exists, or
 * is more likely a mistyped path than a name, *path is that text, and its reader reports what is wrong. A name whose
 * files are not all in the cache is refused with the command that fetches them. */
LM_CHECKED lm_status lm_hub_resolve(lm_path *path, const char *text, lm_hub_use use, lm_error *err);
