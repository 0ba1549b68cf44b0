/* RoPE's frequencies, with the scalings that depend on the config alone. */
#pragma once

#include <stdint.h>

typedef enum {
    LM_ROPE_DEFAULT,
    LM_ROPE_LINEAR, /* every frequency is divided by `factor` */
    LM_ROPE_LLAMA3, /* only the slow ones are */
} lm_rope_type;

/* Zeroed means none. */
typedef struct {
    lm_rope_type rope_type;
    double factor;
    /* Llama 3's. A pair that turns less than low_freq_factor times over the original length is slow, and one that
     * turns more than high_freq_factor times is fast. Those between get a blend. */
    double low_freq_factor, high_freq_factor;
    int64_t original_max_position_embeddings;
} lm_rope_scaling;

/* table[positions, head_dim]: each position's cosines and then its sines, as a device's `rope` takes them. */
void lm_rope_fill_cos_sin(float *table, int64_t positions, int64_t head_dim, double theta,
                          const lm_rope_scaling *scaling);
