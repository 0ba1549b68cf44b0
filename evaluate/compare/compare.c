/* This file has the command line of lm-eval compare. */
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/results.h"
#include "common/runtime/runtime.h"
#include "evaluate/commands.h"
#include "evaluate/compare/exports.h"

enum { MAX_RUNS = 1000 };

typedef struct {
    lm_table_format format;
    const char *columns;
    double table_width;
    lm_export_options exports;
} compare_options;

static const char *const format_names[] = {"text", "markdown", "csv", "latex", NULL};

static const lm_option option_table[] = {
    {LM_OPTION(compare_options, format, LM_OPT_CHOICE), "text", "of the table on stdout", .choices = format_names},
    {LM_OPTION(compare_options, columns, LM_OPT_TEXT), NULL,
     "show only these, of run, method, lr, seeds, trainable, tokens, perplexity, published, state, memory, speed and "
     "hours",
     "A,B"},
    {LM_OPTION(compare_options, table_width, LM_OPT_REAL), "4.6", "in inches, which a LaTeX table is fitted to",
     .min = 2, .max = 100},
    {NULL},
};

static const lm_option comparison_table[] = {
    {LM_OPTION(lm_comparison_options, best, LM_OPT_SWITCH), NULL,
     "keep each method's best setting at each model size, and warn if it is on the edge of its grid"},
    {LM_OPTION(lm_comparison_options, by_size, LM_OPT_SWITCH), NULL, "show methods as rows and model sizes as columns"},
    {LM_OPTION(lm_comparison_options, val_set, LM_OPT_TEXT), NULL,
     "use the scores on this named validation set; by default those on a run's first or unnamed one", "NAME"},
    {LM_OPTION(lm_comparison_options, label, LM_OPT_TEXT), NULL,
     "call a method or a run TEXT in the table and in the figures; NAME may have wildcards, and the labels' order is "
     "the legends'",
     "NAME=TEXT", .is_repeatable = true},
    {LM_OPTION(lm_comparison_options, legacy_rows, LM_OPT_COUNT), NULL,
     "the sequences in a batch of the papers' loop, for the published-style perplexity; by default a run's global "
     "batch, for which it is exact",
     .min = 1},
    {NULL},
};

/* This returns false if `seen` has the folder already, under any path. */
static bool add_folder(json_t *seen, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0) return true; /* Reading the run will say why. */
    lm_path key = lm_path_of("%ju %ju", (uintmax_t)info.st_dev, (uintmax_t)info.st_ino);
    return !json_object_get(seen, key.text) && json_object_set_new(seen, key.text, json_true()) == 0;
}

/* A shell's pattern also names logs, pages, and jobs that are only starting. */
static lm_status add_run(lm_comparison *c, json_t *seen, const char *path, lm_error *err) {
    if (!lm_input_may_exist(path)) return lm_refuse(err, "%s: no such folder; name a run's --save_dir", path);
    if (!lm_input_may_exist(lm_path_join(path, LM_SETTINGS_FILE).text)) {
        lm_comparison_warn(c, "%s: has no " LM_SETTINGS_FILE ", so it is left out", path);
        return LM_OK;
    }
    return add_folder(seen, path) ? lm_record_read(&c->runs[c->run_count++], path, c->options.val_set, err) : LM_OK;
}

/* Another set's score must not stand in for the one that --val_set names. */
static lm_status keep_runs_with_set(lm_comparison *c, lm_error *err) {
    const char *name;
    json_t *names = json_object(), *hash;
    int kept = 0;
    for (lm_record *run = c->runs; run < c->runs + c->run_count; run++) {
        json_t *hashes = json_object_get(run->settings, LM_VAL_SET_HASHES_KEY);
        json_object_update(names, hashes);
        if (run->evaluation_count > 0 || json_object_get(hashes, run->val_set)) {
            c->runs[kept++] = *run;
        } else {
            lm_comparison_warn(c, "%s: has no validation set called %s, so it is left out", run->path, run->val_set);
            lm_record_free(run);
        }
    }
    c->run_count = kept;
    lm_path list = {""};
    json_object_foreach(names, name, hash) list = lm_path_of("%s %s", list.text, name);
    json_decref(names);
    if (kept > 0) return LM_OK;
    return lm_refuse(err, "--val_set %s: no run has a validation set of that name; %s%s", c->options.val_set,
                     list.text[0] ? "choose from" : "name one with lm-train --val_data_path NAME=PATH", list.text);
}

static lm_status read_runs(lm_comparison *c, const lm_command *command, lm_error *err) {
    json_t *seen = json_object();
    lm_status status = LM_OK;
    c->runs = lm_alloc(command->operand_count, sizeof *c->runs);
    for (int i = 0; i < command->operand_count && !status; i++)
        status = add_run(c, seen, command->operands[i], err);
    json_decref(seen);
    return status;
}

