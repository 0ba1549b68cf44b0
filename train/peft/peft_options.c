#include "train/peft/peft_options.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/model/config/layers_key.h"

static const lm_peft_model optimizer_labels[] = {
    {"galore", "full-rank, for the galore optimizers"},
    {"fira", "full-rank, for the fira optimizers"},
    {"apollo", "full-rank, for the apollo optimizers"},
};

enum { MAX_CHOICES = LM_MAX_FORMS * LM_MAX_PEFT_MODELS + LM_COUNT_OF(optimizer_labels) };

static lm_peft_choice choices[MAX_CHOICES + 1];
static const char *choice_names[MAX_CHOICES + 1];
static const char *const factor_inits[] = {"usual", "xavier", "alone", NULL};
static const char *const reset_scopes[] = {"factors", "all", NULL};

#define OPTION(field, type) LM_OPTION(lm_peft_options, field, type), .shapes_result = true
#define PROBABILITY .max = 0.999

static const lm_option option_table[] = {
    {OPTION(peft_model, LM_OPT_CHOICE), .fallback = "full-rank",
     "the form of the linear layers in the transformer blocks", .choices = choice_names},
    {OPTION(target_modules, LM_OPT_TEXT),
     .help = "apply --peft_model and the optimizer's matrix rule, such as GaLore's projection, only to the linear "
             "layers whose names contain one of these words, such as attn or q_proj,v_proj. The default is all linear "
             "layers of the blocks",
     .value_name = "WORDS", .takes_words = true},
    {OPTION(rank, LM_OPT_COUNT), .fallback = "32",
     "the rank of low-rank layers, and of an optimizer's projection. LDAdam's default is 16, and --list_methods shows "
     "the forms that have their own",
     .min = 1},
    {OPTION(lora_alpha, LM_OPT_REAL),
     .help = "the product of the factors, BA, is multiplied by lora_alpha / rank; the default is 32, or the rank under "
             "LORO",
     .min = 1e-9, .max = 1e9},
    {OPTION(train_scaling, LM_OPT_SWITCH),
     .help = "multiply BA by tanh of a trained scalar, instead of by lora_alpha / rank"},
    {OPTION(lora_dropout, LM_OPT_REAL), .fallback = "0", "the dropout probability of the input to the factors",
     PROBABILITY},
    {OPTION(factor_init, LM_OPT_CHOICE),
     .help = "how A and B are initialized: usual is the form's own rule, xavier (LORO's default) draws both from "
             "Xavier's normal distribution, and alone draws both from Kaiming's uniform one and sets W to 0",
     .choices = factor_inits},
    {OPTION(restart_every, LM_OPT_COUNT),
     .help = "the steps between restarts, which factor BA anew by an SVD and clear the optimizer state. The default is "
             "none, or --cycle_length for sltrain, restart_sltrain and restart_lora"},
    {OPTION(relora, LM_OPT_COUNT), .fallback = "500", "relora: the steps between merges of BA into W", .min = 1},
    {OPTION(reset_optimizer_on_relora, LM_OPT_SWITCH), .fallback = "true",
     "relora: an optimizer reset sets all moments to 0"},
    {OPTION(optimizer_random_pruning, LM_OPT_REAL), .fallback = "0",
     "relora: a reset zeroes only this fraction of the moments, chosen at random", .max = 1},
    {OPTION(optimizer_magnitude_pruning, LM_OPT_REAL), .fallback = "0",
     "relora: a reset zeroes only this fraction of the moments, the smallest ones", .max = 1},
    {OPTION(relora_reset, LM_OPT_CHOICE), .fallback = "factors",
     "relora: whose optimizer state is reset. factors resets that of A and B, every --cycle_length steps or else at "
     "each merge; all resets every tensor's at each merge",
     .choices = reset_scopes},
    {LM_OPTION(lm_peft_options, max_lr_after_reset, LM_OPT_REAL), NULL,
     "relora: warn if the learning rate after a reset is above this; the default is a tenth of --lr"},
    {OPTION(dropout, LM_OPT_REAL),
     .help =
         "the dropout probability after the embedding, the attention and the MLP; the default is the model config's",
     PROBABILITY},
    {OPTION(attn_dropout, LM_OPT_REAL),
     .help = "the dropout probability of the attention weights; the default is the model config's", PROBABILITY},
    {NULL},
};

