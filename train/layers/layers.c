#include "train/layers/layers.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "common/base/memory.h"

const lm_peft_model lm_peft_models[] = {
    {"full-rank", "y = W x", LM_LAYERS_DENSE, LM_STAYS},
    {"low-rank", "y = scale B A x", LM_LAYERS_LOW_RANK, LM_MAY_RESTART},
    {"lora", "y = W x + scale B A x, with W frozen", LM_LAYERS_LORA, LM_MAY_RESTART},
    {"relora", "lora, with the factors merged into W every --relora updates", LM_LAYERS_LORA, LM_MERGES},
    {"sltrain", "y = (scale B A + S) x, with S sparse", LM_LAYERS_SLTRAIN, LM_RESTARTS},
    {"golore", "y = W x - B A x, for the golore optimizers", LM_LAYERS_GOLORE, LM_STAYS},
    {"restart_lora", "lora, factored anew every --restart_every updates", LM_LAYERS_LORA, LM_RESTARTS},
    {"restart_sltrain", "sltrain, factored anew every --restart_every updates", LM_LAYERS_SLTRAIN, LM_RESTARTS},
    {"galore", "full-rank, for the galore optimizers", LM_LAYERS_DENSE, LM_STAYS, .names_optimizer = true},
    {"fira", "full-rank, for the fira optimizers", LM_LAYERS_DENSE, LM_STAYS, .names_optimizer = true},
    {"apollo", "full-rank, for the apollo optimizers", LM_LAYERS_DENSE, LM_STAYS, .names_optimizer = true},
    {NULL},
};

static const char *peft_names[LM_COUNT_OF(lm_peft_models)];
static const char *const sp_types[] = {"random", NULL};
static const char *const factor_starts[] = {"usual", "xavier", "alone", NULL};
static const char *const reset_scopes[] = {"factors", "all", NULL};

#define OPTION(field, type) LM_OPTION(lm_layer_options, field, type), .shapes_result = true
#define RATE .max = 0.999

const lm_option lm_layer_option_table[] = {
    {OPTION(peft_model, LM_OPT_CHOICE), .fallback = "full-rank", "the form of the layers", .choices = peft_names},
    {OPTION(rank, LM_OPT_COUNT), .fallback = "32", "of the layers' factors, and of an optimizer's projection",
     .min = 1},
    {OPTION(lora_alpha, LM_OPT_REAL), .help = "the scale is this over the rank; by default 32, or the rank under LORO",
     .min = 1e-9, .max = 1e9},
    {OPTION(train_scaling, LM_OPT_SWITCH), .help = "the scale is tanh of a trained number instead"},
    {OPTION(lora_dropout, LM_OPT_REAL), .fallback = "0", "dropout of the factors' input", RATE},
    {OPTION(factor_init, LM_OPT_CHOICE), .help = "xavier is LORO's default; alone draws both factors beside W = 0",
     .choices = factor_starts},
    {OPTION(sp_ratio, LM_OPT_REAL), .fallback = "0.01", "sltrain: the share of entries in S", .max = 1},
    {OPTION(sp_type, LM_OPT_CHOICE), .fallback = "random", "sltrain: where they lie", .choices = sp_types},
    {OPTION(random_subspace, LM_OPT_SWITCH), .help = "sltrain: freeze A"},
    {OPTION(restart_every, LM_OPT_COUNT),
     .help = "updates between refactorisations; by default none, or --cycle_length"},
    {OPTION(relora, LM_OPT_COUNT), .fallback = "500", "relora: updates between merges", .min = 1},
    {OPTION(reset_optimizer_on_relora, LM_OPT_SWITCH), .fallback = "true", "relora: zero the moments at a reset"},
    {OPTION(optimizer_random_pruning, LM_OPT_REAL), .fallback = "0", "relora: instead zero this share, at random",
     .max = 1},
    {OPTION(optimizer_magnitude_pruning, LM_OPT_REAL), .fallback = "0", "relora: instead zero this share, the smallest",
     .max = 1},
    {OPTION(relora_reset, LM_OPT_CHOICE), .fallback = "factors",
     "relora: reset A and B, every --cycle_length if that is set; or all tensors, at each merge",
     .choices = reset_scopes},
    {LM_OPTION(lm_layer_options, max_lr_after_reset, LM_OPT_REAL), NULL,
     "relora: warn of a higher rate after a reset; by default a tenth of --lr"},
    {OPTION(dropout, LM_OPT_REAL), .help = "of the embedding and of a block's two branches; by default the config's",
     RATE},
    {OPTION(attn_dropout, LM_OPT_REAL), .help = "of the attention weights; by default the config's", RATE},
    {NULL},
};

void lm_layers_add_options(lm_layer_options *options, lm_command *command) {
    for (int i = 0; lm_peft_models[i].name; i++)
        peft_names[i] = lm_peft_models[i].name;
    lm_command_add_group(command, (lm_option_group){"Layers", lm_layer_option_table, options});
}

lm_periods lm_layers_periods(const lm_layer_options *o, const lm_schedule *schedule) {
    const lm_peft_model *model = &lm_peft_models[o->peft_model];
    int64_t cycle = lm_max(0, schedule->cycle_length);
    if (model->cycle == LM_STAYS) return (lm_periods){0};
    if (model->cycle != LM_MERGES) {
        int64_t fallback = model->cycle == LM_RESTARTS ? cycle : 0;
        return (lm_periods){.restart = o->restart_every != LM_UNSET ? o->restart_every : fallback};
    }
    bool resets = o->reset_optimizer_on_relora || o->optimizer_random_pruning > 0 || o->optimizer_magnitude_pruning > 0;
    int64_t period = o->relora_reset == LM_RESET_FACTORS && cycle > 0 ? cycle : o->relora;
    return (lm_periods){.merge = o->relora, .reset = resets ? period : 0};
}

