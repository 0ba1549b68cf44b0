#include "common/model/config/rope.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "common/model/config/config_keys.h"
#include "kernels/tensor.h"

const char *const lm_rope_nests[] = {"rope_parameters", "rope_scaling"};

static const char *const type_names[] = {"default", "linear", "llama3", "yarn", NULL};
static const char *const keys_of_type[] = {
    [LM_ROPE_DEFAULT] = "",
    [LM_ROPE_LINEAR] = "factor",
    [LM_ROPE_LLAMA3] = "factor low_freq_factor high_freq_factor original_max_position_embeddings",
    [LM_ROPE_YARN] =
        "factor original_max_position_embeddings beta_fast beta_slow truncate attention_factor mscale mscale_all_dim",
};

#define KEY(field, type) LM_OPTION(lm_rope_scaling, field, type)

static const lm_option keys[] = {
    {KEY(factor, LM_OPT_REAL), .min = 1, .max = 1e9, .required = true},
    {KEY(low_freq_factor, LM_OPT_REAL), .min = 1e-9, .max = 1e9, .required = true},
    {KEY(high_freq_factor, LM_OPT_REAL), .min = 1e-9, .max = 1e9, .required = true},
    {KEY(original_max_position_embeddings, LM_OPT_COUNT), .min = 1, .required = true},
    {KEY(beta_fast, LM_OPT_REAL), "32", .min = 1e-9, .max = 1e9},
    {KEY(beta_slow, LM_OPT_REAL), "1", .min = 1e-9, .max = 1e9},
    {KEY(truncate, LM_OPT_SWITCH), "true"},
    {KEY(attention_factor, LM_OPT_REAL), .min = 1e-9, .max = 1e9},
    {KEY(mscale, LM_OPT_REAL), .max = 1e9},
    {KEY(mscale_all_dim, LM_OPT_REAL), .max = 1e9},
};

bool lm_rope_reads_key(const lm_rope_scaling *scaling, const char *key) {
    return lm_is_listed(keys_of_type[scaling->rope_type], key);
}

lm_status lm_rope_flatten_keys(json_t *file, lm_error *err) {
    for (int i = 0; i < LM_ROPE_NESTS; i++) {
        const char *nest_name = lm_rope_nests[i], *key;
        json_t *nest = lm_config_member(file, nest_name), *value;
        if (nest && !json_is_object(nest)) return lm_refuse(err, "%s: must be an object or null", nest_name);
        json_object_foreach(nest, key, value) {
            const char *name = strcmp(key, "type") == 0 ? "rope_type" : key;
            if (strcmp(name, nest_name) == 0 || json_is_null(value)) continue;
            if (lm_config_member(file, name) && !lm_json_same_value(lm_config_member(file, name), value))
                return lm_refuse(err, "%s and %s.%s disagree; keep one of them", name, nest_name, key);
            json_object_set(file, name, value);
        }
    }
    return LM_OK;
}

static bool is_stated_as_null(const json_t *file, const char *key) {
    for (int i = 0; i < LM_ROPE_NESTS && !lm_config_member(file, key); i++)
        if (json_is_null(json_object_get(json_object_get(file, lm_rope_nests[i]), key))) return true;
    return false;
}

/* This writes into the file what transformers makes of an absent original length, a null and a beta of 0. */
static void add_yarn_fallbacks(json_t *file, int64_t max_positions) {
    static const char ORIGINAL[] = "original_max_position_embeddings", *const betas[] = {"beta_fast", "beta_slow"};
    if (max_positions != LM_UNSET && !lm_config_member(file, ORIGINAL))
        json_object_set_new(file, ORIGINAL, json_integer(max_positions));
    double original = json_number_value(json_object_get(file, ORIGINAL));
    if (max_positions != LM_UNSET && original > 0 && is_stated_as_null(file, "factor"))
        json_object_set_new(file, "factor", json_real((double)max_positions / original));
    if (is_stated_as_null(file, "truncate")) json_object_set_new(file, "truncate", json_false());
    for (int i = 0; i < LM_COUNT_OF(betas); i++) {
        const json_t *beta = json_object_get(file, betas[i]);
        if (json_is_number(beta) && json_number_value(beta) == 0) json_object_del(file, betas[i]);
    }
}

lm_status lm_rope_read_scaling(lm_rope_scaling *scaling, json_t *file, int64_t max_positions, lm_error *err) {
    int type;
    LM_TRY(lm_config_read_name(&type, file, "rope_type", type_names, err));
    scaling->rope_type = (lm_rope_type)type;
    if (type == LM_ROPE_YARN) add_yarn_fallbacks(file, max_positions);
    for (const lm_option *key = keys; key < keys + LM_COUNT_OF(keys); key++)
        if (lm_rope_reads_key(scaling, key->name)) LM_TRY(lm_config_read_key(scaling, key, file, err));

    const json_t *factor = lm_config_member(file, "factor");
    if (type == LM_ROPE_DEFAULT && factor && json_number_value(factor) != 1)
        return lm_refuse(err, "factor: %g scales nothing without a rope_type; add one, or remove it",
                         json_number_value(factor));
    if (type == LM_ROPE_LLAMA3 && scaling->high_freq_factor <= scaling->low_freq_factor)
        return lm_refuse(err, "high_freq_factor: is not above low_freq_factor; use the model's own values");
    if (type == LM_ROPE_YARN && scaling->beta_fast < scaling->beta_slow)
        return lm_refuse(err, "beta_fast: is below beta_slow; use the model's own values");
    return LM_OK;
}

