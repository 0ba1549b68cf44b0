/* This module recognises the files of tokens that other programs write. lm-shard reads them, and the other programs
 * print the command that converts them. */
#pragma once

#include "common/data/listing.h"
#include "common/formats/table.h"

/* This tells the format of one file, or of Megatron's prefix. It gives LM_HEADERLESS for any file that is nothing else,
 * since such an array has no mark, and LM_NOT_FOREIGN for ours, for llm.c's, and where there is no file. */
lm_foreign_format lm_foreign_format_of(const char *path);

#define LM_IDS_COLUMN "input_ids"
#define LM_MASK_COLUMN "attention_mask"

/* This appends the Parquet and Arrow files for which a folder stands, if any. A DatasetDict with a train split stands
 * for that one. The caller frees the list in any case. */
LM_CHECKED lm_status lm_list_tables(lm_path_list *paths, const char *folder, lm_error *err);

typedef struct {
    int token_bytes;
    bool is_clear;        /* The other width cannot be right. */
    bool has_gpt2_marker; /* GPT-2's end token occurs, and no higher id. */
    bool starts_with_it;
    const char *other_format; /* If the file is no array, this says what it is, and gives the remedy. */
} lm_array_guess;

enum { LM_GPT2_END_TOKEN = 50256 };

/* This judges an array, headerless or NumPy's, by its first MiB. */
LM_CHECKED lm_status lm_guess_array(lm_array_guess *guess, const char *path, lm_error *err);