const lm_peft_choice *lm_peft_choices(void) {
    if (choices[0].model.name) return choices;
    int count = 0;
    for (int row = 0; lm_linear_forms[row]; row++) {
        const lm_linear_form *form = lm_linear_forms[row];
        assert(form->declare && ((form->forward && form->backward) || (form->group_forward && form->group_backward)));
        assert((row == 0 || form->merge || form->why_unmergeable) && "a form can be merged, or says why not");
        if (!form->peft_models[0].name) choices[count++] = (lm_peft_choice){{form->name, form->summary}, row};
        for (int i = 0; i < LM_MAX_PEFT_MODELS && form->peft_models[i].name; i++)
            choices[count++] = (lm_peft_choice){form->peft_models[i], row};
    }
    for (int i = 0; i < LM_COUNT_OF(optimizer_labels); i++)
        choices[count++] = (lm_peft_choice){optimizer_labels[i], .names_optimizer = true};
    return choices;
}

const lm_peft_model *lm_peft_model_of(const lm_peft_options *o) {
    return &lm_peft_choices()[o->peft_model].model;
}

const lm_linear_form *lm_peft_form(const lm_peft_options *o) {
    return lm_linear_forms[lm_peft_choices()[o->peft_model].form];
}

/* Forms that name the same table of options share the values of the first. */
static int row_of_options(const lm_linear_form *form) {
    int row = 0;
    while (lm_linear_forms[row]->options != form->options)
        row++;
    return row;
}

void lm_peft_add_options(lm_peft_options *options, lm_command *command) {
    static char titles[LM_MAX_FORMS][64];
    for (int i = 0; lm_peft_choices()[i].model.name; i++)
        choice_names[i] = choices[i].model.name;
    lm_command_add_group(command, (lm_option_group){"Low-rank linear layers, and dropout", option_table, options});
    for (int row = 0; lm_linear_forms[row]; row++) {
        const lm_linear_form *form = lm_linear_forms[row];
        snprintf(titles[row], sizeof titles[row], "Linear layers of the form %s", form->name);
        if (form->options)
            lm_command_add_group(command, (lm_option_group){titles[row], form->options, &options->of_forms[row]});
    }
}

lm_status lm_peft_follow_periods(lm_command *command, lm_error *err) {
    if (lm_command_source(command, "loro_period") == LM_FROM_RECIPE)
        lm_command_overrule(command, "cycle_length", "loro_period");
    const char *cycle = lm_command_text(command, "cycle_length", LM_FROM_RECIPE);
    const char *merges = lm_command_text(command, "relora", LM_FROM_RECIPE);
    if (!cycle || !merges || strcmp(cycle, merges) != 0) return LM_OK;
    lm_option_source source = lm_command_source(command, "relora");
    if (source <= lm_command_source(command, "cycle_length")) return LM_OK;
    return lm_command_set(command, "cycle_length", lm_command_text(command, "relora", source), source, err);
}

lm_periods lm_peft_periods(const lm_peft_options *o, const lm_schedule *schedule) {
    const lm_peft_model *model = lm_peft_model_of(o);
    int64_t cycle = lm_max(0, schedule->cycle_length);
    if (model->cycle == LM_NO_CYCLE) return (lm_periods){0};
    if (model->cycle != LM_MERGES) {
        int64_t fallback = model->cycle == LM_RESTARTS ? cycle : 0;
        return (lm_periods){.restart = o->restart_every != LM_UNSET ? o->restart_every : fallback};
    }
    bool resets = o->reset_optimizer_on_relora || o->optimizer_random_pruning > 0 || o->optimizer_magnitude_pruning > 0;
    int64_t period = o->relora_reset == LM_RESET_FACTORS && cycle > 0 ? cycle : o->relora;
    return (lm_periods){.merge = o->relora, .reset = resets ? period : 0};
}