void lm_rope_write_keys(json_t *file, double theta, const lm_rope_scaling *scaling) {
    json_t *rope = json_pack("{s:s}", "rope_type", type_names[scaling->rope_type]);
    for (const lm_option *key = keys; key < keys + LM_COUNT_OF(keys); key++) {
        json_t *value = lm_option_json(key, scaling);
        if (lm_rope_reads_key(scaling, key->name) && !json_is_null(value)) json_object_set(rope, key->name, value);
        json_decref(value);
    }
    if (scaling->rope_type != LM_ROPE_DEFAULT) json_object_set_new(file, "rope_scaling", json_copy(rope));
    json_object_set_new(rope, "rope_theta", json_real(theta));
    json_object_set_new(file, "rope_parameters", rope);
}

/* The frequencies below are rounded to fp32 at every step where transformers rounds them, because at long positions
 * that rounding is larger than all of the model's other rounding. */

static float llama3_frequency(float frequency, const lm_rope_scaling *s) {
    float rotations = (float)s->original_max_position_embeddings / ((float)(2 * M_PI) / frequency);
    float fast_share = (rotations - (float)s->low_freq_factor) / (float)(s->high_freq_factor - s->low_freq_factor);
    if (fast_share <= 0) return frequency / (float)s->factor;
    if (fast_share >= 1) return frequency;
    return (1 - fast_share) * frequency / (float)s->factor + fast_share * frequency;
}

/* The result is the fractional index of the pair that makes so many rotations over the original length. */
static double yarn_pair_index(double rotations, int64_t head_dim, double theta, const lm_rope_scaling *s) {
    return (double)head_dim * log((double)s->original_max_position_embeddings / (rotations * 2 * M_PI)) /
           (2 * log(theta));
}

/* YaRN blends linearly in the pair's index (Peng et al. 2023, "NTK-by-parts"). */
static float yarn_fast_share(int64_t pair, int64_t head_dim, double theta, const lm_rope_scaling *s) {
    double low = yarn_pair_index(s->beta_fast, head_dim, theta, s);
    double high = yarn_pair_index(s->beta_slow, head_dim, theta, s);
    low = fmax(s->truncate ? floor(low) : low, 0);
    high = fmin(s->truncate ? ceil(high) : high, (double)(head_dim - 1));
    if (low == high) high += 0.001;
    return 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
}

/* Without scaling, the frequency is theta^(-2 pair / head_dim). */
static float pair_frequency(int64_t pair, int64_t head_dim, double theta, const lm_rope_scaling *s) {
    float period = powf((float)theta, (float)(2 * pair) / (float)head_dim), frequency = 1 / period;
    if (s->rope_type == LM_ROPE_DEFAULT) return frequency;
    if (s->rope_type == LM_ROPE_LINEAR) return frequency / (float)s->factor;
    if (s->rope_type == LM_ROPE_LLAMA3) return llama3_frequency(frequency, s);
    float fast_share = yarn_fast_share(pair, head_dim, theta, s);
    return 1 / ((float)s->factor * period) * (1 - fast_share) + frequency * fast_share;
}

/* Queries and keys are both multiplied by this, so the attention scores are multiplied by its square. */
static double attention_factor(const lm_rope_scaling *s) {
    if (s->rope_type != LM_ROPE_YARN) return 1;
    if (!isnan(s->attention_factor)) return s->attention_factor;
    double growth = 0.1 * log(s->factor);
    return s->mscale > 0 && s->mscale_all_dim > 0 ? (1 + s->mscale * growth) / (1 + s->mscale_all_dim * growth)
                                                  : 1 + growth;
}

void lm_rope_fill_cos_sin(float *table, int64_t positions, int64_t head_dim, double theta,
                          const lm_rope_scaling *scaling) {
    int64_t pairs = head_dim / 2;
    float amplitude = (float)attention_factor(scaling);
    for (int64_t pair = 0; pair < pairs; pair++) {
        float frequency = pair_frequency(pair, head_dim, theta, scaling);
        for (int64_t position = 0; position < positions; position++) {
            float angle = (float)position * frequency;
            table[position * head_dim + pair] = amplitude * cosf(angle);
            table[position * head_dim + pairs + pair] = amplitude * sinf(angle);
        }
    }
}
