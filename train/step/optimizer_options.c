/* This file has the options that all optimizers share, and chooses the method that --optimizer names. */
#include <math.h>

#include "common/base/log.h"
#include "train/step/optimizer.h"

static const char *method_names[LM_MAX_METHODS + 1];

#define OPTION(field, type) LM_OPTION(lm_optimizer_options, field, type)

static const lm_option option_table[] = {
    {OPTION(optimizer, LM_OPT_CHOICE), "adamw", "the optimizer", .choices = method_names, .shapes_result = true},
    {OPTION(weight_decay, LM_OPT_REAL), "0",
     "the weight decay of all trained tensors, norm weights and embeddings included; SOAP's default is 0.01",
     .shapes_result = true},
    {OPTION(param_group, LM_OPT_TEXT), NULL,
     "a parameter group, such as 'norm|embed_tokens weight_decay=0': a regular expression for tensor names, and then "
     "any of lr_scale, weight_decay, frozen and target. Repeat the option for more groups. Later groups take "
     "precedence, and the value none drops the earlier ones",
     "GROUP", .is_repeatable = true, .shapes_result = true},
    {OPTION(grad_clipping, LM_OPT_REAL), "0", "clip the gradients to this global norm; 0 is off",
     .shapes_result = true},
    {OPTION(adam_beta1, LM_OPT_REAL), "0.9",
     "Adam's beta1, the decay rate of the first moment; some optimizers have their own default", .shapes_result = true},
    {OPTION(adam_beta2, LM_OPT_REAL), "0.999",
     "Adam's beta2, the decay rate of the second moment; some optimizers have their own default",
     .shapes_result = true},
    {OPTION(adam_eps, LM_OPT_REAL), NULL, "Adam's epsilon; the default depends on the optimizer, and is 1e-8 for AdamW",
     .min = 1e-30, .shapes_result = true},
    {NULL},
};

static const char GROUP_NOTES[] =
    "A run may have 256 parameter groups of 1,024 bytes each, and a resume needs the same ones. Their patterns are "
    "PCRE2's, which reads Python's usual syntax, and hold no spaces. A tensor with lr_scale=0 still counts in the "
    "gradient norm, and a frozen one does not. No group can train a tensor that its form of layer freezes, or decay "
    "one that its optimizer never decays. A group's target overrides --target_modules.\n"
    "--target_modules takes up to 255 bytes. With dense layers, the word lm_head chooses an untied head. A word that "
    "matches nothing is refused, except attention, which the papers' scripts list for other families.\n"
    "ReLoRA's merges and the restarts pass over a layer whose factors are both frozen, and refuse a partly frozen "
    "one, as GoLore's layers do. Under LORO, a layer's two factors need the same settings. With sharding, an "
    "embedding or a head that is frozen or a target stays whole on one rank.\n"
    "--continue_from keeps the optimizer's state only if it has all that the new groups need. Otherwise all state "
    "starts anew, and the log says so.\n";

void lm_optimizer_add_options(lm_optimizer *optimizer, lm_command *command) {
    optimizer->command = command;
    lm_command_add_group(command,
                         (lm_option_group){"Optimizer", option_table, &optimizer->options, .notes = GROUP_NOTES});
    for (int row = 0; lm_methods[row]; row++) {
        assert(row < LM_MAX_METHODS);
        assert(lm_methods[row]->declare && lm_methods[row]->update && "a method needs both");
        assert(!lm_methods[row]->refresh == !lm_methods[row]->refresh_is_due && "a method has both or neither");
        assert(!lm_methods[row]->option_groups[LM_MAX_METHOD_GROUPS] && "the list of groups ends with NULL");
        assert(!lm_methods[row]->main_lr || lm_method_has_option(lm_methods[row], lm_methods[row]->main_lr));
        method_names[row] = lm_methods[row]->name;
        for (int i = 0; lm_methods[row]->option_groups[i]; i++)
            lm_command_add_group(command, *lm_methods[row]->option_groups[i]);
    }
}

