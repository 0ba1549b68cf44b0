#include "train/run/extension.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/formats/run_record.h"
#include "common/formats/save_dir.h"
#include "train/options/length.h"

/* The length of the final decay may grow with the run's. */
static const char *const LENGTHS[] = {"num_training_steps", "num_extra_training_steps", "cooldown", "lr_decay_iters"};

static bool is_named(const json_t *value, const char *name) {
    return json_is_string(value) && strcmp(json_string_value(value), name) == 0;
}

/* An option that the checkpoint lacks, or whose value this build does not know, has its default. */
static void read_option(const lm_option *option, lm_schedule *schedule, const json_t *value) {
    char *text = json_is_number(value) ? lm_json_text(value, 0) : NULL;
    const char *given = text ? text : json_string_value(value);
    if (!given || lm_option_set(option, schedule, given, &(lm_error){0})) lm_option_reset(option, schedule);
    free(text);
}

static lm_schedule saved_schedule(const lm_training_state *saved) {
    lm_schedule schedule = {.origin = saved->schedule_origin};
    for (const lm_option *option = lm_schedule_option_table; option->name; option++)
        read_option(option, &schedule, json_object_get(saved->settings, option->name));
    lm_peft_options peft = {.restart_every = LM_UNSET};
    lm_json_whole_number(json_object_get(saved->settings, "restart_every"), &peft.restart_every);
    const lm_peft_choice *choices = lm_peft_choices();
    for (int i = 0; choices[i].model.name; i++)
        if (is_named(json_object_get(saved->settings, "peft_model"), choices[i].model.name)) peft.peft_model = i;
    schedule.restart_period = lm_peft_periods(&peft, &schedule).restart;
    return schedule;
}

bool lm_extension_is_asked(const lm_training_state *saved, const lm_train_options *o) {
    lm_schedule former = saved_schedule(saved);
    return lm_schedule_steps(&o->schedule) > lm_schedule_steps(&former);
}

bool lm_extension_may_change(const char *name) {
    for (int i = 0; i < LM_COUNT_OF(LENGTHS); i++)
        if (strcmp(name, LENGTHS[i]) == 0) return true;
    return false;
}

/* This returns what makes this step differ between the two schedules, or NULL. The learning rates themselves are
 * compared, so no formula has to say where it reads the length. */
static const char *cause_of_difference(const lm_method *method, const lm_schedule *former, const lm_schedule *longer,
                                       int64_t step) {
    if (lm_method_schedule_factor(method, former, step) != lm_method_schedule_factor(method, longer, step))
        return method->schedule_factor ? "the optimizer's schedule" : lm_schedule_decay_name(former, step - 1);
    return method->length_dependence ? method->length_dependence(former, longer, step) : NULL;
}

/* This finds the newest checkpoint of this schedule that is older than `step`. The path is empty if there is none. */
static lm_status find_checkpoint_before(lm_path *found, const lm_train_options *o, int64_t step, lm_error *err) {
    do {
        LM_TRY(lm_save_dir_step_below(&step, o->save_dir, lm_lone_reader, err));
        *found = step > o->schedule.origin ? lm_checkpoint_path(o->save_dir, step) : (lm_path){0};
    } while (found->text[0] && !lm_checkpoint_has(found->text, LM_CHECKPOINT_OPTIMIZER));
    return LM_OK;
}

