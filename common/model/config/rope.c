/* Every step is rounded to fp32, as in transformers: at long positions that rounding is larger than all of the model's
 * other rounding. */
#include "common/model/config/rope.h"

#include <math.h>

static const float FULL_TURN = 6.28318530717958647692f;

static float scale_frequency(float frequency, const lm_rope_scaling *s) {
    if (s->rope_type == LM_ROPE_DEFAULT) return frequency;
    float slowed = frequency / (float)s->factor;
    if (s->rope_type == LM_ROPE_LINEAR) return slowed;
    float turns = (float)s->original_max_position_embeddings / (FULL_TURN / frequency);
    float fast_share = (turns - (float)s->low_freq_factor) / (float)(s->high_freq_factor - s->low_freq_factor);
    if (fast_share <= 0) return slowed;
    if (fast_share >= 1) return frequency;
    return (1 - fast_share) * frequency / (float)s->factor + fast_share * frequency;
}

/* angle = position * theta^(-2i / head_dim) */
void lm_rope_fill_cos_sin(float *table, int64_t positions, int64_t head_dim, double theta,
                          const lm_rope_scaling *scaling) {
    int64_t half = head_dim / 2;
    for (int64_t i = 0; i < half; i++) {
        float frequency = scale_frequency(1 / powf((float)theta, (float)(2 * i) / (float)head_dim), scaling);
        for (int64_t position = 0; position < positions; position++) {
            float angle = (float)position * frequency;
            table[position * head_dim + i] = cosf(angle);
            table[position * head_dim + half + i] = sinf(angle);
        }
    }
}
