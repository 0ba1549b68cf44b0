#include "train/options/authors.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/formats/hub_cache.h"
#include "common/formats/save_dir.h"
#include "train/optimizers/parts/projector.h"
#include "train/options/yaml_config.h"

/* These stock recipes hold a trainer's defaults, and also say what its names of optimizers mean. */
static const char RELORA_TRAINER[] = "relora_torchrun", GOLORE_TRAINER[] = "golore";

#define OPTION(field, type) LM_OPTION(lm_authors_options, field, type), NULL
#define ONLY(value)                                                                                                    \
    .choices = (const char *const[]) {                                                                                 \
        (value), NULL                                                                                                  \
    }

static const lm_option option_table[] = {
    {OPTION(training_config, LM_OPT_TEXT), "ReLoRA: read options from a YAML file, on top of --recipe relora_torchrun",
     "FILE"},
    {OPTION(model_name_or_path, LM_OPT_TEXT), "ReLoRA: the same as --init_from, unless another option names the model",
     "DIR"},
    {OPTION(model_revision, LM_OPT_TEXT), "ReLoRA: the Hub revision of --model_name_or_path"},
    {OPTION(megatron_dataset_config, LM_OPT_TEXT), "ReLoRA: this is refused, unless you override it with --data_path",
     "FILE"},
    {OPTION(resume_step, LM_OPT_COUNT), "APOLLO: the step whose checkpoint --continue_from loads"},
    {OPTION(beta2, LM_OPT_REAL), "APOLLO: the same as --adam_beta2. When it is given, --beta1 means --adam_beta1"},
    {OPTION(model_type, LM_OPT_CHOICE), "SPAM: the architecture", ONLY("llama")},
    {OPTION(Golore, LM_OPT_SWITCH),
     "GoLore: with --use_peft, this selects --peft_model golore and the matching golore optimizer"},
    {OPTION(Relora, LM_OPT_SWITCH),
     "GoLore: with --use_peft, this selects LoRA layers that merge every --update_proj_gap steps"},
    {OPTION(momentum, LM_OPT_REAL), "GoLore: the momentum of golore_sgd, which must be 0.9"},
    {OPTION(dampening, LM_OPT_REAL), "GoLore: the dampening of golore_sgd, which must be 0.9"},
    {OPTION(loro_freq, LM_OPT_COUNT), "LORO: the same as --loro_period", .min = 1},
    {OPTION(loro_refresh_freq, LM_OPT_COUNT), "LORO: the same as --loro_period", .min = 1},
    {OPTION(cosine_restart_freq, LM_OPT_COUNT), "LORO: the same as --loro_period", .min = 1},
    {OPTION(loro_attn_rank, LM_OPT_COUNT), "LORO: the same as --rank", .min = 1},
    {OPTION(loro_mlp_rank, LM_OPT_COUNT), "LORO: the same as --rank", .min = 1},
    {OPTION(loro_scope, LM_OPT_CHOICE), "LORO: the linear layers that are low-rank", ONLY("all")},
    {OPTION(loro_type, LM_OPT_CHOICE), "LORO: the update rule", ONLY("loro")},
    {OPTION(loro_refresh, LM_OPT_CHOICE), "LORO: the optimizer state that an exact update clears", ONLY("all")},
    {OPTION(loro_init, LM_OPT_CHOICE), "LORO: the same as --factor_init", ONLY("xavier")},
    {OPTION(loro_lr_scaler, LM_OPT_CHOICE), "LORO: -1 multiplies the factors' learning rate by rank / hidden_size",
     ONLY("-1")},
    {OPTION(cosine_restart_warmup, LM_OPT_CHOICE), "LORO: the steps in each warm-up of cosine_loro", ONLY("5")},
    {NULL},
};

#define REFUSED(name, value, reason) #name, LM_OPT_IGNORED, .help = (reason), .value_name = (value), .is_refused = true

