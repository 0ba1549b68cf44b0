/* Resolves what the options say together. */
#include "train/options/options.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/agreement.h"
#include "train/options/length.h"

/* A recipe's period that equals another of its periods, or stands in for it, follows the user's value of that one. */
static lm_status follow_periods(lm_command *command, lm_error *err) {
    if (lm_command_source(command, "loro_period") == LM_FROM_RECIPE)
        lm_command_overrule(command, "cycle_length", "loro_period");
    const char *cycle = lm_command_text(command, "cycle_length", LM_FROM_RECIPE);
    const char *merges = lm_command_text(command, "relora", LM_FROM_RECIPE);
    if (!cycle || !merges || strcmp(cycle, merges) != 0) return LM_OK;
    lm_option_source source = lm_command_source(command, "relora");
    if (source <= lm_command_source(command, "cycle_length")) return LM_OK;
    return lm_command_set(command, "cycle_length", lm_command_text(command, "relora", source), source, err);
}

/* The command line beats --config, and that beats --recipe, also where they say one thing with different options. */
static void settle_rivals(lm_command *command) {
    static const char *const rivals[][2] = {
        {"init_from", "continue_from"},
        {"total_batch_size", "gradient_accumulation"},
        {"keep_checkpoints", "keep_only_last_model"},
        {"optimizer_random_pruning", "optimizer_magnitude_pruning"},
    };
    static const char *const models[] = {"init_from", "continue_from", "model_config"};
    for (int i = 0; i < LM_COUNT_OF(rivals); i++) {
        lm_command_overrule(command, rivals[i][0], rivals[i][1]);
        lm_command_overrule(command, rivals[i][1], rivals[i][0]);
    }
    for (int i = 0; i < LM_COUNT_OF(models); i++) {
        lm_command_overrule(command, models[i], "model_config");
        for (const lm_option *size = lm_shape_option_table; size->name; size++)
            lm_command_overrule(command, models[i], size->name);
    }
    lm_command_overrule(command, "num_training_steps", "max_train_tokens");
    if (lm_command_source(command, "max_epochs") != LM_FROM_RECIPE) return; /* a user's own bound holds */
    lm_command_overrule(command, "num_training_steps", "max_epochs");
    lm_command_overrule(command, "max_train_tokens", "max_epochs");
}

/* Afterwards total_batch_size alone fixes the update, so saved settings mean the same on any number of ranks. */
static lm_status resolve_batch(lm_train_options *o, int ranks, lm_error *err) {
    if (o->total_batch_size > LM_MAX_BATCH_SEQUENCES)
        return lm_refuse(err, "--total_batch_size: %" PRId64 " rows are too many; give at most %d", o->total_batch_size,
                         LM_MAX_BATCH_SEQUENCES);
    bool accumulation_given = o->gradient_accumulation != LM_UNSET;
    if (o->batch_size == LM_AUTO && (o->total_batch_size == LM_UNSET || accumulation_given))
        return lm_refuse(
            err, "--batch_size auto: the rows of an update must not depend on the memory; give --total_batch_size%s",
            accumulation_given ? ", and leave --gradient_accumulation out" : "");
    if (o->batch_size == LM_UNSET && ((o->total_batch_size == LM_UNSET && !o->plan) || accumulation_given))
        return lm_refuse(err, "--batch_size is missing; give it, or --total_batch_size alone");
    if (o->batch_size < 1) return LM_OK;
    double product = (double)o->batch_size * (double)(accumulation_given ? o->gradient_accumulation : 1) * ranks;
    if (o->total_batch_size == LM_UNSET && product > LM_MAX_BATCH_SEQUENCES)
        return lm_refuse(err, "--batch_size: an update of %.0f rows is over the limit of %d; lower it", product,
                         LM_MAX_BATCH_SEQUENCES);
    if (o->total_batch_size == LM_UNSET) o->total_batch_size = (int64_t)product;
    if (accumulation_given && product != (double)o->total_batch_size)
        return lm_refuse(err,
                         "--gradient_accumulation: with --batch_size and %d ranks it gives %.0f rows, but "
                         "--total_batch_size is %" PRId64 "; leave one out",
                         ranks, product, o->total_batch_size);
    o->gradient_accumulation = LM_UNSET;
    return LM_OK;
}

