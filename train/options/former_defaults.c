#include "train/options/former_defaults.h"

#include <fnmatch.h>
#include <string.h>

#include "common/formats/save_dir.h"

typedef struct {
    int last_version;    /* This is the last version that had the value. */
    const char *recipes; /* This pattern names stock recipes. NULL means the option's own default. */
    const char *option;
    const char *value;      /* The value is as it would be typed, or NULL if there was none. */
    const char *optimizers; /* This pattern names the optimizers that had the default. NULL means all. */
} former_value;

/* The newest version's rows come first, so that an older one's replace them. */
static const former_value former_values[] = {
    {1, "relora_*", "grad_clipping", NULL},
    {1, "golore_60m", "grad_clipping", NULL},
    {1, "spam_*", "optimizer", "spam_adamw"},
    {1, "spam_*", "warmup_epoch", "150"},
    {1, "*_*", "layout", NULL},
    {1, "relora", "layout", NULL},
    {1, "smollama", "layout", NULL},
    {1, NULL, "bitsandbytes_eps", "true", "g?lore_adamw8bit*"},
    {0},
};

static bool was_default(const former_value *former, const lm_command *command) {
    const char *optimizer = lm_command_written(command, "optimizer");
    return !former->recipes &&
           (!former->optimizers || (optimizer && fnmatch(former->optimizers, optimizer, FNM_CASEFOLD) == 0));
}

static int version_of(const json_t *settings) {
    const json_t *version = json_object_get(settings, LM_DEFAULTS_VERSION_KEY);
    return version ? (int)json_integer_value(version) : 1;
}

/* All checkpoints of a run have one version, so any that can be read will do. Damage is reported later, when the run
 * looks for the checkpoint to resume from. */
static int read_stored_version(const char *save_dir) {
    lm_error unused;
    int64_t step = INT64_MAX;
    while (lm_save_dir_step_below(&step, save_dir, lm_lone_reader, &unused) == LM_OK && step >= 0) {
        lm_training_state state;
        if (lm_checkpoint_read_state(&state, lm_checkpoint_path(save_dir, step).text, &unused) != LM_OK) continue;
        int version = version_of(state.settings);
        json_decref(state.settings);
        return version;
    }
    return LM_DEFAULTS_VERSION;
}

int lm_former_defaults_version(const char *save_dir, const lm_comm *comm) {
    int version = save_dir && comm->rank == 0 ? read_stored_version(save_dir) : LM_DEFAULTS_VERSION;
    lm_comm_broadcast(comm, &version, sizeof version, 0);
    return version;
}

static lm_status restore_in_recipe(lm_command *command, const former_value *former, lm_error *err) {
    if (former->value) return lm_command_set(command, former->option, former->value, LM_FROM_RECIPE, err);
    if (lm_command_source(command, former->option) == LM_FROM_RECIPE) lm_command_unset(command, former->option);
    return LM_OK;
}

lm_status lm_former_defaults_restore(lm_command *command, const lm_recipe *recipe, int version, lm_error *err) {
    lm_path stock_name = lm_recipe_stock_name(recipe);
    for (const former_value *former = former_values; former->option && former->last_version >= version; former++) {
        if (was_default(former, command))
            lm_command_set_default(command, former->option, former->value);
        else if (former->recipes && fnmatch(former->recipes, stock_name.text, 0) == 0)
            LM_TRY(restore_in_recipe(command, former, err));
    }
    return LM_OK;
}

lm_status lm_former_defaults_complete(json_t *settings, const lm_command *command, int version, const char *folder,
                                      lm_error *err) {
    if (version_of(settings) != version)
        return lm_fail(err, "%s: appeared or became readable while this job was starting; run it again", folder);
    json_t *defaults = lm_command_shaping_defaults(command), *present = lm_command_json(command, true), *value;
    const char *name;
    json_object_foreach(defaults, name, value) {
        /* A default that is derived from other options has been filled in by now, so only a stated value counts. */
        bool is_comparable = !json_is_null(value) || lm_command_given(command, name);
        bool is_idle = json_is_null(json_object_get(present, name)); /* Outside float16, --loss_scale is idle. */
        if (is_comparable && !is_idle && !json_object_get(settings, name)) json_object_set(settings, name, value);
    }
    json_decref(present);
    json_decref(defaults);
    return LM_OK;
}

static bool has_first_default(const lm_command *command, const lm_option *option, const void *values) {
    lm_option first = *option;
    for (const former_value *former = former_values; former->option; former++)
        if (was_default(former, command) && strcmp(former->option, option->name) == 0) first.fallback = former->value;
    bool is_derived = !option->fallback && !first.fallback && !lm_command_given(command, option->name);
    return is_derived || lm_option_is_default(&first, values);
}

json_t *lm_former_defaults_changed_options(const lm_command *command) {
    json_t *names = json_array();
    for (const lm_option_group *group = command->groups; group < command->groups + LM_MAX_OPTION_GROUPS; group++)
        for (const lm_option *option = group->options; option && option->name && !group->is_unsaved; option++)
            if (!has_first_default(command, option, group->values))
                json_array_append_new(names, json_string(option->name));
    return names;
}