static bool begins_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static lm_status refuse_optimizer(const lm_linear_form *form, const lm_method *method, lm_error *err) {
    lm_path names = {0};
    for (const lm_method *const *other = lm_methods; *other; other++)
        if (begins_with((*other)->name, form->basis_optimizer))
            names = lm_path_of("%s%s%s", names.text, names.text[0] ? " or " : "", (*other)->name);
    return lm_refuse(err, "--peft_model %s: --optimizer %s would never give it a basis; use %s", form->name,
                     method->name, names.text);
}

static void derive_lora_alpha(lm_peft_options *o) {
    if (lm_peft_form(o)->has_scale && isnan(o->lora_alpha) && !o->train_scaling)
        o->lora_alpha = o->default_scale > 0 ? o->default_scale * (double)o->rank : 32;
}

lm_status lm_peft_resolve(lm_peft_options *o, const lm_command *command, const lm_method *method, lm_error *err) {
    const lm_linear_form *form = lm_peft_form(o);
    if (form->default_rank && !lm_command_given(command, "rank")) o->rank = LM_UNSET;
    if (method->default_rank > 0 && !form->has_rank && !lm_command_given(command, "rank"))
        o->rank = method->default_rank;
    o->default_scale = method->default_factor_scale;
    if (o->rank != LM_UNSET) derive_lora_alpha(o);
    if (form->has_scale && o->factor_init < 0) o->factor_init = (int)method->default_factor_init;
    if (form->basis_optimizer && !begins_with(method->name, form->basis_optimizer))
        return refuse_optimizer(form, method, err);
    if (lm_peft_model_of(o)->cycle == LM_MERGES && o->optimizer_random_pruning > 0 &&
        o->optimizer_magnitude_pruning > 0)
        return lm_refuse(err, "--optimizer_random_pruning and --optimizer_magnitude_pruning are two kinds of reset; "
                              "leave one out");
    return LM_OK;
}

static lm_linear_config with_own_options(const lm_peft_options *o) {
    const lm_linear_form *form = lm_peft_form(o);
    lm_linear_config linear = lm_linear_config_of(form);
    if (form->options) linear.options = o->of_forms[row_of_options(form)];
    return linear;
}

/* The option to blame is the first that was set and that changes only how the layers are trained. */
static lm_status check_restarts(const lm_peft_options *o, lm_error *err) {
    lm_linear_config linear = with_own_options(o);
    lm_part parts[LM_PARTS];
    lm_linear_describe(parts, (lm_linear){.outputs = 1, .inputs = 1}, &linear);
    if (parts[LM_PART_A].training == LM_TRAINED) return LM_OK;
    const lm_option *option = linear.form->options;
    while (option && option->name &&
           (lm_form_states_option(linear.form, option) || lm_option_is_default(option, &linear.options)))
        option++;
    return lm_refuse(err, "--%s: a restart would change the frozen A; give --restart_every 0",
                     option && option->name ? option->name : "peft_model");
}

lm_status lm_peft_check(const lm_peft_options *o, const lm_method *method, const lm_schedule *schedule, lm_error *err) {
    const char *name = lm_peft_model_of(o)->name;
    if (lm_peft_choices()[o->peft_model].names_optimizer && !begins_with(method->name, name))
        return lm_refuse(err,
                         "--peft_model %s: that method is an optimizer, and this run would train with --optimizer %s; "
                         "give --optimizer %s_adamw, or leave --peft_model out",
                         name, method->name, name);
    if (begins_with(name, "restart_") && lm_peft_periods(o, schedule).restart == 0)
        return lm_refuse(err,
                         "--peft_model %s: it would never restart; give --restart_every above 0, or --peft_model %s",
                         name, name + strlen("restart_"));
    return lm_peft_periods(o, schedule).restart > 0 ? check_restarts(o, err) : LM_OK;
}

