/* A program that was handed text or another program's tokens as its data says which command makes them usable. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

typedef struct {
    bool is_validation;
    const char *tokenizer;  /* This path gives the tokenizer that the data must have, if one is known. */
    const char *text_field; /* A program that reads text itself names the field here, and gets no advice on text. */
} lm_data_use;

/* `status` and `err` are the result of opening `path`. If that refused data which a command can convert, the message
 * becomes one that ends with the command, quoted for the shell. The status is returned. */
LM_CHECKED lm_status lm_advise_conversion(lm_status status, const char *path, lm_data_use use, lm_error *err);