static const char QUANTIZES[] = "lm-train has no quantized weights, activations or projectors; leave it out";
static const char WITHDRAWN[] = "ReLoRA's authors withdrew this kind of reset; give --optimizer_magnitude_pruning";

static const lm_option refused_options[] = {
    {REFUSED(weight_quant, NULL, QUANTIZES)},
    {REFUSED(act_quant, NULL, QUANTIZES)},
    {REFUSED(proj_quant, NULL, QUANTIZES)},
    {REFUSED(fp4, NULL, QUANTIZES)},
    {REFUSED(real_fp4, NULL, QUANTIZES)},
    {REFUSED(quantize, "NAME", QUANTIZES)},
    {REFUSED(keep_first_opt_rows, "N", WITHDRAWN)},
    {REFUSED(svd_optimizer_on_relora, "N", WITHDRAWN)},
    {REFUSED(skip_batches, "LIST", "lm-train skips only steps that are not finite; leave it out")},
    {REFUSED(loro_mlp_dense, NULL, "low-rank layers take all of a block's matrices here; leave it out")},
    {REFUSED(lr_jag_after_warmup, NULL, "cosine_loro has its ramps during the warm-up too; leave it out")},
    {NULL},
};

static const char NOTES[] =
    "ReLoRA: the file of --training_config is one YAML mapping of at most 16 MiB, whose values are scalars or lists "
    "of scalars. It overrides --config, and the command line overrides it. Under --recipe relora_torchrun, "
    "--optimizer adam means adamw, adam_zero also means --sharding optimizer, and --relora is the default of "
    "--cycle_length.\n"
    "APOLLO: --continue_from may name the run's own --save_dir. The run then starts from --model_config if that "
    "folder holds no checkpoint, and resumes otherwise.\n"
    "SPAM: with --optimizer SPAM, the warm-up after a reset lasts --warmup_steps unless --warmup_epoch is given. "
    "With that name or stablespam, --update_proj_gap means --update_gap.\n"
    "LORO: flags that stand for the same option must be equal. Their rank is 128 by default, and with --scheduler "
    "cosine_restart, --lr_adjust_steps is 0 by default.\n"
    "GoLore: --Golore, --Relora, --base_dir and --with_tracking each imply --recipe golore. Its script trains for "
    "5,000 --num_extra_training_steps, while its README and the recipe golore_60m have none.\n";

void lm_authors_add_options(lm_authors_options *options, lm_command *command) {
    lm_command_add_group(
        command, (lm_option_group){"Flags of the papers' own training scripts", option_table, options, true, NOTES});
    lm_command_add_group(command,
                         (lm_option_group){"Flags of those scripts that are refused, unless they are false or 0",
                                           refused_options, NULL, true});
}

static bool is_written_as(const lm_command *command, const char *name, const char *value) {
    const char *written = lm_command_written(command, name);
    return written && strcasecmp(written, value) == 0;
}

static lm_status read_training_config(lm_command *command, const char *path, lm_error *err) {
    lm_config config = {path};
    LM_TRY(lm_yaml_config_load(&config.file, path, err));
    json_object_del(config.file, "training_config"); /* The copy that ReLoRA's trainer saves names its original. */
    return lm_command_add_config(command, config, err);
}

static const char *trainer_of(const lm_authors_options *a, const lm_command *command) {
    if (a->Golore || a->Relora || lm_command_given(command, "base_dir") || lm_command_given(command, "with_tracking"))
        return GOLORE_TRAINER;
    return a->training_config ? RELORA_TRAINER : NULL;
}

lm_status lm_authors_add_sources(const lm_authors_options *a, lm_command *command, lm_error *err) {
    if (a->training_config) LM_TRY(read_training_config(command, a->training_config, err));
    const char *trainer = trainer_of(a, command);
    for (int i = 0; i < command->config_count; i++)
        if (lm_config_is_replay(command->configs[i])) trainer = NULL;
    /* The recipe "relora" is that of main.py, which has none of these flags. */
    if (trainer && is_written_as(command, "recipe", "relora")) lm_command_unset(command, "recipe");
    if (!trainer || lm_command_given(command, "recipe")) return LM_OK;
    return lm_command_set(command, "recipe", trainer, LM_FROM_RECIPE, err);
}

