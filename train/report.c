/* The report is what the log says about a run: before its first step, as it goes, and when the job ends. */
#include "train/run.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "train/options/authors.h"
#include "train/options/former_defaults.h"
#include "train/options/length.h"
#include "train/options/memory_options.h"
#include "train/run/extension.h"

/* The layers' factors and the optimizer's projection each have a rank, and a run may have both, one or neither. */
static lm_path rank_text(const lm_run *run) {
    const lm_optimizer *optimizer = &run->trainer.optimizer;
    int64_t rank = run->options.peft.rank;
    int64_t projected = optimizer->method->projection_rank ? optimizer->method->projection_rank(&optimizer->setup) : 0;
    if (!lm_peft_form(&run->options.peft)->has_rank)
        return projected > 0 ? lm_path_of(", rank %" PRId64, projected) : (lm_path){0};
    if (projected == 0) return lm_path_of(", rank %" PRId64, rank);
    return lm_path_of(", rank %" PRId64 ", projected to rank %" PRId64, rank, projected);
}

static void log_line(const char *line) {
    lm_log("%s", line);
}

static void report_method(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const lm_method *method = run->trainer.optimizer.method;
    lm_periods periods = run->trainer.relora.periods;
    int64_t cycle = o->schedule.cycle_length;
    lm_log("method: %s on %s layers%s; %s parameters are trained", method->name, lm_peft_model_of(&o->peft)->name,
           rank_text(run).text, lm_count_text((double)run->trainer.model.parameters.trained_values).text);
    json_t *groups = lm_param_groups_json(&run->trainer.groups, &run->trainer.model);
    lm_param_groups_describe(groups, log_line);
    json_decref(groups);
    lm_peft_log_notices(&o->peft, method, &o->schedule);
    lm_optimizer_log_notices(&run->trainer.optimizer);
    lm_authors_log_notices(o);
    if (method->schedule_factor) return;
    lm_schedule_log_notices(&o->schedule, cycle > 0 && (periods.reset == cycle || periods.restart == cycle),
                            method->schedule_option ? method->schedule_option(&o->schedule) : NULL);
}

static bool has_groups(const lm_run *run) {
    const json_t *saved = run->start.saved.settings;
    return run->trainer.groups.count > 0 || run->options.peft.target_modules ||
           json_is_array(json_object_get(saved, "param_group")) ||
           json_is_string(json_object_get(saved, "target_modules"));
}

static void report_start(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const char *from = run->start.source.folder.text;
    if (run->start.kind == LM_START_WEIGHTS)
        lm_log("starting from the weights in %s%s", from,
               o->continue_from ? ": a warm start, as it has no optimizer state" : "");
    if (run->start.kind == LM_START_CONTINUED)
        lm_log("continuing %s after step %" PRId64 "%s", from, run->trainer.counts.step,
               o->reset_schedule                    ? ", from the first sequence, with a new schedule"
               : run->trainer.counts.sequences_seen ? ""
                                                    : ", from the first sequence, as the sequences are not that run's");
    else if (o->reset_schedule)
        lm_log("--reset_schedule has no effect, as %s",
               run->start.kind == LM_START_RESUMED ? "the run in save_dir is on this data" : "no run is continued");
    if (lm_model_merges_source(&run->trainer.model, &run->start.source))
        lm_log("its %s layers (%s) are not this run's, so their factors are merged into W",
               lm_form_of(&run->start.source.config.linear)->name, lm_model_source_flags(&run->start.source).text);
    if (run->start.has_new_optimizer)
        lm_log("this is a warm start: that run's optimizer state is another method's%s, so it is left behind%s",
               has_groups(run) ? " or other parameter groups'" : "",
               o->schedule.origin == run->trainer.counts.step ? ", and the schedule starts here" : "");
    if (run->start.kind == LM_START_RESUMED)
        lm_log("resuming from %s%s", from,
               lm_command_given(&o->command, "dtype") ? "" : ", in the --dtype that the run began with");
    if (run->start.kind == LM_START_RESUMED && lm_extension_is_asked(&run->start.saved, o))
        lm_log("the run is extended to %" PRId64 " steps, as none so far depends on its length",
               lm_schedule_steps(&o->schedule));
    if (run->start.kind == LM_START_CONTINUED) lm_extension_log_jump(&run->start.saved, o);
    if (run->start.is_in_save_dir && o->defaults_version < LM_DEFAULTS_VERSION)
        lm_log("an earlier release began this run, so it keeps that release's defaults and recipes");
}

static void report_how_to_watch(const lm_train_options *o) {
    lm_log("to watch the run, give its save_dir to tensorboard --logdir");
    if (o->report_to == LM_REPORT_TO_NONE &&
        (o->wandb_project_name || o->entity || o->model_name || o->name || o->tags))
        lm_log("nothing is sent to wandb without --report_to wandb; to upload the run: lm-wandb %s",
               lm_shell_path(o->save_dir).text);
}

