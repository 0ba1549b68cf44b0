/* This reads and writes the scaling of RoPE's frequencies, and fills the cos/sin table by which a device applies RoPE.
 */
#pragma once

#include "common/base/json.h"

typedef enum {
    LM_ROPE_DEFAULT,
    LM_ROPE_LINEAR, /* Every frequency is divided by `factor`. */
    LM_ROPE_LLAMA3, /* Slow frequencies are divided by `factor`, fast ones stay, and those between are blended. */
    LM_ROPE_YARN,   /* YaRN does likewise with another blend, and also scales the cosines and sines. */
} lm_rope_type;

/* The members are named after transformers' keys. A zeroed struct scales nothing. */
typedef struct {
    lm_rope_type rope_type;
    double factor;
    int64_t original_max_position_embeddings;
    /* In Llama 3, a pair is slow if it makes fewer than low_freq_factor rotations over the original length, and fast if
     * it makes more than high_freq_factor. YaRN calls these bounds beta_slow and beta_fast. */
    double low_freq_factor, high_freq_factor;
    double beta_slow, beta_fast;
    bool truncate;                                   /* YaRN's blend starts and ends at whole pairs. */
    double attention_factor, mscale, mscale_all_dim; /* Each is NaN if the config does not state it. */
} lm_rope_scaling;

/* transformers 5 nests RoPE's keys under the first of these names, and transformers 4 under the second. */
enum { LM_ROPE_NESTS = 2 };
extern const char *const lm_rope_nests[LM_ROPE_NESTS];

/* This copies the nested keys to the file's top level, and refuses two that disagree. */
LM_CHECKED lm_status lm_rope_flatten_keys(json_t *file, lm_error *err);

/* The file has been flattened. `max_positions` is max_position_embeddings as transformers reads it, or LM_UNSET. What
 * YaRN takes from it is stored in the scaling, so a later change to that key does not change the function. */
LM_CHECKED lm_status lm_rope_read_scaling(lm_rope_scaling *scaling, json_t *file, int64_t max_positions, lm_error *err);

bool lm_rope_reads_key(const lm_rope_scaling *scaling, const char *key);

/* This adds the keys under both nests. */
void lm_rope_write_keys(json_t *file, double theta, const lm_rope_scaling *scaling);

/* The table is [positions, head_dim], with each position's cosines and then its sines. */
void lm_rope_fill_cos_sin(float *table, int64_t positions, int64_t head_dim, double theta,
                          const lm_rope_scaling *scaling);
