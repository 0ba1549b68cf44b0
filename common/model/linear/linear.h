/* The linear layers of the blocks, and the table that a form of linear layer fills.
 *
 * A form is one file in this folder and one row in registry.c. It declares its flags and its tensors, and has a forward
 * and a backward pass. Checkpoints, sharding, the memory plan and CUDA follow from that. docs/change-the-model.md has
 * an example. In the formulas, W is [outputs, inputs], A is [rank, inputs] and B is [outputs, rank]. */
#pragma once

#include <stdio.h>

#include "common/base/option.h"
#include "common/formats/weight_files.h"
#include "common/model/core/pass.h"

typedef struct lm_linear_form lm_linear_form;

typedef enum {
    LM_FACTORS_USUAL,  /* The form chooses how its factors start. */
    LM_FACTORS_XAVIER, /* Both are normal, with variance 2 / (rows + cols). */
    LM_FACTORS_ALONE,  /* Both are Kaiming uniform, and a frozen W that is not loaded is 0. */
} lm_factor_init;

/* This holds the struct of a form's own options. */
typedef struct {
    _Alignas(8) char bytes[64];
} lm_form_options;

/* This says what the linear layers of a model are made of. Zeroed, it means dense. */
typedef struct {
    const lm_linear_form *form; /* Read it with lm_form_of. */
    int64_t rank;
    double scale;       /* This multiplies B A. It is NaN where a model's files do not state it. */
    bool train_scaling; /* The scale is tanh(z) instead, with one trained z in each layer that starts at 1. */
    lm_form_options options;
    /* Only the layers whose names contain one of these comma-separated words have the form, and the others are dense.
     * Empty, it chooses all. */
    char target_modules[256];

    /* These two leave the model's function alone. */
    lm_factor_init factor_init;
    double dropout;
} lm_linear_config;

struct lm_linear {
    char name[64];                  /* This is the module's, such as model.layers.0.self_attn.q_proj. */
    int index;                      /* This is its place in lm_linear_layers.list. */
    const lm_linear_config *config; /* This is a dense one if target_modules leaves the layer out. */
    int64_t outputs, inputs;
    double init_std;                     /* A dense W would start with this standard deviation. */
    const lm_parameter *parts[LM_PARTS]; /* A part that the form lacks is NULL. */
    const lm_parameter *bias;            /* This may be NULL. A form ignores it, since linear.c adds it. */

    /* A form's `declare` may set these. */
    int64_t rank;            /* It starts as the config's. */
    int64_t saved_width;     /* Forward keeps this many values a token for backward. */
    int64_t temporary_width; /* Each of the form's temporaries has this many values a token. */

    /* These are its columns in the group's y and `saved`, with their padding. */
    lm_interval output_cols, saved_cols;
    int64_t first_output; /* This is its first column in the y of the whole group, where a form sees a subgroup. */
};

enum { LM_MAX_GROUP_LAYERS = 4, LM_MAX_BLOCK_GROUPS = 6, LM_MAX_BLOCK_LAYERS = 12, LM_MAX_TEMPORARIES = 2 };

/* A group is the layers that share an input, with their outputs side by side, such as q, k and v. It runs as subgroups
 * of neighbours that have the same form and the same frozen parts. Usually there is one. A form sees a subgroup. */
typedef struct lm_linear_group {
    const struct lm_linear_block *block;
    const lm_linear *first, *end;
    int64_t outputs, inputs; /* These include the padding. */
    lm_tensor saved;
    const struct lm_linear_group *whole, *subgroups, *subgroups_end;
} lm_linear_group;

/* These are the linear layers of one block. */
typedef struct lm_linear_block {
    struct lm_linear_layers *all;
    const lm_linear *first, *end;
    lm_linear_group groups[LM_MAX_BLOCK_GROUPS], subgroups[LM_MAX_BLOCK_LAYERS];
    int group_count, subgroup_count;
    lm_tensor temporaries[LM_MAX_TEMPORARIES];
} lm_linear_block;

