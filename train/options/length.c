#include "train/options/length.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"

static const char STEPS[] = "num_training_steps", TOKENS[] = "max_train_tokens", EPOCHS[] = "max_epochs";

/* This member of settings.json is {"option", "value", "num_training_steps"}: what was stated, and what it came to. */
static const char LENGTH_FROM[] = "length_from";

lm_status lm_length_restate(lm_command *command, lm_error *err) {
    lm_option_source source = lm_command_source(command, STEPS);
    json_t *file = lm_command_config(command, source).file, *steps;
    const char *option, *value;
    if (json_unpack(json_object_get(file, LENGTH_FROM), "{s:s, s:s, s:o}", "option", &option, "value", &value, STEPS,
                    &steps) != 0)
        return LM_OK;
    bool is_edited = !lm_json_same_value(steps, json_object_get(lm_options_in_file(file), STEPS));
    if (is_edited) return LM_OK;
    lm_command_unset(command, STEPS);
    bool is_replaced = lm_command_source(command, TOKENS) >= source || lm_command_source(command, option) >= source;
    return is_replaced ? LM_OK : lm_command_set(command, option, value, source, err);
}

bool lm_length_is_in_epochs(const lm_command *command) {
    return lm_command_given(command, EPOCHS) && !lm_command_given(command, STEPS) && !lm_command_given(command, TOKENS);
}

/* Epochs count from the first sequence of this data, which a continued run reaches at a later step than 0. */
static lm_status last_step_within_epochs(int64_t *last, const lm_train_options *o, int64_t epoch_sequences,
                                         lm_progress_counts start, lm_error *err) {
    double sequences = floor(o->max_epochs * (double)epoch_sequences + 1e-6); /* 0.29 x 100 is just below 29. */
    if (sequences < (double)o->total_batch_size)
        return lm_refuse(err,
                         "--max_epochs: %g epochs of %" PRId64
                         " sequences are less than one step; raise it, or lower --total_batch_size",
                         o->max_epochs, epoch_sequences);
    *last = start.step + lm_max(0, (int64_t)fmin(sequences, 1e18) - start.sequences_seen) / o->total_batch_size;
    return LM_OK;
}

/* The first release took --max_epochs beside a replay for a bound, so a run that it began may have one in its command.
 * The run's own settings then hold that bound too. */
static bool may_be_former_bound(const lm_train_options *o, lm_config replayed) {
    if (o->defaults_version >= 2) return false;
    return !lm_same_file(lm_path_folder(replayed.path).text, o->save_dir) ||
           json_number_value(json_object_get(lm_options_in_file(replayed.file), EPOCHS)) == o->max_epochs;
}

/* Beside a length, --max_epochs is only a bound. Whoever adds it to a replay that had none wants that many epochs. */
static lm_status check_epochs_beside_replay(const lm_train_options *o, const lm_command *command, int64_t within_epochs,
                                            lm_error *err) {
    lm_option_source source = lm_command_source(command, lm_command_given(command, TOKENS) ? TOKENS : STEPS);
    lm_config replayed = lm_command_config(command, source);
    if (!lm_config_is_replay(replayed) || lm_command_source(command, EPOCHS) <= source ||
        within_epochs <= lm_schedule_steps(&o->schedule) || may_be_former_bound(o, replayed))
        return LM_OK;
    return lm_refuse(err,
                     "%s: ends the run at step %" PRId64 ", but --max_epochs %g would take %" PRId64
                     "; give --num_training_steps %" PRId64 " too, or leave --max_epochs out",
                     replayed.path, lm_schedule_steps(&o->schedule), o->max_epochs, within_epochs, within_epochs);
}

lm_status lm_length_resolve(lm_train_options *o, int64_t *last_step, int64_t epoch_sequences, lm_progress_counts start,
                            lm_error *err) {
    const lm_command *command = &o->command;
    int64_t *steps = &o->schedule.num_training_steps, within_epochs = INT64_MAX;
    if (!isnan(o->max_epochs)) LM_TRY(last_step_within_epochs(&within_epochs, o, epoch_sequences, start, err));
    if (o->max_train_tokens != LM_UNSET) {
        *steps = o->max_train_tokens / (o->total_batch_size * o->max_length);
        if (*steps < 1)
            return lm_refuse(err, "--max_train_tokens: less than one step's %" PRId64 " tokens; raise it",
                             o->total_batch_size * o->max_length);
        o->length_from = TOKENS;
        o->max_train_tokens = LM_UNSET;
    } else if (lm_length_is_in_epochs(command)) {
        *steps = within_epochs;
        o->length_from = EPOCHS;
        o->max_epochs = NAN;
    }
    *last_step = lm_min(lm_schedule_steps(&o->schedule), within_epochs);
    return check_epochs_beside_replay(o, command, within_epochs, err);
}

const char *lm_length_cause(const lm_command *command, const char *name) {
    if (strcmp(name, STEPS) != 0 || lm_command_given(command, STEPS)) return "";
    if (lm_command_given(command, TOKENS)) return " (from --max_train_tokens)";
    return lm_command_given(command, EPOCHS) ? " (from --max_epochs)" : "";
}

void lm_length_record(json_t *settings, const lm_train_options *o) {
    if (!o->length_from) return;
    const char *value = lm_command_written(&o->command, o->length_from);
    json_object_set_new(settings, LENGTH_FROM,
                        json_pack("{s:s, s:s, s:I}", "option", o->length_from, "value", value, STEPS,
                                  (json_int_t)o->schedule.num_training_steps));
}

void lm_length_log_notices(const lm_train_options *o, int64_t last_step) {
    const lm_command *command = &o->command;
    int64_t steps = lm_schedule_steps(&o->schedule);
    if (last_step < steps)
        lm_log("--max_epochs ends the run before the schedule's %" PRId64 " steps", steps);
    else if (!isnan(o->max_epochs))
        lm_log("--max_epochs is only a bound here: the run ends with the schedule's %" PRId64 " steps", steps);
    if (o->length_from == TOKENS && lm_command_source(command, STEPS) == lm_command_source(command, TOKENS))
        lm_log("--max_train_tokens sets the length, in place of --num_training_steps");
}