/* This gives our option this value, with the strength of their flag. One source cannot give it two values. */
static lm_status set_for(lm_command *command, const char *theirs, const char *ours, const char *value, lm_error *err) {
    lm_option_source source = lm_command_source(command, theirs);
    if (source == lm_command_source(command, ours) && !is_written_as(command, ours, value))
        return lm_refuse(err, "--%s stands for --%s %s, but that is given as %s; leave one out", theirs, ours, value,
                         lm_command_written(command, ours));
    return lm_command_set(command, ours, value, source, err);
}

static lm_status pass_on(lm_command *command, const char *theirs, const char *ours, lm_error *err) {
    const char *value = lm_command_written(command, theirs);
    return value ? set_for(command, theirs, ours, value, err) : LM_OK;
}

static lm_option_source stronger(lm_option_source a, lm_option_source b) {
    return a > b ? a : b;
}

/* The option keeps its source. */
static lm_status rewrite(lm_command *command, const char *name, const char *value, lm_error *err) {
    return lm_command_set(command, name, value, stronger(lm_command_source(command, name), LM_FROM_RECIPE), err);
}

/* The value is a default of the trainer's, and so is weaker than anything that the user states. */
static lm_status set_trainers_default(lm_command *command, const char *name, const char *value, lm_error *err) {
    return lm_command_given(command, name) ? LM_OK : lm_command_set(command, name, value, LM_FROM_RECIPE, err);
}

static lm_path text_of_count(int64_t count) {
    return lm_path_of("%" PRId64, count);
}

static lm_status translate_inputs(const lm_train_options *o, lm_command *command, lm_error *err) {
    const lm_authors_options *a = &o->authors;
    lm_option_source named = lm_command_source(command, "model_name_or_path");
    lm_option_source ours =
        stronger(lm_command_source(command, "model_config"),
                 stronger(lm_command_source(command, "init_from"), lm_command_source(command, "continue_from")));
    bool has_revision = a->model_revision && lm_command_source(command, "model_revision") >= stronger(named, ours);
    if (has_revision && (named <= ours || strstr(a->model_name_or_path, "pythia")))
        return lm_refuse(err,
                         "--model_revision %s: needs a LLaMA-style model as --model_name_or_path, and lm-train has no "
                         "Pythia; give a model's folder as --init_from, or give --model_config",
                         a->model_revision);
    if (named > ours) LM_TRY(pass_on(command, "model_name_or_path", "init_from", err));
    if (has_revision && lm_hub_is_meant(o->init_from))
        LM_TRY(rewrite(command, "init_from", lm_path_of("%s@%s", o->init_from, a->model_revision).text, err));
    if (a->megatron_dataset_config &&
        lm_command_source(command, "megatron_dataset_config") >= lm_command_source(command, "data_path"))
        return lm_refuse(err,
                         "--megatron_dataset_config %s: lm-train does not read Megatron's files; run lm-tokenize on "
                         "their text, and give --data_path in its place",
                         a->megatron_dataset_config);
    if (a->resume_step == LM_UNSET) return LM_OK;
    if (!o->continue_from)
        return lm_refuse(err, "--resume_step picks a checkpoint in the folder of --continue_from; give that too");
    return rewrite(command, "continue_from", lm_checkpoint_path(o->continue_from, a->resume_step).text, err);
}

/* GaLore's trainer has --beta1 only for SGD and Adafactor. APOLLO's has --beta2 too, and then both are Adam's. */
static lm_status translate_betas(const lm_method *method, lm_command *command, lm_error *err) {
    if (!lm_command_given(command, "beta2")) return LM_OK;
    LM_TRY(pass_on(command, "beta2", "adam_beta2", err));
    if (method->default_eps == 0 || lm_command_source(command, "beta1") < lm_command_source(command, "beta2"))
        return LM_OK;
    LM_TRY(pass_on(command, "beta1", "adam_beta1", err));
    lm_command_unset(command, "beta1");
    return LM_OK;
}

