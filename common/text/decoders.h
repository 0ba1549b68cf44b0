/* The decoder of a tokenizer.json is a series of steps that each turn a list of texts into another. */
#pragma once

#include "common/text/settings.h"

/* The texts lie end to end. A zeroed list is empty. */
typedef struct {
    lm_text joined;
    int64_t *ends;
    int64_t count, capacity;
} lm_text_list;

/* This makes what was appended to `joined` since the last call a text of the list. */
void lm_text_list_close(lm_text_list *list);
void lm_text_list_free(lm_text_list *list);

typedef struct lm_decoder lm_decoder;

LM_CHECKED lm_status lm_decoder_load(lm_decoder **decoder, json_t *json, lm_error *err);
void lm_decoder_free(lm_decoder *decoder);

/* This turns the tokens' spellings into texts that, joined, are the result. */
LM_CHECKED lm_status lm_decoder_run(lm_text_list *texts, const lm_decoder *decoder, lm_error *err);
