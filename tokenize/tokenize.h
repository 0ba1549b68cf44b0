/* lm-tokenize: text to token files. */
#pragma once

#include "common/base/command.h"
#include "common/documents/reading.h"

typedef enum { LM_WIDTH_AUTO, LM_WIDTH_UINT16, LM_WIDTH_UINT32 } lm_token_width;

typedef struct {
    const char *tokenizer, *output, *eos_token, *stdin_name;
    lm_token_width dtype;
    bool specials_as_text, force, divide;
    int64_t threads, task, tasks;
    lm_reading reading;
} lm_tokenize_options;

/* The command line, which fills `options` when it is parsed. Its operands are the inputs. */
lm_command lm_tokenize_command(lm_tokenize_options *options);

LM_CHECKED lm_status lm_tokenize_run(const lm_tokenize_options *options, const char *const *operands, int count,
                                     lm_error *err);
