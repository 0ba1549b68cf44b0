/* Which arrays a checkpoint's file has, which ranks hold their entries, and how those reach the host and come back. */
#pragma once

#include "train/step/optimizer.h"

/* The most of a tensor that one host buffer holds on its way to or from a file. */
enum { LM_STAGED_BYTES = 8 << 20 };

typedef struct {
    char *name;
    lm_h5_shape shape; /* whole, and with the file's type */
    enum { LM_SAVED_WEIGHT, LM_SAVED_SUPPORT, LM_SAVED_STATE, LM_SAVED_COUNTER } kind;
    int parameter, state; /* indexes: in the model's list, and in that parameter's slot */
} lm_saved_array;

/* The same on all ranks. */
typedef struct {
    lm_checkpoint_part part;
    int unit;
    lm_saved_array *arrays; /* in the file's order */
    int count;
} lm_file_contents;

lm_file_contents lm_contents_of(const lm_optimizer *optimizer, lm_checkpoint_part part, int unit);
void lm_contents_free(lm_file_contents *contents);

/* Of all files' arrays; their headers, the JSON files and the tokenizer come on top. */
int64_t lm_checkpoint_bytes(const lm_optimizer *optimizer);

/* In row-major entries of the whole array. Each entry is on at least one rank. */
lm_interval lm_held_entries(const lm_optimizer *optimizer, const lm_saved_array *array, int rank);

/* Copy entries that this rank holds. `host` has the file's type, and storing overwrites it. */
void lm_fetch_entries(const lm_optimizer *optimizer, void *host, const lm_saved_array *array, lm_interval entries);
void lm_store_entries(lm_optimizer *optimizer, const lm_saved_array *array, lm_interval entries, void *host);
