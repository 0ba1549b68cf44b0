/* This module reads the file that SentencePiece trains: a ModelProto in the wire format of Protocol Buffers. */
#pragma once

#include "common/base/buffers.h"

enum { LM_MAX_SENTENCEPIECE_BYTES = 64 << 20, LM_MAX_PIECES = 1 << 20, LM_MAX_PIECE_BYTES = 1024 };

/* These numbers are those of sentencepiece_model.proto. */
enum { LM_PIECE_CONTROL = 3, LM_PIECE_USER_DEFINED = 4 };
enum { LM_SENTENCEPIECE_UNIGRAM = 1, LM_SENTENCEPIECE_BPE = 2 };

typedef struct {
    lm_span text; /* It is not empty. Whether it is UTF-8 is not checked. */
    float score;  /* It is finite. */
    int32_t type;
} lm_sentencepiece;

typedef struct {
    int32_t id; /* It is negative if the model has no such piece. */
    lm_span text;
} lm_sentencepiece_role;

/* The spans point into the file's bytes. A piece's id is its index. */
typedef struct {
    lm_sentencepiece *pieces;
    int64_t count, capacity;
    int32_t type;
    bool byte_fallback, add_dummy_prefix;
    lm_sentencepiece_role unk, bos, eos;
    lm_span character_map;
} lm_sentencepiece_model;

/* `path` names the file in messages. The caller frees model->pieces, also after a failure. */
LM_CHECKED lm_status lm_sentencepiece_model_parse(lm_sentencepiece_model *model, lm_span file, const char *path,
                                                  lm_error *err);
