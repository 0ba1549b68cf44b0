/* Parameter groups give some tensors a learning rate, a weight decay or a rule of their own, or freeze them, as
 * PyTorch's param_groups do. A group is a pattern, which is searched in a tensor's name, and then settings. */
#pragma once

#include "common/model/llama.h"

enum { LM_MAX_PARAM_GROUPS = 256, LM_MAX_PARAM_GROUP_BYTES = 1024 };

/* A number that no group sets is NaN, and such a switch is -1. */
typedef struct {
    double lr_scale, weight_decay;
    int frozen, target;
} lm_group_settings;

/* Zeroed, there are no groups. */
typedef struct {
    struct lm_param_group *list;
    int count;
    const char *target_modules; /* The caller sets this after parsing. NULL chooses all layers of the blocks. */
} lm_param_groups;

/* `lines` has one group a line, or is NULL. The groups are to be freed after a failure too. */
LM_CHECKED lm_status lm_param_groups_parse(lm_param_groups *groups, const char *lines, lm_error *err);
void lm_param_groups_free(lm_param_groups *groups);

/* Every group that matches the name applies in order, and a later one wins key by key. */
lm_group_settings lm_param_groups_settings(const lm_param_groups *groups, const char *name);
lm_freezer lm_param_groups_freezer(const lm_param_groups *groups);

/* This chooses the targets of a model that was declared with the groups' freezer: first by target_modules, and then by
 * the groups. It refuses what matches nothing, or cannot be honoured. */
LM_CHECKED lm_status lm_param_groups_apply(const lm_param_groups *groups, lm_model *model, lm_error *err);
/* This tells whether the user has turned the matrix rule off, by target=false or by leaving a linear layer out. */
bool lm_param_groups_exclude(const lm_param_groups *groups, const lm_parameter *p);

/* This returns a list with an object for each group, after one for any target_modules. An object names the tensors and
 * counts their values. The caller releases the list. */
json_t *lm_param_groups_json(const lm_param_groups *groups, const lm_model *model);
/* This gives `print` the lines that show such a list, in which tensors that differ only in their block share a line. */
void lm_param_groups_describe(const json_t *list, void (*print)(const char *line));
