#include "common/self_test/startup_check.h"

#include <inttypes.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"
#include "common/self_test/cases.h"
#include "common/self_test/data_movement.h"
#include "kernels/cpu/cpu.h"

enum {
    SHORT_SEQLEN = 19,  /* This crosses the 16 rows of one MMA instruction. */
    TILED_SEQLEN = 131, /* This crosses the largest tile of attention, which has 128 queries. */
    LONG_SEQLEN = 512,  /* From this length on, a GPU may choose another forward kernel for attention. */
    /* The reference loops take about 0.1 s for so many products of a query's and a key's element, with backward. */
    ATTENTION_BUDGET = 1 << 22,
};

/* A false alarm would forbid every run on a sound GPU, so the check allows more than the self-test does. */
enum { TOLERANCE_FACTOR = 4 };

/* Under --tf32 a matmul's inputs are values that TF32 holds, so every product is exact however the GPU rounds its
 * operands. Only the truncation of the fp32 sum is left, which tensor cores apply after as few as 4 terms in TF32,
 * against the 16 that the cases' tolerances allow for. */
enum { TF32_TOLERANCE_FACTOR = 16 / 4 };

/* A selection names a case of the shared list, which lends its code and its tolerance. */
typedef struct {
    bool is_used;
    const char *name;
    int64_t sizes[6]; /* These replace the case's own, unless the first is 0. */
    bool forward_only;
    bool in_fp32_too; /* Optimizers also use the operation on fp32 tensors, whatever the compute type. */
} selection;

typedef struct {
    lm_device *device, reference;
    const lm_kernel_usage *usage;
} checker;

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static lm_case adapted_case(const lm_case *listed, const selection *s, const lm_kernel_usage *usage, lm_dtype dtype) {
    lm_case c = *listed;
    if (s->sizes[0]) memcpy(c.sizes, s->sizes, sizeof c.sizes);
    c.variant = (lm_case_variant){.forward_only = s->forward_only || !usage->groups.training,
                                  .tf32_inputs = usage->tf32 && dtype == LM_F32 && strstr(c.name, "matmul"),
                                  .weight_dtype = usage->weight_dtype};
    c.tolerance *= TOLERANCE_FACTOR * (c.variant.tf32_inputs ? TF32_TOLERANCE_FACTOR : 1);
    return c;
}

/* A case's name starts with its operation. The rest describes sizes, which the check may have replaced, except where
 * the name starts with the subject "linalg". */
static lm_path operation_of(const lm_case *c) {
    const char *name = c->name + (starts_with(c->name, "linalg, ") ? strlen("linalg, ") : 0);
    const char *after_rope = strstr(name, " after rope");
    return lm_path_of("%.*s", (int)(after_rope ? after_rope - name : (int64_t)strcspn(name, ",")), name);
}

static bool is_of_the_model(const lm_case *c) {
    const lm_case *listed = lm_model_cases;
    while (listed->name && listed->run != c->run)
        listed++;
    return listed->name != NULL;
}

static lm_status refuse_device(const lm_device *device, const char *operation, const char *fault, lm_error *err) {
    return lm_fail(err,
                   "%s failed the start-up check: %s: %s; do not use this device, and run lm-train --self_test on it "
                   "for a full report",
                   device->description, operation, fault);
}

static lm_status check_case(checker *k, lm_case c, lm_dtype dtype, lm_error *err) {
    double error = lm_case_error(&c, dtype, k->device, &k->reference);
    LM_TRY(lm_device_status(k->device, err));
    if (error <= 1) return LM_OK;

    /* A second run without the backward pass tells which of the two passes is wrong. */
    bool ran_backward = is_of_the_model(&c) && !c.variant.forward_only;
    c.variant.forward_only = true;
    bool in_backward = ran_backward && lm_case_error(&c, dtype, k->device, &k->reference) <= 1;
    lm_path operation = lm_path_of("%s%s in %s", operation_of(&c).text, in_backward ? " (backward)" : "",
                                   c.variant.tf32_inputs ? "TF32" : lm_float_dtype_names[dtype]);
    if (starts_with(c.name, "attention"))
        operation = lm_path_of("%s, at head size %" PRId64, operation.text, k->usage->config->head_dim);
    return refuse_device(k->device, operation.text, lm_case_error_text(error).text, err);
}

