#include "evaluate/compare/setting.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "common/formats/run_history.h"

static const char *const SIZE_FLAGS[] = {"embeddings_dims", "no_of_heads", "no_kv_heads", "no_of_decoder_layers",
                                         "vocab_size"};

/* What one run's record lacks, another's may tell. */
typedef struct {
    json_t *defaults;    /* This maps an option to the value that it has in a run that is older than the option. */
    json_t *source_runs; /* This maps a hash of weights to the runs that they came through. */
    json_t *targets;     /* This maps planned_validation() to the number of targets that it comes to. */
    json_t *sweeps;      /* This maps a setting of a sweep to the options of its first run. */
} shared_facts;

bool lm_has_size_flags(const json_t *options) {
    for (int i = 0; i < LM_COUNT_OF(SIZE_FLAGS); i++)
        if (json_is_number(json_object_get(options, SIZE_FLAGS[i]))) return true;
    return false;
}

bool lm_same_model_flags(const json_t *a, const json_t *b) {
    for (int i = 0; i < LM_COUNT_OF(SIZE_FLAGS); i++)
        if (fmax(lm_number_in(a, SIZE_FLAGS[i]), -1) != fmax(lm_number_in(b, SIZE_FLAGS[i]), -1)) return false;
    return strcmp(lm_text_in(a, "model_config"), lm_text_in(b, "model_config")) == 0;
}

bool lm_is_model_flag(const char *name) {
    for (int i = 0; i < LM_COUNT_OF(SIZE_FLAGS); i++)
        if (strcmp(name, SIZE_FLAGS[i]) == 0) return true;
    return strcmp(name, "model_config") == 0;
}

const char *lm_layers_in(const json_t *options) {
    static const char *const dense[] = {"", "galore", "fira", "apollo"};
    static const char restart[] = "restart_";
    const char *name = lm_text_in(options, "peft_model");
    for (int i = 0; i < LM_COUNT_OF(dense); i++)
        if (strcmp(name, dense[i]) == 0) return "full-rank";
    double period = lm_number_in(options, "restart_every");
    if (isnan(period)) period = lm_number_in(options, "cycle_length");
    return strncmp(name, restart, strlen(restart)) == 0 && !(period > 0) ? name + strlen(restart) : name;
}

static lm_path planned_validation(const lm_record *run) {
    return lm_path_of("%s %s %.0f %.0f", lm_text_in(run->settings, LM_VAL_DATA_HASH_KEY),
                      lm_text_in(run->options, "layout"), lm_number_in(run->options, "max_length"),
                      lm_number_in(run->options, "eval_max_tokens"));
}

static void learn_from(shared_facts *facts, const lm_record *run) {
    json_t *unchanged = json_copy(run->options), *name;
    size_t index;
    json_array_foreach(json_object_get(run->settings, LM_CHANGED_OPTIONS_KEY), index, name) {
        if (json_is_string(name)) json_object_del(unchanged, json_string_value(name));
    }
    json_object_update_missing(facts->defaults, unchanged);
    json_decref(unchanged);

    const json_t *source = json_object_get(run->settings, LM_SOURCE_KEY);
    json_t *runs = json_object_get(source, LM_SOURCE_RUNS_KEY);
    if (runs) json_object_set(facts->source_runs, lm_text_in(source, LM_WEIGHTS_HASH_KEY), runs);

    const lm_evaluation *last = lm_last_evaluation(run);
    if (last && strcmp(last->validation.data_hash, lm_text_in(run->settings, LM_VAL_DATA_HASH_KEY)) == 0)
        json_object_set_new(facts->targets, planned_validation(run).text, json_integer(last->validation.targets));
}

/* The section starts with `first`, which it takes over. */
static json_t *options_section(json_t *first, json_t *options, bool model_is_known, const shared_facts *facts) {
    json_t *section = json_copy(options);
    json_object_update_missing(section, facts->defaults);
    json_object_set_new(section, "peft_model", lm_json_string(lm_layers_in(options)));
    for (int i = 0; model_is_known && i < LM_COUNT_OF(SIZE_FLAGS); i++)
        json_object_del(section, SIZE_FLAGS[i]);
    if (model_is_known) json_object_del(section, "model_config");
    const char *name;
    json_t *value;
    json_object_foreach(section, name, value) {
        /* An unset option is like an absent one. */
        if (!json_is_null(value) && !lm_option_is_incidental(name)) json_object_set(first, name, value);
    }
    json_decref(section);
    return first;
}

