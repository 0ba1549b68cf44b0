/* This module saves a learnt byte-level BPE as a tokenizer.json. Its ids are laid out as Hugging Face's trainer lays
 * them out: the special tokens, the 256 bytes in the order of their spellings, and a token for each merge. */
#pragma once

#include "common/base/json.h"
#include "tokenize/commands/merge_learner.h"

/* This gives each byte its token among the 256. */
void lm_order_bytes(uint8_t token_of_byte[LM_BYTE_TOKENS]);

/* This refuses a folder that has a tokenizer's file which lm_bpe_file_save did not write, or which was edited since. */
LM_CHECKED lm_status lm_bpe_file_check_replaceable(const char *folder, lm_error *err);

/* `specials` is a list of strings, one of which is `eos_token`. A different tokenizer that was trained into the folder
 * before is moved aside. */
LM_CHECKED lm_status lm_bpe_file_save(const char *folder, const lm_learnt_merges *learnt, const json_t *specials,
                                      const char *eos_token, lm_error *err);