/* These are the linear layers of a model. */
typedef struct lm_linear_layers {
    lm_linear_config config;
    lm_linear *list;
    int count;
    void *scratch; /* This has the form's scratch_bytes, zeroed. */
} lm_linear_layers;

/* A form fills the table below, and uses the types and the inline functions around it. */

/* A part is one tensor of a layer, as the form describes it. The shapes of W, A and B are known, and need no rows and
 * cols. */
typedef struct {
    const char *name; /* Files have the tensor under the module's name, a dot and this. */
    lm_init init;
    lm_training training;
    int64_t rows, cols; /* A vector has no rows. */
    bool is_not_target; /* Methods such as GaLore and Muon treat this matrix as they treat a vector. */
    /* Where W is loaded from a model of another form, this part starts at 0 in place of `init`, so that the layer
     * starts as that model's. */
    bool is_zero_beside_loaded_weight;
    bool backward_may_skip;       /* Backward leaves out the gradient without requires_grad, which saves scratch. */
    bool backward_may_use_strips; /* Backward calls lm_matmul_in_strips where the part has strip_elements. */
    const lm_buffer_kind *buffer;
} lm_part;

typedef struct {
    const lm_pass *pass;
    lm_device *device;
    const lm_linear_group *group;
    const lm_linear *layer;                    /* This is NULL in group_forward and group_backward. */
    lm_tensor x;                               /* [tokens, inputs] */
    lm_tensor saved;                           /* [tokens, saved_width]: forward writes this, and backward reads it. */
    lm_tensor temporaries[LM_MAX_TEMPORARIES]; /* [tokens, temporary_width]: these last for one call. */
    void *scratch;
    float gradient_beta; /* This is 1 if backward adds to the parameters' gradients, and 0 if it overwrites them. */
    float d_x_beta;      /* This says the same of d_x, which the layers of a group share. */
} lm_linear_call;

/* These are a stored layer's values on the host, without gaps between rows. */
typedef struct {
    const lm_linear *layer;
    float *parts[LM_PARTS]; /* W is not among them. */
    int32_t *buffers[LM_PARTS];
} lm_stored_linear;

/* This is a value of --peft_model: a form, and what lm-train does to its factors between steps. */
typedef struct {
    const char *name, *summary;
    enum { LM_NO_CYCLE, LM_MERGES, LM_MAY_RESTART, LM_RESTARTS } cycle; /* LM_RESTARTS defaults to --cycle_length. */
} lm_peft_model;

enum { LM_MAX_FORMS = 16, LM_MAX_PEFT_MODELS = 3 };

/* This opens a row of a form's options: {LM_FORM_OPTION(my_options, my_flag, LM_OPT_REAL, "0.5", "its help")}. */
#define LM_FORM_OPTION(owner, field, type, fallback, help)                                                             \
    LM_OPTION(owner, field, type), fallback, help, .shapes_result = true

/* A form needs a name, a summary, `declare`, one pair of passes, and `merge` or `why_unmergeable`. */
struct lm_linear_form {
    const char *name, *summary; /* The name is the form's in config.json and for --peft_model. */

    /* These say which of the shared flags the form takes. */
    bool has_rank;    /* It takes --rank. */
    bool has_scale;   /* It takes --lora_alpha, --train_scaling and --factor_init. */
    bool has_dropout; /* It takes --lora_dropout. */
    /* These are its own flags, whose values lm_options_of gives. A checkpoint's config.json states them. */
    const lm_option *options;

    /* This fills in the parts that the layer has, and may set the layer's rank and widths. */
    void (*declare)(lm_part parts[LM_PARTS], lm_linear *layer);
    int temporaries; /* This is the number of call->temporaries that the passes use. */

