/* The contents of a checkpoint's tensor files say which arrays each has, which ranks have their entries, and how the
 * entries move between the device and the host. No call here is collective. */
#pragma once

#include "train/step/optimizer.h"

/* One host buffer holds at most this much of a tensor on its way to or from a file. */
enum { LM_STAGED_BYTES = 8 << 20 };

typedef struct {
    char *name;
    lm_h5_shape shape; /* This is the unsharded shape, with the file's type. */
    enum { LM_SAVED_WEIGHT, LM_SAVED_BUFFER, LM_SAVED_STATE, LM_SAVED_COUNTER } kind;
    int parameter, state; /* These index the model's parameters, and the states in that parameter's slot. */
} lm_saved_array;

/* All ranks compute the same contents for a file. */
typedef struct {
    lm_checkpoint_part part;
    int unit;
    lm_saved_array *arrays; /* The arrays are in the file's order. */
    int count;
} lm_file_contents;

lm_file_contents lm_contents_of(const lm_optimizer *optimizer, lm_checkpoint_part part, int unit);
void lm_contents_free(lm_file_contents *contents);

/* These count the arrays of one file and of all files. Headers, the JSON files and the tokenizer come on top. */
int64_t lm_contents_bytes(const lm_file_contents *file);
int64_t lm_contents_total_bytes(const lm_optimizer *optimizer);

/* This returns a rank's local shard of the array, in row-major entries. Each entry is on at least one rank. */
lm_interval lm_contents_local_entries(const lm_optimizer *optimizer, const lm_saved_array *array, int rank);

/* This copies entries of this rank's local shard to `host`, in the file's type. */
void lm_contents_fetch(const lm_optimizer *optimizer, void *host, const lm_saved_array *array, lm_interval entries);

/* This finds whether the checkpoint has every one of the optimizer's states, in its shape. Each rank looks at all
 * shapes, not only at its local shards, so that all ranks give one answer. */
LM_CHECKED lm_status lm_contents_match_optimizer(bool *matches, const lm_optimizer *optimizer, const char *folder,
                                                 lm_error *err);
/* This reads the optimizer's state back. A rank opens only the files of which it has a shard. */
LM_CHECKED lm_status lm_contents_load_optimizer(lm_optimizer *optimizer, const char *folder, lm_error *err);