static bool has_scale(lm_layer_form form) {
    return form != LM_LAYERS_DENSE && form != LM_LAYERS_GOLORE;
}

lm_status lm_layers_resolve(lm_layer_options *o, const lm_method *method, const lm_schedule *schedule, lm_error *err) {
    const lm_peft_model *model = &lm_peft_models[o->peft_model];
    if (has_scale(model->form)) {
        if (isnan(o->lora_alpha) && !o->train_scaling) o->lora_alpha = method->plain_factors ? (double)o->rank : 32;
        if (o->factor_init < 0) o->factor_init = method->plain_factors ? LM_FACTORS_XAVIER : LM_FACTORS_USUAL;
    }
    if (model->form == LM_LAYERS_GOLORE && !method->moves_golore_layers)
        return lm_refuse(err,
                         "--peft_model golore: --optimizer %s would never give it a basis; use golore_adamw, "
                         "golore_adamw8bit or golore_sgd",
                         method->name);
    if (model->cycle == LM_MERGES && o->optimizer_random_pruning > 0 && o->optimizer_magnitude_pruning > 0)
        return lm_refuse(err, "--optimizer_random_pruning and --optimizer_magnitude_pruning are two kinds of reset; "
                              "leave one out");
    if (model->form == LM_LAYERS_SLTRAIN && o->random_subspace && lm_layers_periods(o, schedule).restart > 0)
        return lm_refuse(err, "--random_subspace: a restart would change the frozen A; give --restart_every 0");
    return LM_OK;
}

lm_status lm_layers_check_name(const lm_layer_options *o, const lm_method *method, const lm_schedule *schedule,
                               lm_error *err) {
    const lm_peft_model *model = &lm_peft_models[o->peft_model];
    if (model->names_optimizer && strncmp(method->name, model->name, strlen(model->name)) != 0)
        return lm_refuse(err,
                         "--peft_model %s: that method is an optimizer, and this run would train with --optimizer %s; "
                         "give --optimizer %s_adamw, or leave --peft_model out",
                         model->name, method->name, model->name);
    if (strncmp(model->name, "restart_", strlen("restart_")) == 0 && lm_layers_periods(o, schedule).restart == 0)
        return lm_refuse(err,
                         "--peft_model %s: it would never restart; give --restart_every above 0, or --peft_model %s",
                         model->name, model->name + strlen("restart_"));
    return LM_OK;
}

lm_status lm_layers_configure(lm_model_config *config, lm_layer_options *o, lm_error *err) {
    lm_layer_form form = lm_peft_models[o->peft_model].form;
    lm_linear_config *layers = &config->linear;
    *layers = (lm_linear_config){.form = form};
    if (form != LM_LAYERS_DENSE) {
        layers->rank = o->rank;
        layers->scale = !has_scale(form) ? -1 : o->train_scaling ? 1 : o->lora_alpha / (double)o->rank;
        layers->train_scaling = has_scale(form) && o->train_scaling;
        layers->start = has_scale(form) ? (lm_factor_start)o->factor_init : LM_FACTORS_USUAL;
        layers->dropout = form == LM_LAYERS_SLTRAIN ? 0 : o->lora_dropout;
    }
    if (form == LM_LAYERS_SLTRAIN) {
        layers->sp_ratio = o->sp_ratio;
        layers->freeze_a = o->random_subspace;
    }
    if (isnan(o->dropout)) o->dropout = config->dropout;
    if (isnan(o->attn_dropout)) o->attn_dropout = config->attention_dropout;
    config->dropout = o->dropout;
    config->attention_dropout = o->attn_dropout;
    return lm_model_config_check_layers(config, err) ? lm_refuse(err, "--%s", err->message) : LM_OK;
}

void lm_layers_log_notices(const lm_layer_options *o, const lm_method *method, const lm_schedule *schedule) {
    const lm_peft_model *model = &lm_peft_models[o->peft_model];
    bool dense = model->form == LM_LAYERS_DENSE, sparse = model->form == LM_LAYERS_SLTRAIN;
    bool scaled = has_scale(model->form), merges = model->cycle == LM_MERGES;
    const lm_option_use uses[] = {
        {"rank", !dense || method->projection_rank},
        {"lora_alpha", scaled},
        {"train_scaling", scaled},
        {"factor_init", scaled},
        {"lora_dropout", !dense && !sparse},
        {"sp_ratio", sparse},
        {"random_subspace", sparse},
        {"restart_every", model->cycle >= LM_MAY_RESTART},
        {"relora", merges},
        {"reset_optimizer_on_relora", merges},
        {"optimizer_random_pruning", merges},
        {"optimizer_magnitude_pruning", merges},
        {"relora_reset", merges},
        {"max_lr_after_reset", merges},
        {NULL},
    };
    lm_options_log_unused(lm_layer_option_table, o, uses, "peft_model", model->name);
    lm_periods periods = lm_layers_periods(o, schedule);
    if (scaled && o->train_scaling && !isnan(o->lora_alpha)) lm_log("--lora_alpha has no effect under --train_scaling");
    if (periods.reset > 0 && periods.reset != periods.merge)
        lm_log("the optimizer is reset every --cycle_length updates, which is not every merge of --relora");
    if (periods.merge >= schedule->num_training_steps - schedule->origin)
        lm_log("--relora is %" PRId64 ", so the run ends before its first merge", periods.merge);
}
