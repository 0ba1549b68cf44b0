/* This module makes the passes over the tokens: from the inputs, through the sorter, into the datasets. */
#pragma once

#include "shard/mix.h"
#include "shard/sorter.h"

typedef struct {
    const char *outputs[LM_SPLITS]; /* Validation's may be NULL. */
    int64_t shard_tokens;
    int token_bytes;
    const lm_sorter_spec *sorter; /* NULL keeps the inputs' order. */
} lm_copy_spec;

/* This publishes the datasets once both are whole and every input has matched its checksum. */
LM_CHECKED lm_status lm_copy_documents(const lm_mix *mix, const lm_copy_spec *spec, lm_error *err);