/* The first release could store a second moment as 0, so its 8-bit runs are no seeds of today's. */
static void mark_former_8bit(json_t *section, const json_t *options, const json_t *defaults_version) {
    if (strstr(lm_text_in(options, "optimizer"), "8bit") && json_number_value(defaults_version) < 2)
        json_object_set_new(section, "first_release", json_true());
}

/* `record` is the object that says whether the schedule was reset. */
static json_t *start_json(const char *option, const char *weights, const json_t *record) {
    json_t *start = json_pack("{s:o}", option, lm_json_string(weights));
    if (json_is_true(json_object_get(record, "reset_schedule")))
        json_object_set_new(start, "reset_schedule", json_true());
    return start;
}

/* Weights whose run is known count by their step alone, because that run has a section of its own. */
static json_t *first_weights(const json_t *source, bool run_is_known) {
    if (!json_is_object(source)) return json_object();
    const char *option = json_is_true(json_object_get(source, LM_CONTINUED_KEY)) ? "continue_from" : "init_from";
    lm_path weights = run_is_known ? lm_path_of("step %.0f", lm_number_in(source, "update_step"))
                                   : lm_path_of("%s", lm_text_in(source, LM_WEIGHTS_HASH_KEY));
    return start_json(option, weights.text, source);
}

/* The first release recorded only the path of --continue_from. A checkpoint that is still there tells the rest, and the
 * run's first line of metrics tells its step. The result is the "source" that lm-train would record today, without its
 * hash, or NULL. */
static json_t *trace_source(const lm_record *run) {
    int64_t step = run->first_step - 1;
    lm_path checkpoint = lm_history_find_parent(run->path, run->options, step);
    json_t *runs;
    if (!checkpoint.text[0] || lm_source_runs_read(&runs, checkpoint.text, run->model, &(lm_error){0}) || !runs)
        return NULL;
    return json_pack("{s:I, s:b, s:b, s:o}", "update_step", (json_int_t)step, LM_CONTINUED_KEY, true, "reset_schedule",
                     json_is_true(json_object_get(run->options, "reset_schedule")), LM_SOURCE_RUNS_KEY, runs);
}

/* The first release recorded only a path. The first line of a continued run's metrics tells the step. */
static json_t *first_weights_by_path(lm_record *run) {
    const char *init_from = lm_text_in(run->options, "init_from");
    const char *continue_from = lm_text_in(run->options, "continue_from");
    if (!init_from[0] && !continue_from[0]) return json_object();
    run->known_by_path = init_from[0] ? "init_from" : "continue_from";
    lm_path weights = run->first_step > 1 && !init_from[0]
                          ? lm_path_of("%s at step %" PRId64, continue_from, run->first_step - 1)
                          : lm_path_of("%s", init_from[0] ? init_from : continue_from);
    return start_json(run->known_by_path, weights.text, run->options);
}

/* A source's model can differ from the run's own only in keys such as initializer_range. */
static void add_source_sections(lm_record *run, const json_t *source_runs, const shared_facts *facts) {
    size_t index;
    json_t *earlier, *value;
    json_array_foreach(source_runs, index, earlier) {
        json_t *options = json_object_get(earlier, "options");
        if (!json_is_object(options)) continue;
        json_t *first =
            first_weights(json_object_get(earlier, LM_SOURCE_KEY), index + 1 < json_array_size(source_runs));
        mark_former_8bit(first, options, json_object_get(options, LM_DEFAULTS_VERSION_KEY));
        const char *key;
        json_object_foreach(json_object_get(earlier, LM_MODEL_KEY), key, value) {
            if (!lm_json_same_value(value, json_object_get(run->model, key))) json_object_set(first, key, value);
        }
        json_object_set_new(run->setting, lm_path_of(index == 0 ? "source" : "source %zu", index + 1).text,
                            options_section(first, options, true, facts));
        json_array_append(run->seeds, json_object_get(options, "seed"));
    }
}