/* Unused rows are looked up too, so that renaming a case breaks every run and not only a rare one. */
static lm_status check_selections(checker *k, const selection *list, int count, lm_error *err) {
    for (const selection *s = list; s < list + count; s++) {
        const lm_case *listed = lm_case_named(s->name);
        if (!listed)
            return lm_fail(err, "the start-up check asks for the case '%s', which does not exist; report this bug",
                           s->name);
        if (!s->is_used) continue;
        lm_dtype dtype = listed->fp32_only ? LM_F32 : k->usage->dtype;
        LM_TRY(check_case(k, adapted_case(listed, s, k->usage, dtype), dtype, err));
        if (s->in_fp32_too && dtype != LM_F32)
            LM_TRY(check_case(k, adapted_case(listed, s, k->usage, LM_F32), LM_F32, err));
    }
    return LM_OK;
}

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return lm_max(least, lm_min(value, most));
}

/* Row kernels choose their blocks by the width, so the widths are the run's, within the range that the shared cases
 * cover. Below that range a tensor's largest value, which scales the tolerance, could be near 0. */
static lm_status check_model_ops(checker *k, lm_error *err) {
    const lm_kernel_usage *u = k->usage;
    const lm_model_config *config = u->config;
    int64_t hidden = clamp(config->hidden_size, 32, 8203), inner = lm_aligned(lm_min(config->intermediate_size, 1376));
    int64_t outputs = lm_aligned(lm_min(hidden, 144)), inputs = lm_aligned(lm_min(hidden, 64));
    int64_t head_dim = config->head_dim, heads = lm_min(config->num_attention_heads, lm_ceil_div(8203, head_dim));
    int64_t kv_heads = lm_min(config->num_key_value_heads, heads), classes = clamp(config->vocab_size, 259, 32100);
    const selection list[] = {
        {true, "fill, odd", {3, 173}, .in_fp32_too = true},
        {true, "embed, repeated tokens", {11, hidden, 5}},
        {true, "rmsnorm, with a branch", {9, hidden, true}},
        {true, "matmul, linear layer", {67, outputs, inputs}},
        {true, "matmul, linear layer", {1, outputs, inputs}, .forward_only = true},
        {true, "rope, head of 52", {5, 3, head_dim}},
        {config->qk_norm != LM_QK_NORM_NONE,
         "qk_norm, per head, head of 52",
         {9, heads, kv_heads, head_dim, config->qk_norm == LM_QK_NORM_PER_HEAD}},
        {true, "swiglu, aligned", {5, inner, 4}},
        {true, "cross_entropy, T5's vocabulary", {3, classes, 8}},
        {u->groups.z_loss, "cross_entropy with z-loss, T5's vocabulary", {3, classes, 8, 50}},
        {u->groups.dropout, "dropout, odd", {5, hidden, 30}},
        {u->groups.dropout, "multi-tensor dropout, odd", {5, 53}},
        {u->groups.training, "sums, small", {3, 1003}},
    };
    return check_selections(k, list, LM_COUNT_OF(list), err);
}

/* Two KV heads show whether a query head finds its own. A run that is too wide for the budget has its grouping checked
 * on a short sequence, and the edges of the tiles on one head. No sequence need be longer than the run's. */
static lm_status check_attention(checker *k, lm_error *err) {
    const lm_kernel_usage *u = k->usage;
    const lm_model_config *config = u->config;
    int64_t kv_heads = lm_min(config->num_key_value_heads, 2), size = config->head_dim;
    int64_t heads = kv_heads * (config->num_attention_heads / config->num_key_value_heads);
    int64_t tiled = clamp(u->max_seqlen, SHORT_SEQLEN, TILED_SEQLEN);
    bool is_wide = heads * size * tiled * tiled / 2 > ATTENTION_BUDGET, drops = u->groups.attention_dropout;
    bool is_long = u->max_seqlen >= LONG_SEQLEN && size <= 128 && lm_device_is_gpu(k->device);
    int64_t length = is_wide ? SHORT_SEQLEN : tiled;
    bool skips_rope = false;
    for (int64_t layer = 0; layer < config->num_hidden_layers; layer++)
        skips_rope |= !lm_layer_has_rope(config, layer);
    /* A run with dropout evaluates without it, and so needs both forward kernels but only one backward kernel. */
    const selection list[] = {
        {true, "attention after rope, head of 64", {heads, kv_heads, size, 1, length, 3}, .forward_only = drops},
        {is_wide, "attention after rope, head of 64", {1, 1, size, 1, tiled, 3}, .forward_only = drops},
        {skips_rope, "attention, head of 64", {heads, kv_heads, size, 1, SHORT_SEQLEN, 3}, .forward_only = drops},
        {drops, "attention with dropout, head of 52", {heads, kv_heads, size, 1, length, 3}},
        {drops && is_wide, "attention with dropout, head of 52", {1, 1, size, 1, tiled, 3}},
        {is_long, "attention, one long sequence", {1, 1, size, 1, 1, LONG_SEQLEN + 3}, .forward_only = true},
        {u->groups.generation, "attention_decode, head of 52", {heads, kv_heads, size, 1, tiled}},
    };
    return check_selections(k, list, LM_COUNT_OF(list), err);
}

