/* All hashes of files are 64-bit XXH3. Indexes store them, so the formulas are part of the formats. */
#pragma once

#include <xxhash.h>

#include "common/base/files.h"
#include "common/base/json.h"

/* This starts a checksum that is taken piece by piece. The caller releases it with XXH3_freeState. */
XXH3_state_t *lm_checksum_start(void);

/* This computes the XXH3 of `bytes` bytes from `offset`. */
LM_CHECKED lm_status lm_file_checksum(uint64_t *checksum, const lm_input *in, int64_t offset, int64_t bytes,
                                      lm_error *err);
LM_CHECKED lm_status lm_whole_file_checksum(uint64_t *checksum, const char *path, lm_error *err);

/* The hash starts from h = the size, and takes h = XXH3(block, seed h) over `blocks` >= 2 evenly spaced blocks of 4
 * KiB, the first at the start of the file and the last at its end. A shorter file is its own block. */
LM_CHECKED lm_status lm_file_sample_hash(uint64_t *hash, const lm_input *in, int blocks, lm_error *err);

/* The fingerprint is the sample hash of the two ends. It tells files apart in two reads, but sees no damage in
 * between. */
LM_CHECKED lm_status lm_file_fingerprint(uint64_t *fingerprint, const lm_input *in, lm_error *err);

/* This checksum of a JSON value is the same for any spacing, key order and spelling of strings and numbers. */
uint64_t lm_json_checksum(json_t *root);