/* A recipe that has the authors' name for SPAM keeps their ramp when the user names the same optimizer again. */
static bool is_authors_spam(const lm_command *command) {
    const char *in_recipe = lm_command_text(command, "optimizer", LM_FROM_RECIPE);
    return is_written_as(command, "optimizer", "spam") ||
           (is_written_as(command, "optimizer", "spam_adamw") && in_recipe && strcasecmp(in_recipe, "spam") == 0);
}

/* Stable-SPAM's trainer, and SPAM's first, call the period of the resets --update_proj_gap. */
static lm_status translate_spam(const lm_train_options *o, lm_command *command, lm_error *err) {
    bool is_spam = is_authors_spam(command);
    if (!is_spam && !is_written_as(command, "optimizer", "stablespam")) return LM_OK;
    if (lm_command_source(command, "update_proj_gap") >= lm_command_source(command, "optimizer")) {
        LM_TRY(pass_on(command, "update_proj_gap", "update_gap", err));
        lm_command_unset(command, "update_proj_gap");
    }
    if (!is_spam) return LM_OK;
    return set_trainers_default(command, "warmup_epoch", text_of_count(o->schedule.warmup_steps).text, err);
}

static lm_status check_loro_defaults(const lm_command *command, lm_error *err) {
    static const char *const needed[][2] = {
        {"loro_refresh", "all"}, {"loro_lr_scaler", "-1"}, {"loro_freq", "N"}, {"loro_refresh_freq", "N"}};
    for (int i = 0; i < LM_COUNT_OF(needed); i++)
        if (!lm_command_given(command, needed[i][0]))
            return lm_refuse(err,
                             "--optimizer loro_adamw: only the LORO of its authors' scripts is available, and not "
                             "their trainer's default of --%s; give --%s %s",
                             needed[i][0], needed[i][0], needed[i][1]);
    return LM_OK;
}

static lm_status translate_loro_ranks(const lm_authors_options *a, lm_command *command, lm_error *err) {
    enum { THEIR_DEFAULT = 128 };
    int64_t attention = a->loro_attn_rank != LM_UNSET ? a->loro_attn_rank : THEIR_DEFAULT;
    int64_t mlp = a->loro_mlp_rank != LM_UNSET ? a->loro_mlp_rank : THEIR_DEFAULT;
    if (attention != mlp)
        return lm_refuse(err,
                         "--loro_attn_rank %" PRId64 " and --loro_mlp_rank %" PRId64
                         ": all layers have one rank here; give both the same",
                         attention, mlp);
    LM_TRY(pass_on(command, a->loro_attn_rank != LM_UNSET ? "loro_attn_rank" : "loro_mlp_rank", "rank", err));
    return a->loro_scope >= 0 ? set_trainers_default(command, "rank", text_of_count(THEIR_DEFAULT).text, err) : LM_OK;
}

static lm_status translate_loro(const lm_authors_options *a, lm_command *command, lm_error *err) {
    static const char *const names[] = {"loro_freq", "loro_refresh_freq", "cosine_restart_freq"};
    const int64_t periods[] = {a->loro_freq, a->loro_refresh_freq, a->cosine_restart_freq};
    for (int i = 0, first = -1; i < LM_COUNT_OF(names); i++) {
        if (periods[i] == LM_UNSET) continue;
        if (first < 0) LM_TRY(pass_on(command, names[first = i], "loro_period", err));
        if (periods[i] != periods[first])
            return lm_refuse(err,
                             "--%s and --%s: exact steps, resets and ramps have one period here; give both the same",
                             names[first], names[i]);
    }
    if (is_written_as(command, "scheduler", "cosine_restart")) {
        if (a->cosine_restart_freq == LM_UNSET)
            return lm_refuse(err,
                             "--scheduler cosine_restart is LORO's, and needs --cosine_restart_freq; give that, or "
                             "for ReLoRA's give cosine_restarts");
        LM_TRY(set_trainers_default(command, "lr_adjust_steps", "0", err));
    }
    if (a->loro_scope >= 0) {
        if (is_written_as(command, "optimizer", "loro_adamw")) LM_TRY(check_loro_defaults(command, err));
        LM_TRY(set_for(command, "loro_scope", "peft_model", "low-rank", err));
    }
    LM_TRY(pass_on(command, "loro_init", "factor_init", err));
    return translate_loro_ranks(a, command, err);
}

