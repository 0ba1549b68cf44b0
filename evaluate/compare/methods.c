#include "evaluate/compare/methods.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "evaluate/compare/setting.h"

/* clang-format off */
/* A method keeps these options at every model size. */
static const char *const VARIANTS[] = {
    "target_modules", "random_subspace", "proj_type", "proj", "scale_type", "state_dtype", "master_weights",
    "grad_dtype", "reduce_dtype", "first_release", NULL};
/* A method keeps these options within one model size. */
static const char *const COSTS[] = {
    "optimizer", "peft_model", "rank", "opt_rank", "sp_ratio", "density", "max_precond_dim", "adam8bit_block_size",
    "cola_only_lr_act", "dtype", "sharding", "shard_group_size", "activation_checkpointing", "per_layer", "project_early", "init_from",
    "continue_from", "reset_schedule", "layout", "max_length", NULL};
/* These options only divide the work, or follow from the batch and the token budget. */
static const char *const WITHOUT_GRID[] = {
    "batch_size", "gradient_accumulation", "threads", "device_memory", "optimizer_batch_memory", "num_training_steps",
    "max_train_tokens", "max_epochs", NULL};
/* clang-format on */

static bool is_listed(const char *const *list, const char *key) {
    while (*list && strcmp(*list, key) != 0)
        list++;
    return *list != NULL;
}

static bool is_fixed(const lm_table_row *row, const char *section, const char *key) {
    if (strcmp(section, LM_MODEL_SECTION) == 0 || strcmp(section, LM_INPUTS_SECTION) == 0) return true;
    /* A sweep may give --rank to a method that ignores it. */
    if (strcmp(key, "rank") == 0 && strcmp(section, LM_OPTIONS_SECTION) == 0) return row->rank > 0;
    return is_listed(VARIANTS, key) || is_listed(COSTS, key) || lm_is_model_flag(key);
}

/* A series may vary the learning rate of the runs that it continues too. */
static void add_section(lm_table_row *row, json_t *without_lr, const char *section, json_t *values) {
    bool is_own = strcmp(section, LM_OPTIONS_SECTION) == 0, is_bare = is_own || strcmp(section, LM_INPUTS_SECTION) == 0;
    const char *key;
    json_t *value;
    json_object_foreach(values, key, value) {
        if (is_own && row->model && lm_is_model_flag(key)) continue;
        char *name = lm_format("%s%s%s", is_bare ? "" : section, is_bare ? "" : " ", key);
        bool fixed = is_fixed(row, section, key);
        json_object_set(fixed ? row->fixed : row->tuned, name, value);
        if (!fixed && strcmp(key, row->lr_option) != 0) json_object_set(without_lr, name, value);
        free(name);
    }
}

void lm_row_split_setting(lm_table_row *row) {
    row->fixed = json_object();
    row->tuned = json_object();
    json_t *without_lr = json_object(), *values;
    const char *section;
    if (!row->first->model) add_section(row, without_lr, LM_MODEL_SECTION, row->model);
    json_object_foreach(row->first->setting, section, values) add_section(row, without_lr, section, values);
    row->fixed_hash = lm_json_checksum(row->fixed);
    row->hash_without_lr = lm_json_checksum(without_lr);
    json_decref(without_lr);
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

/* The counts catch what the lists cannot know, such as frozen groups and the options of an added optimizer. */
bool lm_same_method(const lm_table_row *a, const lm_table_row *b) {
    if (a->fixed_hash != b->fixed_hash || a->size != b->size ||
        known_to_differ(a->optimizer_bytes, b->optimizer_bytes) ||
        known_to_differ(a->first->trainable, b->first->trainable))
        return false;
    double ours = tokens_per_step(a), theirs = tokens_per_step(b);
    return !(fabs(a->first->last_step * ours - b->first->last_step * theirs) >= fmax(ours, theirs));
}

bool lm_differ_only_in_lr(const lm_table_row *a, const lm_table_row *b) {
    return a->hash_without_lr == b->hash_without_lr && lm_same_method(a, b);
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