void lm_report_setup(const lm_run *run) {
    const lm_train_options *o = &run->options;
    const lm_need *need = &run->need;
    lm_recipe_log(&o->recipe, &o->command);
    lm_command_log_ignored(&o->command);
    if (run->start.new_save_dir.text[0]) lm_log("there is no --save_dir, so the run is saved in %s", o->save_dir);
    lm_device_log_choice(&o->device);
    lm_log("model: %s parameters in %s, on %d x %s", lm_count_text((double)run->trainer.model.parameters.values).text,
           lm_float_dtype_names[o->device.dtype], run->comm->world_size, run->device.description);
    if (run->device.peak_bytes > 0 && run->device.peak_flops == 0)
        lm_log("MFU is not available, as this card's peak is not known");
    lm_log("memory per rank: %s", lm_need_text(need).text);
    if (o->batch_size_was_auto)
        lm_log("--batch_size auto chose %" PRId64 ", for %s per rank", o->batch_size,
               lm_bytes_text((double)need->available).text);
    if (!lm_command_given(&o->command, "optimizer_batch_memory") &&
        o->memory.optimizer_batch_memory <
            lm_memory_options_default_batch_memory(&run->device, run->trainer.shards.storage.per_layer))
        lm_log("--optimizer_batch_memory is lowered to %s, to fit the memory of this job or of the one before",
               lm_bytes_text((double)o->memory.optimizer_batch_memory).text);
    lm_log("data: %s sequences of length %" PRId64 " in the %s layout; %" PRId64 " steps of %" PRId64 " sequences",
           lm_count_text((double)run->data.loader.sequences).text, o->max_length, lm_layout_names[o->layout],
           run->trainer.last_step, o->total_batch_size);
    lm_data_log_coverage(&run->data, o->layout);
    report_start(run);
    lm_model_source_compare_tokenizer(&run->start.source, &run->data.corpus.tokenizer, o->data_path);
    if (o->validation.count == 0) lm_log("there is no --val_data_path, so nothing is evaluated");
    if (!o->prompt) lm_command_log_idle(&o->command, lm_sampling_option_table, "there is no --prompt");
    lm_length_log_notices(o, run->trainer.last_step);
    lm_options_log_size_notices(&run->trainer.model.config, &o->sizes);
    report_method(run);
    lm_memory_options_log_notices(&o->memory, &run->trainer.optimizer);
    for (const char *const *name = (const char *const[]){"loss_scale", "loss_scale_window", NULL}; *name; name++)
        if (o->device.dtype != LM_F16 && lm_command_typed(&o->command, *name))
            lm_log("--%s has no effect unless --dtype is float16", *name);
    report_how_to_watch(o);
}

void lm_report_step(const lm_run *run, const lm_step_metrics *metrics, double seconds_per_step) {
    int64_t sequences = run->trainer.counts.sequences_seen,
            sequences_before = sequences - run->options.total_batch_size;
    if (sequences_before <= run->data.loader.sequences && sequences > run->data.loader.sequences)
        lm_log("step %" PRId64 ": the first epoch is over, so the data now repeats; --max_epochs sets a limit",
               metrics->step);
    char mfu[32] = "";
    if (!isnan(metrics->mfu)) snprintf(mfu, sizeof mfu, "  MFU %.1f%%", 100 * metrics->mfu);
    lm_progress((double)metrics->step / (double)run->trainer.last_step,
                "%" PRId64 "/%" PRId64 "  loss %.4f  %s tokens/s%s  %s left", metrics->step, run->trainer.last_step,
                metrics->loss, lm_count_text(metrics->throughput_tokens).text, mfu,
                lm_duration_text(seconds_per_step * (double)(run->trainer.last_step - metrics->step)).text);
}

void lm_report_stop(const lm_run *run, lm_clock_verdict verdict) {
    const char *cause = verdict.signal       ? lm_clock_signal_name(verdict.signal)
                        : verdict.time_is_up ? "--wall_time"
                                             : "--stop_after";
    lm_log("stopped after step %" PRId64 " by %s; the same command resumes%s%s", run->trainer.counts.step, cause,
           run->start.new_save_dir.text[0] ? ", with --save_dir " : "", run->start.new_save_dir.text);
}

void lm_report_finish(const lm_run *run, bool was_finished) {
    const lm_progress_counts *counts = &run->trainer.counts;
    if (counts->consecutive_bad_steps > 0)
        lm_log("warning: the last %" PRId64
               " steps were not finite, so the model may have diverged; check it with lm-eval",
               counts->consecutive_bad_steps);
    lm_log("%sfinished %" PRId64 " steps and %s tokens", was_finished ? "the run had already " : "", counts->step,
           lm_count_text((double)counts->tokens_seen).text);
    /* Papers count either real or padded tokens. The padded count of a run that began on other data is not known. */
    if (counts->sequences_seen == counts->step * run->options.total_batch_size)
        lm_log("exactly %" PRId64 " real tokens, or %" PRId64 " with the padding", counts->tokens_seen,
               counts->sequences_seen * run->options.max_length);
}