static void set_default(lm_command *command, const char *name, double value) {
    if (value > 0) lm_command_set_default(command, name, lm_path_of("%.15g", value).text);
}

lm_status lm_optimizer_resolve(lm_optimizer *optimizer, lm_error *err) {
    lm_optimizer_options *options = &optimizer->options;
    const lm_method *method = optimizer->method = lm_methods[options->optimizer];
    const char *wrong_formula = lm_formulas_check();
    if (wrong_formula) return lm_refuse(err, "%s", wrong_formula);
    set_default(optimizer->command, "lr", method->default_lr);
    set_default(optimizer->command, "weight_decay", method->default_weight_decay);
    set_default(optimizer->command, "adam_beta1", method->default_beta1);
    set_default(optimizer->command, "adam_beta2", method->default_beta2);
    set_default(optimizer->command, "beta1", method->default_momentum);
    if (isnan(options->adam_eps) && method->default_eps > 0)
        options->adam_eps = method->choose_default_eps ? method->choose_default_eps() : method->default_eps;
    if (options->adam_beta1 >= 1 || options->adam_beta2 >= 1)
        return lm_refuse(err, "--adam_beta%d: it is too large; give less than 1", options->adam_beta1 >= 1 ? 1 : 2);
    lm_param_groups groups;
    lm_status status = lm_param_groups_parse(&groups, options->param_group, err);
    lm_param_groups_free(&groups);
    return status;
}

static bool has_group(const lm_method *method, const lm_option_group *group) {
    for (int i = 0; method->option_groups[i]; i++)
        if (method->option_groups[i] == group) return true;
    return false;
}

bool lm_method_has_option(const lm_method *method, const char *name) {
    for (int i = 0; method->option_groups[i]; i++)
        for (const lm_option *option = method->option_groups[i]->options; option->name; option++)
            if (strcmp(option->name, name) == 0) return true;
    return false;
}

double lm_method_schedule_factor(const lm_method *method, const lm_schedule *schedule, int64_t step_number) {
    return method->schedule_factor ? method->schedule_factor(schedule, step_number)
                                   : lm_schedule_factor(schedule, step_number - 1);
}

const char *lm_method_main_lr(const lm_method *method) {
    return method->main_lr ? method->main_lr : "lr";
}

bool lm_method_continues(const lm_method *method, const char *name) {
    for (const lm_method *const *other = lm_methods; *other; other++)
        if (strcmp((*other)->name, name) == 0)
            return (*other)->declare == method->declare && (*other)->update == method->update;
    return false;
}

static const lm_method *first_user(const lm_option_group *group) {
    const lm_method *const *method = lm_methods;
    while (!has_group(*method, group))
        method++;
    return *method;
}

void lm_optimizer_log_notices(const lm_optimizer *optimizer) {
    if (optimizer->method->log_notices) optimizer->method->log_notices(&optimizer->setup);
    bool adam = optimizer->method->default_eps > 0;
    const lm_option_use uses[] = {{"adam_beta1", adam || optimizer->method->default_beta1 > 0},
                                  {"adam_beta2", adam || optimizer->method->default_beta2 > 0},
                                  {"adam_eps", adam},
                                  {NULL}};
    lm_options_log_unused(option_table, &optimizer->options, uses, "optimizer", optimizer->method->name);
    for (const lm_method *const *other = lm_methods; *other; other++)
        for (int i = 0; (*other)->option_groups[i]; i++) {
            const lm_option_group *group = (*other)->option_groups[i];
            if (first_user(group) != *other || has_group(optimizer->method, group)) continue;
            for (const lm_option *option = group->options; option->name; option++)
                if (!lm_option_is_default(option, group->values))
                    lm_log("--%s has no effect under --optimizer %s", option->name, optimizer->method->name);
        }
}