/* GoLore's trainer steps its layers with a plain optimizer, whose part the golore optimizers have here. */
static lm_status translate_golore_layers(const lm_method *method, lm_command *command, lm_error *err) {
    LM_TRY(set_for(command, "Golore", "peft_model", "golore", err));
    if (strcmp(method->name, "adamw") == 0) return rewrite(command, "optimizer", "golore_adamw", err);
    return strcmp(method->name, "adam8bit") == 0 ? rewrite(command, "optimizer", "golore_adamw8bit", err) : LM_OK;
}

/* The ReLoRA baseline of GoLore's trainer multiplies B A by --scale, and never resets the optimizer. */
static lm_status translate_golores_relora(const lm_train_options *o, lm_command *command, lm_error *err) {
    LM_TRY(set_for(command, "Relora", "peft_model", "relora", err));
    LM_TRY(pass_on(command, "update_proj_gap", "relora", err));
    LM_TRY(set_trainers_default(command, "reset_optimizer_on_relora", "false", err));
    double alpha = lm_projector_settings.galore_scale * (double)o->peft.rank;
    lm_command_unset(command, "update_proj_gap");
    lm_command_unset(command, "galore_scale");
    return set_trainers_default(command, "lora_alpha", lm_path_of("%.17g", alpha).text, err);
}

static lm_status translate_golore(const lm_train_options *o, const lm_method *method, lm_command *command,
                                  lm_error *err) {
    const lm_authors_options *a = &o->authors;
    if ((!isnan(a->momentum) && a->momentum != 0.9) || (!isnan(a->dampening) && a->dampening != 0.9))
        return lm_refuse(err,
                         "--momentum and --dampening are 0.9 in golore_sgd; leave them out, or for --optimizer sgd "
                         "give --beta1");
    bool gives_momentum = !isnan(a->momentum) || !isnan(a->dampening);
    if (strcmp(method->name, "sgd") == 0 &&
        (gives_momentum || strcmp(lm_recipe_stock_name(&o->recipe).text, GOLORE_TRAINER) == 0))
        return lm_refuse(err, "--optimizer sgd: GoLore's trainer dampens its momentum, and lm-train's sgd does not; "
                              "leave that trainer's flags and recipe out, and give --beta1 0.9 at a tenth of the --lr");
    if (!a->Golore && !a->Relora) return LM_OK;
    if (!o->foreign.use_peft || (a->Golore && a->Relora))
        return lm_refuse(err, "--Golore and --Relora choose the layers of --use_peft; give that, with one of the two");
    lm_command_unset(command, "use_peft");
    return a->Golore ? translate_golore_layers(method, command, err) : translate_golores_relora(o, command, err);
}

/* In ReLoRA's trainer, adam and adam_zero are AdamW, and the schedule's cycle is that of the merges. */
static lm_status translate_relora(const lm_train_options *o, bool is_its_trainer, lm_command *command, lm_error *err) {
    if (is_written_as(command, "optimizer", "adam_zero") && o->memory.sharding == LM_SHARD_NONE &&
        lm_command_source(command, "sharding") <= lm_command_source(command, "optimizer"))
        LM_TRY(lm_command_set(command, "sharding", "optimizer", lm_command_source(command, "optimizer"), err));
    if (!is_its_trainer) return LM_OK;
    if (is_written_as(command, "optimizer", "adam")) LM_TRY(rewrite(command, "optimizer", "adamw", err));
    if (!o->foreign.use_peft || !lm_command_given(command, "relora")) return LM_OK;
    return set_trainers_default(command, "cycle_length", lm_command_written(command, "relora"), err);
}

