#include "evaluate/compare/record.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "common/formats/save_dir.h"
#include "common/model/config/config.h"

double lm_number_in(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

const char *lm_text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

lm_path lm_json_key(json_t *value) {
    return lm_path_of("%016" PRIx64, lm_json_checksum(value));
}

static double ranks_at(const lm_record *r, int64_t step) {
    const json_t *history = json_object_get(r->settings, LM_HARDWARE_KEY);
    for (size_t i = json_array_size(history); i-- > 0;)
        if (lm_number_in(json_array_get(history, i), "from_update") <= (double)step)
            return lm_number_in(json_array_get(history, i), "ranks");
    return NAN;
}

/* A step took its tokens over its throughput. A continued run's first line counts the other run's tokens too, so
 * it is given an average step's. */
static bool take_step(lm_record *r, json_t *line, int64_t step) {
    double tokens = lm_number_in(line, "tokens_seen");
    if (step <= r->step || !(tokens >= 0)) return false;
    double own = r->step > 0 ? tokens - r->tokens : tokens / (double)step;
    double seconds = own / lm_number_in(line, "throughput_tokens");
    if (isfinite(seconds) && seconds > 0) {
        r->timed_tokens += own;
        r->seconds += seconds;
        r->device_seconds += seconds * ranks_at(r, step);
    }
    if (r->step == 0) r->first_step = step;
    r->step = step;
    r->tokens = tokens;
    r->peak_memory = fmax(r->peak_memory, lm_number_in(line, "max_memory"));
    return true;
}

bool lm_record_evaluation_in(const lm_record *r, json_t *line, int64_t step, lm_evaluation *found) {
    static const char *const keys[] = {LM_PERPLEXITY_KEY, LM_EVAL_TOKENS_KEY, LM_VAL_DATA_HASH_KEY,
                                       LM_LEGACY_PERPLEXITY_KEY};
    json_t *as_first = json_copy(line);
    for (int i = 0; i < LM_COUNT_OF(keys); i++) {
        json_t *value = json_object_get(line, lm_key_of_set(keys[i], r->val_set).text);
        if (json_object_set(as_first, keys[i], value) != 0) json_object_del(as_first, keys[i]);
    }
    bool has_score = lm_evaluation_in_line(found, as_first, step, r->settings);
    json_decref(as_first);
    return has_score;
}

static bool take_metrics(void *record, json_t *line, int64_t step) {
    lm_record *r = record;
    lm_outcome_add_line(&r->outcome, line, step);
    if (!json_object_get(line, LM_PERPLEXITY_KEY)) return take_step(r, line, step);
    if (!json_object_get(line, lm_key_of_set(LM_PERPLEXITY_KEY, r->val_set).text)) return true;
    lm_timed_evaluation found = {.tokens = r->step > 0 || step == 0 ? r->tokens : NAN, .seconds = r->seconds};
    if (!lm_record_evaluation_in(r, line, step, &found.evaluation)) return false;
    r->evaluations = lm_grow(r->evaluations, &r->evaluation_capacity, r->evaluation_count + 1, sizeof found);
    r->evaluations[r->evaluation_count++] = found;
    return true;
}

const lm_evaluation *lm_last_evaluation(const lm_record *r) {
    return r->evaluation_count > 0 ? &r->evaluations[r->evaluation_count - 1].evaluation : NULL;
}

const lm_evaluation *lm_evaluation_at(const lm_record *r, double step) {
    for (int64_t i = r->evaluation_count - 1; i >= 0 && (double)r->evaluations[i].evaluation.step >= step; i--)
        if ((double)r->evaluations[i].evaluation.step == step) return &r->evaluations[i].evaluation;
    return NULL;
}

lm_validation lm_record_validation(const lm_record *r) {
    return r->evaluation_count > 0 ? lm_last_evaluation(r)->validation : lm_planned_validation(r->settings);
}

/* One curve through scores of different data would show a change of data as a change of the model. */
static void keep_comparable_evaluations(lm_record *r) {
    lm_validation last = lm_record_validation(r);
    int64_t kept = 0;
    for (int64_t i = 0; i < r->evaluation_count; i++) {
        lm_timed_evaluation at = r->evaluations[i];
        if (lm_same_validation(&at.evaluation.validation, &last)) {
            r->evaluations[kept++] = at;
        } else {
            r->last_other = at.evaluation;
        }
    }
    /* The first release kept only its last job's hash, which cannot be that of a score that differs. */
    if (!r->last_other.is_labelled && r->evaluation_count > 0 && !lm_last_evaluation(r)->is_labelled)
        r->last_other.validation.data_hash[0] = '\0';
    r->other_evaluations = r->evaluation_count - kept;
    r->evaluation_count = kept;
}

static bool take_sample(void *record, json_t *line, int64_t step) {
    lm_record *r = record;
    if (lm_number_in(json_array_get(r->samples, 0), "update_step") != (double)step) json_array_clear(r->samples);
    return json_array_append(r->samples, line) == 0;
}

/* The first release's settings.json does not describe the model, but a checkpoint's config does. */
static void read_checkpoint_config(lm_record *r) {
    int64_t step;
    lm_error unused;
    lm_model_config config;
    if (lm_save_dir_newest_step(&step, r->path, &unused) || step < 0) return;
    lm_path path = lm_path_join(lm_checkpoint_path(r->path, step).text, LM_CONFIG_FILE);
    if (lm_model_config_load(&config, path.text, &unused) == LM_OK) r->model = lm_model_config_identity(&config);
}

lm_status lm_record_read(lm_record *r, const char *path, const char *val_set, lm_error *err) {
    *r = (lm_record){.path = path, .val_set = val_set ? val_set : "", .samples = json_array(), .peak_memory = NAN};
    lm_path settings = lm_path_join(path, LM_SETTINGS_FILE);
    LM_TRY(lm_json_load(&r->settings, settings.text, 0, err));
    r->options = json_object_get(r->settings, "options");
    if (!json_is_object(r->options))
        return lm_refuse(err, "%s: has no \"options\", so lm-train did not write it; name a run's --save_dir",
                         settings.text);
    if (lm_number_in(r->settings, "format_version") > LM_SETTINGS_VERSION)
        return lm_refuse(err, "%s: is in a newer format; use a newer lm-eval", settings.text);
    /* The chosen set takes the first one's part from here on. */
    json_t *set_hash = json_object_get(json_object_get(r->settings, LM_VAL_SET_HASHES_KEY), r->val_set);
    if (set_hash) json_object_set(r->settings, LM_VAL_DATA_HASH_KEY, set_hash);
    r->parameters = lm_number_in(r->settings, LM_PARAMETERS_KEY);
    r->trainable = lm_number_in(r->settings, LM_TRAINED_KEY);
    json_t *model = json_object_get(r->settings, LM_MODEL_KEY);
    if (json_is_object(model))
        r->model = json_incref(model);
    else
        read_checkpoint_config(r);
    r->last_step = lm_number_in(r->settings, LM_LAST_UPDATE_KEY);
    r->outcome = lm_outcome_start(path, r->settings);
    if (lm_json_load(&r->sweep, lm_path_join(path, LM_SWEEP_FILE).text, 0, &(lm_error){0})) r->sweep = NULL;

    lm_path metrics = lm_path_join(path, LM_METRICS_FILE);
    lm_line_reader reader = {.take = take_metrics, .context = r};
    LM_TRY(lm_record_lines_read(&reader, metrics.text, err));
    keep_comparable_evaluations(r);
    r->has_diverged = lm_outcome_has_diverged(&r->outcome);
    r->damaged_lines = reader.damaged_lines;
    r->first_damaged_line = reader.first_damaged_line;
    if (r->damaged_lines > 0 && r->step == 0 && r->evaluation_count == 0)
        return lm_refuse(err, "%s: line %lld: not a line of metrics, nor is any other; restore the file, in UTF-8",
                         metrics.text, (long long)r->first_damaged_line);
    reader = (lm_line_reader){.take = take_sample, .context = r};
    return lm_record_lines_read(&reader, lm_path_join(path, LM_SAMPLES_FILE).text, err);
}

void lm_record_free(lm_record *r) {
    free(r->name);
    free(r->evaluations);
    free(r->curves);
    json_decref(r->settings);
    json_decref(r->sweep);
    json_decref(r->model);
    json_decref(r->samples);
    json_decref(r->setting);
    json_decref(r->seeds);
}