static bool only_answers(const lm_train_options *o, const lm_command *command) {
    return command->answered || o->list_methods || o->list_recipes;
}

static lm_status read_sources(lm_train_options *o, lm_command *command, int argc, char **argv, lm_error *err) {
    LM_TRY(lm_command_read(command, argc, argv, err));
    if (only_answers(o, command)) return LM_OK;
    LM_TRY(lm_authors_add_sources(&o->authors, command, err));
    return lm_recipe_apply(&o->recipe, command, err);
}

/* Of several --config files, version 1 read only the last, which therefore describes such a run by itself. */
static bool began_with_last_config_only(const lm_train_options *o, const lm_command *command) {
    return o->defaults_version < 2 && command->config_count > 1 && !o->authors.training_config &&
           !lm_config_is_replay(command->configs[0]);
}

static lm_status read_again_with_last_config(lm_train_options *o, lm_optimizer *optimizer, lm_command *command,
                                             int argc, char **argv, lm_error *err) {
    lm_log("only the last --config counts, as in the release that began this run");
    lm_recipe_free(&o->recipe);
    lm_command_free(command);
    lm_train_options_declare(command, o, optimizer);
    command->reads_last_config_only = true;
    return read_sources(o, command, argc, argv, err);
}

static lm_status resolve(lm_train_options *o, lm_optimizer *optimizer, lm_command *command, int ranks, lm_error *err) {
    if (o->defaults_version < LM_DEFAULTS_VERSION)
        LM_TRY(lm_restore_former_defaults(command, &o->recipe, o->defaults_version, err));
    if (!o->plan && o->ranks != LM_UNSET)
        return lm_refuse(err, "--ranks is for --plan; a run has the ranks that mpiexec -n or srun starts");
    if (!o->plan && o->json) return lm_refuse(err, "--json is for --plan; give that too");
    if (o->ranks == LM_UNSET) o->ranks = ranks;
    LM_TRY(lm_authors_translate(o, optimizer, command, err));
    LM_TRY(lm_command_check_required(command, err));
    LM_TRY(lm_length_restate(command, err));
    settle_rivals(command);
    LM_TRY(follow_periods(command, err));
    LM_TRY(lm_translate(o, command, ranks, err));
    if (o->self_test) return LM_OK;
    if (o->self_test_only) return lm_refuse(err, "--self_test_only narrows --self_test; give that too");

    if (!o->model_config && !o->init_from && !o->continue_from)
        return lm_refuse(err, "there is no model; give --recipe, --model_config, --init_from or --continue_from");
    if (o->init_from && o->continue_from)
        return lm_refuse(err, "--init_from and --continue_from both name the first weights; leave one out");
    LM_TRY(resolve_batch(o, (int)o->ranks, err));
    LM_TRY(lm_optimizer_resolve(optimizer, err));
    o->schedule.restart_period = lm_layers_periods(&o->layers, &o->schedule).restart;
    LM_TRY(lm_layers_resolve(&o->layers, optimizer->method, &o->schedule, err));
    if (o->defaults_version < 2) return LM_OK;
    LM_TRY(lm_recipe_check_use(&o->recipe, command, err));
    return lm_layers_check_name(&o->layers, optimizer->method, &o->schedule, err);
}

lm_status lm_train_options_parse(lm_train_options *o, lm_optimizer *optimizer, lm_command *command, const lm_comm *comm,
                                 int argc, char **argv, lm_error *err) {
    lm_train_options_declare(command, o, optimizer);
    LM_TRY(lm_agree(comm, read_sources(o, command, argc, argv, err), err));
    if (only_answers(o, command)) return LM_OK;
    o->defaults_version = lm_stored_defaults_version(o->save_dir, comm);
    if (began_with_last_config_only(o, command))
        LM_TRY(lm_agree(comm, read_again_with_last_config(o, optimizer, command, argc, argv, err), err));
    lm_authors_begin_in_place(o, command, comm);
    return lm_agree(comm, resolve(o, optimizer, command, comm->world_size, err), err);
}
