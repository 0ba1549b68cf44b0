#include "evaluate/compare/methods.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "evaluate/compare/setting.h"

/* A method keeps these options at every model size. */
static const char *const VARIANTS[] = {"target_modules", "random_subspace", "proj_type",     "proj", "scale_type",
                                       "state_dtype",    "master_weights",  "first_release", NULL};
/* A method keeps these options within one model size. */
static const char *const COSTS[] = {"optimizer",
                                    "peft_model",
                                    "rank",
                                    "opt_rank",
                                    "sp_ratio",
                                    "density",
                                    "max_precond_dim",
                                    "adam8bit_block_size",
                                    "cola_only_lr_act",
                                    "dtype",
                                    "sharding",
                                    "activation_checkpointing",
                                    "per_layer",
                                    "project_early",
                                    "init_from",
                                    "continue_from",
                                    "reset_schedule",
                                    "layout",
                                    "max_length",
                                    "model_config",
                                    "embeddings_dims",
                                    "no_of_heads",
                                    "no_kv_heads",
                                    "no_of_decoder_layers",
                                    "vocab_size",
                                    NULL};
/* These options only divide the work, or follow from the batch and the token budget. */
static const char *const WITHOUT_GRID[] = {"batch_size",
                                           "gradient_accumulation",
                                           "threads",
                                           "device_memory",
                                           "optimizer_batch_memory",
                                           "num_training_steps",
                                           "max_train_tokens",
                                           "max_epochs",
                                           NULL};

static bool is_listed(const char *const *list, const char *key) {
    while (*list && strcmp(*list, key) != 0)
        list++;
    return *list != NULL;
}

void lm_row_split_setting(lm_table_row *row) {
    row->fixed = json_object();
    row->tuned = json_object();
    const char *section, *key;
    json_t *values, *value;
    json_object_foreach(row->first->setting, section, values) {
        bool is_inputs = strcmp(section, LM_INPUTS_SECTION) == 0, is_own = strcmp(section, LM_OPTIONS_SECTION) == 0;
        bool is_model = strcmp(section, LM_MODEL_SECTION) == 0;
        json_object_foreach(values, key, value) {
            bool is_fixed = is_model || is_inputs || is_listed(VARIANTS, key) || is_listed(COSTS, key);
            /* A sweep may give --rank to a method that ignores it. */
            if (is_own && strcmp(key, "rank") == 0 && !(row->rank > 0)) is_fixed = false;
            json_object_set(is_fixed ? row->fixed : row->tuned,
                            is_own || is_inputs ? key : lm_path_of("%s %s", section, key).text, value);
        }
    }
}

json_t *lm_row_setting(const lm_table_row *row, const char *key) {
    json_t *value = json_object_get(row->fixed, key);
    return value ? value : json_object_get(row->tuned, key);
}

lm_path lm_setting_text(const json_t *value) {
    if (!value || json_is_string(value)) return lm_path_of("%s", value ? json_string_value(value) : "");
    char *text = lm_json_text(value, 0);
    lm_path result = lm_path_of("%s", text);
    free(text);
    return result;
}

/* A figure that one row lacks, as those of the first release do, is no difference. */
static bool known_to_differ(double a, double b) {
    return a < b || a > b;
}

static double tokens_per_step(const lm_table_row *row) {
    return lm_number_in(row->first->options, "total_batch_size") * lm_number_in(row->first->options, "max_length");
}

/* A key that ends in `except`, as "source lr" does in "lr", is not compared. */
static bool same_members(json_t *a, json_t *b, const char *except) {
    const char *key;
    json_t *value;
    json_object_foreach(a, key, value) {
        const char *option = strrchr(key, ' ') ? strrchr(key, ' ') + 1 : key;
        const json_t *theirs = json_object_get(b, key);
        if (!theirs || (strcmp(option, except) != 0 && !lm_json_same_value(value, theirs))) return false;
    }
    return json_object_size(a) == json_object_size(b);
}

/* The counts catch what the lists cannot know, such as frozen groups and the options of an added optimizer. */
bool lm_same_method(const lm_table_row *a, const lm_table_row *b) {
    if (strcmp(a->bare_method, b->bare_method) != 0 || a->size != b->size || known_to_differ(a->rank, b->rank) ||
        known_to_differ(a->optimizer_bytes, b->optimizer_bytes) ||
        known_to_differ(a->first->trainable, b->first->trainable))
        return false;
    double ours = tokens_per_step(a), theirs = tokens_per_step(b);
    if (fabs(a->first->last_step * ours - b->first->last_step * theirs) >= fmax(ours, theirs)) return false;
    return same_members(a->fixed, b->fixed, "");
}

bool lm_differ_only_in_lr(const lm_table_row *a, const lm_table_row *b) {
    return lm_same_method(a, b) && same_members(a->tuned, b->tuned, a->lr_option);
}

const char *lm_variant_difference(const lm_table_row *a, const lm_table_row *b) {
    for (const char *const *key = VARIANTS; *key; key++) {
        const json_t *ours = json_object_get(a->fixed, *key), *theirs = json_object_get(b->fixed, *key);
        if (ours && theirs ? !lm_json_same_value(ours, theirs) : ours != theirs) return *key;
    }
    return NULL;
}

bool lm_option_has_grid(const char *key) {
    return !is_listed(WITHOUT_GRID, key) && !strchr(key, ' ');
}