lm_status lm_extension_check(const lm_training_state *saved, const lm_train_options *o, const char *folder,
                             lm_error *err) {
    lm_schedule former = saved_schedule(saved);
    const char *cause = NULL;
    int64_t step = former.origin;
    while (!cause && step < saved->counts.step)
        cause = cause_of_difference(o->optimizer.method, &former, &o->schedule, ++step);
    if (!cause) return LM_OK;

    lm_path branch, exact = {0};
    LM_TRY(find_checkpoint_before(&branch, o, step, err));
    if (branch.text[0]) exact = lm_path_of(", or from the earlier %s for the very run of that length", branch.text);
    bool is_extra = former.num_training_steps == o->schedule.num_training_steps;
    const char *name = LENGTHS[is_extra];
    return lm_refuse(err,
                     "%s: was trained with --%s %" PRId64 ", not %" PRId64
                     "%s, and cannot be extended, as step %" PRId64
                     " depends on the length through %s; go on with --continue_from in a new --save_dir%s",
                     folder, name, is_extra ? former.num_extra_training_steps : former.num_training_steps,
                     is_extra ? o->schedule.num_extra_training_steps : o->schedule.num_training_steps,
                     lm_length_cause(&o->command, name), step, cause, exact.text);
}

static int64_t step_of(const json_t *extension) {
    return json_integer_value(json_object_get(extension, "update_step"));
}

/* A job that resumes from an extension's own step, or from before it, has left none of that extension's steps. */
void lm_extension_record(json_t *settings, const json_t *earlier, const lm_training_state *saved,
                         const lm_train_options *o) {
    json_t *extensions = json_array(), *extension;
    size_t index;
    json_array_foreach(json_object_get(earlier, LM_EXTENSIONS_KEY), index, extension) {
        if (step_of(extension) < saved->counts.step) json_array_append(extensions, extension);
    }
    if (lm_extension_is_asked(saved, o)) {
        extension = json_pack("{s:I}", "update_step", (json_int_t)saved->counts.step);
        for (int i = 0; i < LM_COUNT_OF(LENGTHS); i++)
            json_object_set(extension, LENGTHS[i], json_object_get(saved->settings, LENGTHS[i]));
        json_array_append_new(extensions, extension);
    }
    if (json_array_size(extensions) > 0) json_object_set(settings, LM_EXTENSIONS_KEY, extensions);
    json_decref(extensions);
}

bool lm_extension_is_withdrawn(const json_t *earlier, const lm_training_state *saved, const lm_train_options *o) {
    const json_t *extensions = json_object_get(earlier, LM_EXTENSIONS_KEY);
    const json_t *last = json_array_get(extensions, json_array_size(extensions) - 1);
    return last && step_of(last) >= saved->counts.step && !lm_extension_is_asked(saved, o);
}

/* A change of up to 1% is no jump, and neither is one that the checkpoint's own schedule would have made. */
static void log_jump(const char *option, int64_t step, double last, double planned, double next) {
    if (next >= 0.99 * fmin(last, planned) && next <= 1.01 * fmax(last, planned)) return;
    lm_log("the learning rate%s jumps from %.4g at step %" PRId64 " to %.4g at step %" PRId64,
           option ? lm_path_of(" of --%s", option).text : "", last, step, next, step + 1);
}

void lm_extension_log_jump(const lm_training_state *saved, const lm_train_options *o) {
    const lm_method *method = o->optimizer.method, *const *parent = lm_methods;
    while (*parent && !is_named(json_object_get(saved->settings, "optimizer"), (*parent)->name))
        parent++;
    lm_schedule former = saved_schedule(saved);
    int64_t step = saved->counts.step;
    if (!*parent || step <= former.origin || lm_schedule_check(&former, &(lm_error){0})) return;
    double last = lm_method_schedule_factor(*parent, &former, step);
    double planned = step < lm_schedule_steps(&former) ? lm_method_schedule_factor(*parent, &former, step + 1) : last;
    double next = lm_method_schedule_factor(method, &o->schedule, step + 1);
    log_jump(NULL, step, former.lr * last, former.lr * planned, o->schedule.lr * next);

    const char *option = method->main_lr;
    if (!option || strcmp(option, lm_method_main_lr(*parent)) != 0) return;
    json_t *present = lm_command_json(&o->command, false);
    double peak = json_number_value(json_object_get(saved->settings, option));
    log_jump(option, step, peak * last, peak * planned, json_number_value(json_object_get(present, option)) * next);
    json_decref(present);
}
