/* Backward computes a unit's gradients in fp32, in the unit's `gradients`. These functions move them between that
 * buffer, the gradients that the rank keeps in its local shards, and the bf16 buffer that is sent. Sums are taken in
 * fp32, and whatever goes to bf16 is rounded stochastically, so a term far below bf16's spacing counts on average.
 * On one rank, a matrix's gradient comes a strip at a time, so that the fp32 buffer is small. */
#pragma once

#include "train/sharding/shards.h"

/* The draws of a rounding follow from these two numbers, the seed, and the element's index in its parameter. */
typedef struct {
    int64_t step, micro_batch;
} lm_accumulation;

/* This adds a strip to the kept gradient, which the first term of the first micro-batch overwrites. */
void lm_accumulation_keep_strip(const lm_shards *shards, lm_strip strip, lm_accumulation at);
/* An empty micro-batch gives no strips, so if it is the first, this zeroes the gradients that they would overwrite. */
void lm_accumulation_skip_strips(const lm_shards *shards, const lm_unit *unit, lm_accumulation at);
/* This adds the computed gradients to the kept ones, which the first micro-batch overwrites. */
void lm_accumulation_keep(const lm_shards *shards, const lm_unit *unit, lm_accumulation at);
/* This adds the kept gradients to the computed ones, so that one reduction sends all micro-batches. */
void lm_accumulation_hand_back(const lm_shards *shards, const lm_unit *unit);
/* Under --reduce_dtype bfloat16, this rounds the computed gradients into the buffer that is sent. */
void lm_accumulation_prepare_sending(const lm_shards *shards, const lm_unit *unit, lm_accumulation at);
/* This stores or adds this rank's part of a finished reduction where the optimizer reads it. All ranks round alike. */
void lm_accumulation_receive(const lm_shards *shards, const lm_unit *unit, lm_accumulation at, bool adds);