/* A run that has no score yet joins those that were scored as it will be. */
static json_t *inputs_section(const lm_record *run, const shared_facts *facts) {
    json_t *section = json_pack("{s:s, s:s}", LM_DATA_HASH_KEY, lm_text_in(run->settings, LM_DATA_HASH_KEY),
                                LM_TOKENIZER_HASH_KEY, lm_text_in(run->settings, LM_TOKENIZER_HASH_KEY));
    const lm_evaluation *last = lm_last_evaluation(run);
    lm_validation validation = lm_record_validation(run);
    if (!last) validation.targets = json_integer_value(json_object_get(facts->targets, planned_validation(run).text));
    json_object_set_new(section, LM_VAL_DATA_HASH_KEY, lm_json_string(validation.data_hash));
    json_object_set_new(section, "eval_tokens", json_integer(validation.targets));
    json_object_set_new(section, "eval_rows", json_sprintf("%s of %" PRId64, validation.layout, validation.max_length));
    if (isfinite(run->parameters)) json_object_set_new(section, LM_PARAMETERS_KEY, json_real(run->parameters));
    return section;
}

/* A sweep that carries on with other threads or another device still has the same settings. The caller releases the
 * result. */
static json_t *options_as_sweep_began(const lm_record *run, const shared_facts *facts) {
    json_t *options = json_copy(run->options), *value;
    const char *setting = lm_text_in(run->sweep, LM_SWEEP_SETTING_KEY), *name;
    if (!setting[0]) return options;
    lm_path key = lm_path_of("%s/%s", lm_path_folder(run->path).text, setting);
    if (!json_object_get(facts->sweeps, key.text)) json_object_set_nocheck(facts->sweeps, key.text, run->options);
    json_object_foreach(json_object_get(facts->sweeps, key.text), name, value) {
        if (lm_is_listed(LM_PLACEMENT_OPTIONS, name)) json_object_set(options, name, value);
    }
    return options;
}

static void find_setting(lm_record *run, const shared_facts *facts) {
    const json_t *source = json_object_get(run->settings, LM_SOURCE_KEY);
    json_t *traced = source ? NULL : trace_source(run);
    if (traced) {
        source = traced;
        run->known_by_path = "continue_from";
    }
    const json_t *source_runs = json_object_get(source, LM_SOURCE_RUNS_KEY);
    if (source && !source_runs)
        source_runs = json_object_get(facts->source_runs, lm_text_in(source, LM_WEIGHTS_HASH_KEY));
    run->setting = json_object();
    run->seeds = json_pack("[O?]", json_object_get(run->options, "seed"));
    if (run->model)
        json_object_set(run->setting, LM_MODEL_SECTION, run->model);
    else if (lm_text_in(run->options, "model_config")[0])
        run->known_by_path = "model_config";
    json_t *first = source ? first_weights(source, source_runs != NULL) : first_weights_by_path(run);
    mark_former_8bit(first, run->options, json_object_get(run->settings, LM_DEFAULTS_VERSION_KEY));
    json_t *options = options_as_sweep_began(run, facts);
    json_object_set_new(run->setting, LM_OPTIONS_SECTION, options_section(first, options, run->model, facts));
    json_decref(options);
    add_source_sections(run, source_runs, facts);
    json_object_set_new(run->setting, LM_INPUTS_SECTION, inputs_section(run, facts));
    json_decref(traced);
}

void lm_comparison_find_settings(lm_comparison *c) {
    shared_facts facts = {json_object(), json_object(), json_object(), json_object()};
    for (int i = 0; i < c->run_count; i++)
        learn_from(&facts, &c->runs[i]);
    for (int i = 0; i < c->run_count; i++)
        find_setting(&c->runs[i], &facts);
    json_decref(facts.defaults);
    json_decref(facts.source_runs);
    json_decref(facts.targets);
    json_decref(facts.sweeps);
}
