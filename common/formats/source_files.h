/* This list has the files that some data was made from, and which of their documents the data may hold. It tells
 * whether validation data overlaps the training data. A file is known by a hash of its content, so its path does not
 * matter. */
#pragma once

#include "common/formats/hdf5_file.h"

/* One side of a split has the documents whose indices in some shuffle lie in [first, end). `order` identifies that
 * shuffle. */
typedef struct {
    uint64_t order;
    int64_t first, end;
} lm_split_side;

/* The words are one record for each file, as a dataset's index stores them: the file's hash, 1 if its documents may
 * occur more than once, the number of splits that it has been through, and the side of each. Zeroed means empty. */
typedef struct {
    int64_t *words;
    int64_t count, capacity;
} lm_source_files;

/* This adds a file whose documents are all there, once each. */
void lm_source_files_add(lm_source_files *files, uint64_t hash);

/* This adds the files of `parent`, as they are after taking `side` of it, or all of it if that is NULL, and then
 * repeating its documents if `repeats`. A split does not separate a file that was repeated before, since copies of one
 * document fall on both sides. */
void lm_source_files_inherit(lm_source_files *files, const lm_source_files *parent, const lm_split_side *side,
                             bool repeats);

/* This tells whether both have a file in common that no split has divided between them. */
bool lm_source_files_overlap(const lm_source_files *a, const lm_source_files *b);

LM_CHECKED lm_status lm_source_files_put(const lm_source_files *files, lm_h5 *index, lm_error *err);
/* An index of version 1 gives an empty list. The caller frees it in any case. */
LM_CHECKED lm_status lm_source_files_get(lm_source_files *files, lm_h5 *index, lm_error *err);

void lm_source_files_free(lm_source_files *files);
