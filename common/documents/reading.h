/* This module has the options that decide which documents an input holds, and reads them on the calling thread. */
#pragma once

#include "common/base/buffers.h"
#include "common/base/option.h"

/* LM_FORM_ROWS is Parquet or Arrow. It is known by content, and is no choice of --format. */
typedef enum { LM_FORM_AUTO, LM_FORM_JSON_LINES, LM_FORM_JSON_ARRAY, LM_FORM_TEXT, LM_FORM_ROWS } lm_input_form;
typedef enum { LM_SPLIT_LINE, LM_SPLIT_PARAGRAPH, LM_SPLIT_FILE } lm_text_split;

typedef struct {
    lm_input_form format;
    const char *text_field;
    lm_text_split split;
    const char *separator; /* If it is not NULL, it overrules `split`. */
    bool skip_bad, strict;
    /* The caller has no --format, refuses LM_FORM_TEXT in its own words, and gets a table's rows as JSON objects. */
    bool wants_json;
} lm_reading;

extern const lm_option lm_reading_options[];

/* `text` is valid UTF-8, has LM_TEXT_SLACK after it, and lives for the call. LM_BAD_INPUT makes the record a bad one;
 * the message need not name a location. */
typedef lm_status lm_document_use(void *context, lm_span text, lm_error *err);

/* The operands are files, folders, pipes or "-". `use` may end the reading early, and well, with LM_STOPPED.
 * What was skipped or replaced is logged. */
LM_CHECKED lm_status lm_read_documents(const char *const *operands, int count, const lm_reading *reading,
                                       lm_document_use *use, void *context, lm_error *err);