static lm_status compare(lm_comparison *c, const lm_command *command, const compare_options *o, lm_error *err) {
    if (command->operand_count == 0) return lm_refuse(err, "no run is named; give the --save_dir of each");
    if (command->operand_count > MAX_RUNS)
        return lm_refuse(err, "%d runs are over the limit of %d; name fewer", command->operand_count, MAX_RUNS);
    LM_TRY(lm_exports_check(&o->exports, err));
    if (!o->exports.figures) lm_command_log_idle(command, lm_figure_option_table, "there is no --figures");
    LM_TRY(lm_table_columns_parse(&c->columns, o->columns, err));
    c->table_width = o->table_width;
    LM_TRY(read_runs(c, command, err));
    if (c->run_count == 0)
        return lm_refuse(err, "%s: has no " LM_SETTINGS_FILE "; name the --save_dir of each run, as in runs/*",
                         command->operands[0]);
    if (c->options.val_set) LM_TRY(keep_runs_with_set(c, err));
    lm_comparison_make_rows(c);
    lm_comparison_label_rows(c);
    lm_comparison_find_sizes(c);
    lm_comparison_find_best(c);
    lm_comparison_find_warnings(c);
    LM_TRY(lm_comparison_apply_labels(c, err));
    LM_TRY(lm_exports_write(&o->exports, c, err));
    lm_write_table(stdout, c, o->format);
    LM_TRY(lm_flush_results(err));
    for (size_t i = 0; i < json_array_size(c->warnings); i++)
        lm_log("warning: %s", json_string_value(json_array_get(c->warnings, i)));
    return LM_OK;
}

static const char BEST_NOTES[] =
    "Runs share a row if they differ only in their seeds. Names, tags and the intervals of saving and evaluating do "
    "not count. The data and the tokenizer count by their hashes, so the same tokens in other shards are other "
    "data. First weights count by the step and the settings of the run that saved them, so seeds that each continue "
    "their own run share a row.\n"
    "--best compares settings that have the same model, data, first weights, token budget, layers, optimizer and "
    "memory cost. It uses their mean final perplexity on the seeds that all of them have. Unfinished settings take "
    "no part, unless none has finished.\n"
    "--by_size names a size after its stock config, such as 60M, or else by its parameters. Where a method has several "
    "rows, it joins those of one recipe, and the others by the order of their ranks. --columns method,perplexity shows "
    "what was joined.\n"
    "A run has diverged if it ended on values that were not finite. So has a finished run whose loss once rose 5% "
    "above the first step's and whose validation loss is no better than chance, or whose training perplexity was "
    "over twice the first step's throughout its last tenth.\n"
    "The published-style perplexity is an estimate for an unfinished run, for a run of the first release, and for "
    "another --legacy_rows. If a run's validation data changed, only the scores that match its last one are used.\n"
    "Runs of the first release did not record the size of the optimizer's state. They are known by the config in "
    "their newest checkpoint, so keep that. Those with 8-bit optimizers share no row with later runs.\n"
    "The limits are 1,000 runs, and 16 MiB for a line of metrics.\n";

static const char TABLE_NOTES[] =
    "The CSV has the columns run, method, lr, lr_option, seeds, trainable_parameters, tokens, slots, progress, "
    "perplexity, perplexity_std, eval_update, diverged_seeds, published_perplexity, published_is_estimate, "
    "optimizer_state_bytes, peak_memory_bytes, tokens_per_second and device_hours. slots counts tokens with their "
    "padding, progress is the fraction done, and eval_update is the step that was scored. An empty cell or a dash "
    "means that the value is not known.\n"
    "In LaTeX, the lowest perplexity and the smallest state are bold. To fit --table_width, the table takes smaller "
    "letters, then wraps the names, and then moves the larger models to a second tabular.\n";

static const char FILE_NOTES[] =
    "--curves has the columns run, method, lr, seed, step, tokens, seconds, inherited, metric and value. A run with "
    "--continue_from has its parent's curves before its own, with inherited 1. An existing file is replaced only "
    "if it is an earlier one of the same kind.\n";

static const char FIGURE_NOTES[] =
    "By default, the value axis fits the last four fifths of the curves, and perplexities up to 10 times the best; "
    "--xlim 0: shows everything. A setting that diverged or is off the scale sits in a strip above the frame, and a "
    "diverged curve ends in a cross. A curve has at most 256 points, each the mean of a range of steps. The "
    "gradient norm takes the highest value instead, so that spikes show.\n";

lm_status lm_compare(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    compare_options options = {0};
    lm_comparison c = {.warnings = json_array()};
    lm_command command = {
        .program = "lm-eval compare",
        .summary = "Prints a table of runs, finished or not, and draws their curves. Seeds of one setting share a row.",
        .usage = "RUN... [options]",
        .examples = "  lm-eval compare runs/adamw runs/galore\n"
                    "  lm-eval compare runs/* --best --by_size --format latex\n"
                    "  lm-eval compare runs/* --format markdown --html comparison.html\n"
                    "  lm-eval compare runs/* --best --figures paper --label galore_adamw=GaLore --ylim 25:60\n",
        .groups = {{"What is compared", comparison_table, &c.options, .notes = BEST_NOTES},
                   {"Results", option_table, &options, .notes = TABLE_NOTES},
                   {"Files", lm_export_option_table, &options.exports, .notes = FILE_NOTES},
                   {"Figures", lm_figure_option_table, &options.exports.of_figures, .notes = FIGURE_NOTES}},
        .takes_operands = true,
    };
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered && comm->rank == 0) status = compare(&c, &command, &options, err);
    for (int i = 0; i < c.all_row_count; i++) {
        json_decref(c.rows[i].fixed);
        json_decref(c.rows[i].tuned);
        free(c.rows[i].bare_method);
        free(c.rows[i].label);
        free(c.rows[i].method_cell);
        free(c.rows[i].name);
        free(c.rows[i].method);
    }
    for (int i = 0; i < c.run_count; i++)
        lm_record_free(&c.runs[i]);
    free(c.rows);
    free(c.runs);
    json_decref(c.sizes);
    json_decref(c.warnings);
    lm_command_free(&command);
    return lm_agree(comm, status, err);
}