/* These operations work on tensors of any shape, mostly for the optimizers. A GPU gets a short list of jobs as a kernel
 * argument and a long one by an upload, so an operation's rows have one of each where its cases allow. */
static lm_status check_tensor_ops(checker *k, lm_error *err) {
    const lm_kernel_groups *uses = &k->usage->groups;
    const selection list[] = {
        {true, "compute, odd", {13, 173}, .in_fp32_too = uses->training},
        {true, "compute, repeated operands", {5, 48}},
        {true, "compute, copies", {3, 48}},
        {uses->training, "compute, every operation", {1, 67}},
        {uses->training, "compute, tanh", {1, 67}},
        {uses->training, "compute, exp, log and pow", {1, 67}},
        {uses->training, "multi-tensor compute, uploaded", {15, 2, 37}},
        {uses->training, "summarize, odd", {67, 37}, .in_fp32_too = true},
        {uses->training, "multi-tensor summarize, many", {29, 5, 37}},
        {uses->training, "multi-tensor fill, many", {41, 2, 37}},
        {uses->factors, "matmul, odd", .in_fp32_too = true},
        {uses->factors, "batched matmul, aligned", {7, 16, 8, 16}, .in_fp32_too = true},
        {uses->training, "adam, vectors"},
        {uses->training, "adam, bf16 weights and moments, many", {19, 2, 37}},
        {uses->training, "adam, stochastic rounding"},
        {uses->adam_8bit, "adam_8bit, odd", {7, 131, 256}},
        {uses->adam_8bit, "adam_8bit, bf16 weights, few"},
        {uses->adam_8bit, "adam_8bit, stochastic rounding"},
        {uses->factors, "gather and scatter_add, odd", {19, 37, 301}},
        {uses->factors, "gather and scatter_add, bit mask", {19, 37}},
        {uses->linalg, "linalg, singular vectors, odd"},
        {uses->linalg, "linalg, qr, square"},
        {uses->linalg, "linalg, batched qr, small"},
        {uses->linalg, "linalg, eigh, odd"},
    };
    return check_selections(k, list, LM_COUNT_OF(list), err);
}

static lm_status check_kernels(lm_device *device, const lm_kernel_usage *usage, lm_error *err) {
    checker k = {.device = device, .usage = usage};
    lm_reference_open(&k.reference, device->comm);
    lm_status status = check_model_ops(&k, err);
    if (!status) status = check_attention(&k, err);
    if (!status) status = check_tensor_ops(&k, err);
    lm_device_close(&k.reference);
    return status;
}

/* A rank that sums wrongly may spoil the others' results, so the one that is named need not be the one at fault. */
static lm_status check_all_reduce(lm_device *device, const lm_kernel_usage *usage, lm_error *err) {
    bool is_exact = lm_all_reduce_is_exact(device);
    if (usage->reduces_bf16) is_exact &= lm_bf16_reductions_are_exact(device);
    LM_TRY(lm_device_status(device, err));
    return is_exact ? LM_OK : refuse_device(device, "all-reduce", "the sum over the ranks is wrong", err);
}

static lm_status check_groups(lm_device *device, lm_error *err) {
    bool is_exact = lm_group_collectives_are_exact(device);
    LM_TRY(lm_device_status(device, err));
    return is_exact ? LM_OK : refuse_device(device, "groups of ranks", "the sum within and across them is wrong", err);
}

/* lm_agree names the rank and the host of every rank but the first. */
static lm_status agree_naming_rank(const lm_comm *comm, lm_status status, lm_error *err) {
    if (status && comm->rank == 0) lm_error_set(err, "%s: %s", lm_rank_text(0).text, err->message);
    return lm_agree(comm, status, err);
}

lm_status lm_startup_check(lm_device *device, const lm_kernel_usage *usage, lm_error *err) {
    const lm_comm *comm = device->comm;
    int64_t peak_bytes = device->peak_bytes;
    lm_status status = agree_naming_rank(comm, check_kernels(device, usage, err), err);
    if (!status && comm->world_size > 1) status = agree_naming_rank(comm, check_all_reduce(device, usage, err), err);
    if (!status && device->shard_group_size > 0) status = agree_naming_rank(comm, check_groups(device, err), err);
    device->peak_bytes = peak_bytes;
    return status;
}
