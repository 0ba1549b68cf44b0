/* The model card is README.md. Its last line has a checksum of the rest, which tells a card that nobody has edited. */
#pragma once

#include "convert/average.h"

#define LM_CARD_FILE "README.md"

/* A checkpoint's card tells of its run. A Hugging Face folder's own card is kept, since it has the licence and the
 * credit. A mean's card lists the inputs. `values` counts the exported parameters. */
LM_CHECKED lm_status lm_card_write(const char *folder, lm_average *inputs, const char *class_name, int64_t values,
                                   lm_dtype dtype, lm_error *err);

/* This tells whether the file is just as lm_card_write left it. */
bool lm_card_is_untouched(const char *path);
