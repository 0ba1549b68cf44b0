/* In an index, the array "tokenizer" is tokenizer.json compressed with zlib. Its attributes are checksum, json_bytes,
 * hash, vocab_size, and for each special token its id (eos_token_id, -1 for none) and its text (eos_token). */
#pragma once

#include "common/formats/tokenizer_files.h"

/* This compresses the tokenizer, once for all the indexes that it is put in. The first put does it otherwise. */
LM_CHECKED lm_status lm_tokenizer_files_pack(const lm_tokenizer_files *files, lm_error *err);

/* Putting and getting both accept the absence of a tokenizer. One thread at a time may put it. */
LM_CHECKED lm_status lm_tokenizer_files_put(const lm_tokenizer_files *files, lm_h5 *index, lm_error *err);
LM_CHECKED lm_status lm_tokenizer_files_get(lm_tokenizer_files *files, lm_h5 *index, lm_error *err);

/* This gets all but `json`, which takes time to inflate. Without a tokenizer, vocab_size is 0. */
LM_CHECKED lm_status lm_tokenizer_files_get_description(lm_tokenizer_files *files, lm_h5 *index, lm_error *err);