    /* These take one layer at a time, and see no padding. Backward sets d_x [tokens, inputs], and the gradient of every
     * part that has requires_grad. */
    void (*forward)(lm_tensor y, const lm_linear_call *call);
    void (*backward)(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call);
    /* These may take their place, to serve a whole group in fewer launches. Their tensors are the group's, padding
     * included, and the padding of y and d_x must come out as zeros. They too heed d_x_beta. */
    void (*group_forward)(lm_tensor y, const lm_linear_call *call);
    void (*group_backward)(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call);

    /* This overwrites dense [outputs, inputs] with the one matrix that the layer multiplies by. On entry, `dense` holds
     * W, or zeros if there is none. lm-eval and lm-convert merge. Without it, lm-eval runs the form's own passes and
     * lm-convert gives the reason. */
    void (*merge)(float *dense, const lm_stored_linear *stored);
    const char *why_unmergeable; /* This completes "its layers cannot be merged into dense matrices, as". */

    /* Few forms need what follows. */

    lm_peft_model peft_models[LM_MAX_PEFT_MODELS]; /* These replace the name as values of --peft_model. */
    int64_t (*default_rank)(int64_t hidden_size);
    double fixed_scale;           /* This is the scale of a form that has one, but takes no flag for it. */
    const char *training_options; /* These options leave the function alone, so config.json does not state them. */
    const char *size_options;     /* These options matter only through the shapes of the parts. */
    /* This refuses a config that cannot make a layer of this shape. The message starts with an option's name. */
    lm_status (*check)(const lm_linear_config *config, int64_t outputs, int64_t inputs, lm_error *err);
    /* This says that the layers have their own nonlinearity, so the MLP is down(gate(x) * up(x)). */
    bool (*drops_mlp_activation)(const lm_linear_config *config);
    bool is_adapter; /* Put on a trained model, the layers start a learning-rate schedule of their own. */
    /* If a factor is a basis that the optimizer must supply, the names of such optimizers begin with this. */
    const char *basis_optimizer;
    const lm_linear_form *special_case_of; /* That form becomes this one when its further parts are zeros. */

    /* `plan` declares tensors in the scratch, which all blocks share. `begin_block` comes before a block's forward pass
     * and before its backward pass, and `end_block_backward` after the latter. */
    size_t scratch_bytes;
    void (*plan)(const lm_linear_block *first_block, const lm_planner *planner);
    void (*begin_block)(const lm_linear_block *block, const lm_pass *pass);
    void (*end_block_backward)(const lm_linear_block *block, const lm_pass *pass);

    /* This counts the multiplications of training on so many tokens. By default, each matrix of the layer is in two
     * matmuls with the tokens, and in a third if it needs a gradient. */
    double (*multiplications)(const lm_linear *layer, double tokens);

    /* Its authors' trainer saves `r` and `lora_alpha` in this file, beside weights whose config.json lacks the form. */
    const char *settings_file;
    /* This reads the form's options off the shapes of such weights. `dense` has the layers' names and sizes. */
    lm_status (*infer_options)(void *options, const lm_linear_layers *dense, const lm_weight_files *weights,
                               lm_error *err);
};

/* The registry starts with the dense form, and ends with NULL. */
extern const lm_linear_form *const lm_linear_forms[];

static inline const lm_linear_form *lm_form_of(const lm_linear_config *config) {
    return config->form ? config->form : lm_linear_forms[0];
}

static inline bool lm_linear_is_dense(const lm_linear_config *config) {
    return lm_form_of(config) == lm_linear_forms[0];
}

static inline bool lm_linear_is_mergeable(const lm_linear_config *config) {
    return lm_linear_is_dense(config) || lm_form_of(config)->merge;
}

static inline bool lm_form_multiplies_by_scale(const lm_linear_form *form) {
    return form->has_scale || form->fixed_scale != 0;
}

/* A hook for a whole block must pass over the layers for which this is false. */
static inline bool lm_has_form(const lm_linear_block *block, const lm_linear *layer) {
    return layer->config == &block->all->config;
}