/* A trainer's recipe has defaults for all of its methods, which a run of another would report as set in vain. */
static void drop_idle_defaults(const lm_train_options *o, const lm_method *method, lm_command *command) {
    bool has_factors = o->foreign.use_peft || lm_command_given(command, "peft_model");
    if (lm_command_source(command, "rank") == LM_FROM_RECIPE && !has_factors && !method->projection_rank)
        lm_command_unset(command, "rank");
    if (lm_command_source(command, "factor_init") == LM_FROM_RECIPE && !has_factors)
        lm_command_unset(command, "factor_init");
    if (lm_command_source(command, "rand_ratio") == LM_FROM_RECIPE && !lm_method_has_option(method, "rand_ratio"))
        lm_command_unset(command, "rand_ratio");
}

lm_status lm_authors_translate(lm_train_options *o, lm_error *err) {
    lm_command *command = &o->command;
    lm_path recipe = lm_recipe_stock_name(&o->recipe);
    bool is_relora_trainer = strcmp(recipe.text, RELORA_TRAINER) == 0;
    const int *row = &o->optimizer.options.optimizer; /* Some calls below change it. */
    LM_TRY(translate_inputs(o, command, err));
    LM_TRY(translate_betas(lm_methods[*row], command, err));
    LM_TRY(translate_spam(o, command, err));
    LM_TRY(translate_loro(&o->authors, command, err));
    LM_TRY(translate_golore(o, lm_methods[*row], command, err));
    LM_TRY(translate_relora(o, is_relora_trainer, command, err));
    if (is_relora_trainer || strcmp(recipe.text, GOLORE_TRAINER) == 0) drop_idle_defaults(o, lm_methods[*row], command);
    return LM_OK;
}

/* The folder need not exist yet, so its two paths are also compared as texts, without their last slashes. */
static bool names_same_folder(const char *a, const char *b) {
    return lm_same_file(a, b) || strcmp(lm_path_join(a, ".").text, lm_path_join(b, ".").text) == 0;
}

static bool holds_no_model(const char *folder) {
    int64_t step;
    return lm_save_dir_newest_step(&step, folder, &(lm_error){0}) == LM_OK && step < 0 &&
           !lm_path_exists(lm_path_join(folder, LM_CONFIG_FILE).text);
}

void lm_authors_begin_in_place(lm_train_options *o, const lm_comm *comm) {
    if (!o->continue_from || !o->save_dir || !o->model_config || o->authors.resume_step != LM_UNSET) return;
    bool begins = comm->rank == 0 && names_same_folder(o->continue_from, o->save_dir) && holds_no_model(o->save_dir);
    lm_comm_broadcast(comm, &begins, sizeof begins, 0);
    if (!begins) return;
    lm_log("--continue_from is this run's --save_dir, which has no checkpoint yet, so the run begins");
    lm_command_unset(&o->command, "continue_from");
}

void lm_authors_log_notices(const lm_train_options *o) {
    const lm_command *command = &o->command;
    if (!is_authors_spam(command)) return;
    const char *ramp = lm_command_written(command, "warmup_epoch");
    if (lm_command_source(command, "warmup_epoch") == LM_FROM_RECIPE)
        lm_log("SPAM ramps for %s steps after a reset, as its authors' trainer does; their scripts give --warmup_epoch "
               "150",
               ramp);
    else
        lm_log("SPAM ramps for --warmup_epoch %s after a reset; its authors' trainer ignores that flag, and would ramp "
               "for the %" PRId64 " of --warmup_steps",
               ramp, o->schedule.warmup_steps);
}