/* The config has the words with one comma between them. */
static lm_status choose_layers(lm_linear_config *linear, const char *words, lm_error *err) {
    if (strlen(words) >= sizeof linear->target_modules)
        return lm_refuse(err, "--target_modules: the list is too long; give at most %zu bytes",
                         sizeof linear->target_modules - 1);
    char *out = linear->target_modules;
    for (const char *c = words; *c && !lm_linear_is_dense(linear); c++) {
        if (strchr(LM_MODULE_SEPARATORS, *c)) continue;
        if (out > linear->target_modules && strchr(LM_MODULE_SEPARATORS, c[-1])) *out++ = ',';
        *out++ = *c;
    }
    return LM_OK;
}

lm_status lm_peft_configure(lm_model_config *config, lm_peft_options *o, lm_error *err) {
    const lm_linear_form *form = lm_peft_form(o);
    lm_linear_config *linear = &config->linear;
    if (o->rank == LM_UNSET) o->rank = form->default_rank(config->hidden_size);
    derive_lora_alpha(o);
    *linear = with_own_options(o);
    if (o->target_modules) LM_TRY(choose_layers(linear, o->target_modules, err));
    if (form->has_rank) linear->rank = o->rank;
    if (form->has_dropout) linear->dropout = o->lora_dropout;
    if (form->has_scale) {
        linear->scale = o->train_scaling ? 1 : o->lora_alpha / (double)o->rank;
        linear->train_scaling = o->train_scaling;
        linear->factor_init = (lm_factor_init)o->factor_init;
    }
    if (isnan(o->dropout)) o->dropout = config->dropout;
    if (isnan(o->attn_dropout)) o->attn_dropout = config->attention_dropout;
    config->dropout = o->dropout;
    config->attention_dropout = o->attn_dropout;
    return lm_model_config_check_linear(config, err) ? lm_refuse(err, "--%s", err->message) : LM_OK;
}

static void log_options_of_other_forms(const lm_peft_options *o) {
    for (int row = 0; lm_linear_forms[row]; row++) {
        const lm_option *options = lm_linear_forms[row]->options;
        if (!options || options == lm_peft_form(o)->options || row != row_of_options(lm_linear_forms[row])) continue;
        for (const lm_option *option = options; option->name; option++)
            if (!lm_option_is_default(option, &o->of_forms[row]))
                lm_log("--%s has no effect under --peft_model %s", option->name, lm_peft_model_of(o)->name);
    }
}

void lm_peft_log_notices(const lm_peft_options *o, const lm_method *method, const lm_schedule *schedule) {
    const lm_peft_model *model = lm_peft_model_of(o);
    const lm_linear_form *form = lm_peft_form(o);
    bool merges = model->cycle == LM_MERGES;
    const lm_option_use uses[] = {
        {"rank", form->has_rank || method->projection_rank},
        {"lora_alpha", form->has_scale},
        {"train_scaling", form->has_scale},
        {"factor_init", form->has_scale},
        {"lora_dropout", form->has_dropout},
        {"restart_every", model->cycle >= LM_MAY_RESTART},
        {"relora", merges},
        {"reset_optimizer_on_relora", merges},
        {"optimizer_random_pruning", merges},
        {"optimizer_magnitude_pruning", merges},
        {"relora_reset", merges},
        {"max_lr_after_reset", merges},
        {NULL},
    };
    lm_options_log_unused(option_table, o, uses, "peft_model", model->name);
    log_options_of_other_forms(o);
    lm_periods periods = lm_peft_periods(o, schedule);
    if (form->has_scale && o->train_scaling && !isnan(o->lora_alpha))
        lm_log("--lora_alpha has no effect under --train_scaling");
    if (periods.reset > 0 && periods.reset != periods.merge)
        lm_log("the optimizer is reset every --cycle_length steps, which is not every merge of --relora");
    if (periods.merge >= schedule->num_training_steps - schedule->origin)
        lm_log("--relora is %" PRId64 ", so the run ends before its first merge", periods.merge);
}