/* For planning, this gives a layer of any block that has the form and lies where `layer` does in the first, or NULL. */
static inline const lm_linear *lm_like_in_any_block(const lm_linear_block *first_block, const lm_linear *layer) {
    const lm_linear_layers *all = first_block->all;
    for (int64_t i = layer->index; i < all->count; i += first_block->end - first_block->first)
        if (lm_has_form(first_block, &all->list[i])) return &all->list[i];
    return NULL;
}

static inline const void *lm_options_of(const lm_linear_config *config) {
    return &config->options;
}

static inline lm_tensor lm_part_weight(const lm_linear *layer, lm_part_kind part) {
    return lm_weight(layer->parts[part]);
}

static inline lm_tensor lm_part_gradient(const lm_linear *layer, lm_part_kind part) {
    return lm_gradient(layer->parts[part]);
}

/* These give one layer's columns of a tensor of its group. */
static inline lm_tensor lm_outputs_of(lm_tensor y, const lm_linear *layer) {
    return lm_cols(y, layer->output_cols.first, layer->output_cols.count);
}

static inline lm_tensor lm_saved_of(lm_tensor saved, const lm_linear *layer) {
    return lm_cols(saved, layer->saved_cols.first, layer->saved_cols.count);
}

static inline lm_tensor_name lm_linear_tensor_name(const lm_linear *layer, const char *last_word) {
    lm_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", layer->name, last_word);
    return name;
}

/* The rest serves the model and the programs, and a form does not need it. */

/* This gives the columns of the group's layer number `member` in a tensor of the group's outputs. */
lm_tensor lm_group_outputs(const lm_linear_group *group, int member, lm_tensor y);

#define LM_MODULE_SEPARATORS ", "
/* This says whether one of the words of a --target_modules is part of the module's name. */
bool lm_is_target_module(const char *words, const char *module);

/* This gives a config of the form in which the form's own options have their defaults. */
lm_linear_config lm_linear_config_of(const lm_linear_form *form);
/* This says whether config.json states the option. */
bool lm_form_states_option(const lm_linear_form *form, const lm_option *option);
/* This gives the parts that `layer` would have under `config`. */
void lm_linear_describe(lm_part parts[LM_PARTS], lm_linear layer, const lm_linear_config *config);

void lm_linear_layers_open(lm_linear_layers *layers, const lm_linear_config *config, int64_t blocks);
void lm_linear_layers_free(lm_linear_layers *layers);

typedef struct {
    const char *name;
    lm_width outputs;
} lm_layer_spec;

typedef struct {
    lm_role role;
    double init_std;
    bool has_bias;
    lm_width inputs;
    lm_layer_spec layers[LM_MAX_GROUP_LAYERS]; /* A NULL name ends the list. */
} lm_linear_spec;

/* This declares a group in `block`, whose `all` is set. Every block must declare the same shapes. */
const lm_linear_group *lm_linear_declare(lm_linear_block *block, lm_parameters *parameters, lm_linear_spec spec);
void lm_linear_plan_block(lm_linear_block *block, const lm_planner *planner);
/* This plans what all blocks share. */
void lm_linear_plan_scratch(const lm_linear_block *first_block, const lm_planner *planner);

void lm_linear_begin_block(const lm_pass *pass, const lm_linear_block *block);
void lm_linear_end_block_backward(const lm_pass *pass, const lm_linear_block *block);

/* y [tokens, group->outputs] = the layers' outputs for x [tokens, group->inputs], with their biases. */
void lm_linear_forward(const lm_pass *pass, const lm_linear_group *group, lm_tensor y, lm_tensor x);
/* This overwrites d_x, and gives the layers' parameters their gradients. */
void lm_linear_backward(const lm_pass *pass, const lm_linear_group *group, lm_tensor d_x, lm_tensor d_y, lm_tensor x);

double lm_linear_multiplications(const lm_linear *layer, double tokens);

/* A module is a linear layer with all its parts, or any other parameter alone. */
const lm_parameter *lm_first_in_module(const lm_parameter *parameter);
