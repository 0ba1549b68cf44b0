/* This module makes the tokenizer.json that transformers 5 builds from vocab.json and merges.txt, or from a
 * SentencePiece model. */
#pragma once

#include "common/base/paths.h"
#include "common/formats/tokenizer_folder.h"

/* This gives the file that a folder's tokenizer is read from. tokenizer.json comes first, and the result is empty if
 * the folder has none. */
lm_path lm_tokenizer_file_in(const char *folder);

/* This tells whether the file is a SentencePiece model, or one of vocab.json and merges.txt. */
bool lm_tokenizer_needs_conversion(const char *path);

/* `folder` holds the files beside `path`, all of which the text reflects. Its `default_tokens` are set. The caller
 * frees *json. */
LM_CHECKED lm_status lm_tokenizer_convert(char **json, lm_tokenizer_folder *folder, const char *path, lm_error *err);
