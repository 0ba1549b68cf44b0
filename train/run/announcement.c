#include "train/run/announcement.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "train/options/length.h"
#include "train/records/viewing.h"
#include "train/run/layout.h"

/* The layers' factors and the optimizer's projection each have a rank, and a run may have both, one or neither. */
static lm_path rank_text(const lm_run *run) {
    const lm_method *method = run->optimizer.method;
    int64_t rank = run->options.layers.rank;
    int64_t projected = method->projection_rank ? method->projection_rank(&run->optimizer.setup) : 0;
    if (run->model.config.linear.form == LM_LAYERS_DENSE)
        return projected > 0 ? lm_path_of(", rank %" PRId64, projected) : (lm_path){0};
    if (projected == 0) return lm_path_of(", rank %" PRId64, rank);
    return lm_path_of(", rank %" PRId64 ", projected to rank %" PRId64, rank, projected);
}

static void announce_method(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const lm_method *method = run->optimizer.method;
    lm_periods periods = run->cycles.periods;
    int64_t cycle = o->schedule.cycle_length;
    lm_log("method: %s on %s layers%s; %s parameters are trained", method->name,
           lm_peft_models[o->layers.peft_model].name, rank_text(run).text,
           lm_count_text((double)run->model.parameters.trained_values).text);
    lm_layers_log_notices(&o->layers, method, &o->schedule);
    lm_optimizer_log_notices(&run->optimizer);
    lm_authors_log_notices(o, &run->command);
    lm_schedule_log_notices(&o->schedule, cycle > 0 && (periods.reset == cycle || periods.restart == cycle),
                            method->schedule_option ? method->schedule_option(&o->schedule) : NULL);
}

static void announce_start(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const char *from = run->source.folder.text;
    if (run->start == LM_START_WEIGHTS)
        lm_log("starting from the weights in %s%s", from,
               o->continue_from ? ": a warm start, as it has no optimizer state" : "");
    if (run->start == LM_START_CONTINUED)
        lm_log("continuing %s after update %" PRId64 "%s", from, run->counts.step,
               o->reset_schedule            ? ", from the first row, with a new schedule"
               : run->counts.sequences_seen ? ""
                                            : ", from the first row, as the rows are not that run's");
    else if (o->reset_schedule)
        lm_log("--reset_schedule has no effect, as %s",
               run->start == LM_START_RESUMED ? "the run in save_dir is on this data" : "no run is continued");
    if (lm_model_merges_source(&run->model, &run->source))
        lm_log("its %s layers are not this run's, so their factors are merged into W",
               lm_layer_form_names[run->source.config.linear.form]);
    if (run->state_is_new)
        lm_log("this is a warm start: that run's optimizer state is another method's, so it is left behind%s",
               o->schedule.origin == run->counts.step ? ", and the schedule starts here" : "");
    if (run->start == LM_START_RESUMED)
        lm_log("resuming from %s%s", from,
               lm_command_given(&run->command, "dtype") ? "" : ", in the --dtype that the run began with");
    if (run->was_in_save_dir && o->defaults_version < LM_DEFAULTS_VERSION)
        lm_log("an earlier release began this run, so it keeps that release's defaults and recipes");
}

void lm_run_announce(const lm_run *run) {
    const lm_train_options *o = &run->options;
    lm_recipe_log(&o->recipe, &run->command);
    lm_command_log_ignored(&run->command);
    if (run->new_save_dir.text[0]) lm_log("there is no --save_dir, so the run is saved in %s", o->save_dir);
    lm_device_log_choice(&o->device);
    lm_log("model: %s parameters in %s, on %d x %s", lm_count_text((double)run->model.parameters.values).text,
           lm_float_dtype_names[o->device.dtype], run->comm->world_size, run->device.description);
    if (run->device.peak_bytes > 0 && run->device.peak_flops == 0)
        lm_log("MFU is not available, as this card's peak is not known");
    lm_log("memory a rank: %s", lm_need_text(&run->need).text);
    if (run->chose_batch_size)
        lm_log("--batch_size auto chose %" PRId64 ", for %s a rank", o->batch_size,
               lm_bytes_text((double)run->need.available).text);
    if (!lm_command_given(&run->command, "optimizer_batch_memory") &&
        o->fitting.optimizer_batch_memory < lm_default_batch_memory(&run->device, run->model.storage.per_layer))
        lm_log("--optimizer_batch_memory is lowered to %s, to fit the memory of this job or of the one before",
               lm_bytes_text((double)o->fitting.optimizer_batch_memory).text);
    lm_log("data: %s rows of %" PRId64 " in the %s layout; %" PRId64 " updates of %" PRId64 " rows",
           lm_count_text((double)run->loader.sequences).text, o->max_length, lm_layout_names[o->layout],
           run->last_update, o->total_batch_size);
    lm_run_log_coverage(run);
    announce_start(run);
    lm_model_source_compare_tokenizer(&run->source, &run->corpus.tokenizer, o->data_path);
    if (!o->val_data_path) lm_log("there is no --val_data_path, so nothing is evaluated");
    if (!o->prompt) lm_command_log_idle(&run->command, lm_sampling_option_table, "there is no --prompt");
    lm_length_log_notices(o, run->last_update, &run->command);
    lm_shape_log_notices(&run->model.config, &o->shape);
    announce_method(run);
    lm_fitting_log_notices(&o->fitting, &run->model);
    lm_loss_scale_log_notices(&run->loss_scale, &run->command);
    lm_log_how_to_view(o->save_dir, o->wandb_project_name, o->authors.entity,
                       o->wandb_project_name || o->authors.entity || o->model_name || o->name || o->tags);
}
