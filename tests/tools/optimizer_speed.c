/* Times an optimizer's step and its refresh alone, on random gradients, and counts the least work that a step needs. */
#include <math.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/runtime/ranks_main.h"
#include "common/runtime/runtime.h"
#include "train/peft/peft_options.h"

typedef struct {
    const char *model_config;
    lm_schedule schedule;
    lm_peft_options peft;
    lm_device_options device_options;
    lm_device device;
    lm_plan plan;
    lm_model model;
    lm_shards shards;
    lm_optimizer optimizer;
} bench;

static const lm_option option_table[] = {
    {LM_OPTION(bench, model_config, LM_OPT_TEXT), NULL, "a config.json", "FILE", .required = true},
    {NULL},
};

static void (*uncounted_matmul)(lm_device *, lm_tensor, lm_tensor, lm_tensor, lm_product);
static double flops;

static void counted_matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    flops += 2 * (double)(c.rows * c.cols) * (double)(product.transpose_a ? a.rows : a.cols);
    uncounted_matmul(device, c, a, b, product);
}

static int64_t bytes_of(lm_tensor tensor) {
    return tensor.rows * tensor.cols * lm_dtype_bytes(tensor.dtype);
}

/* The gradient and every state are read once; the weight and the moments are written too. */
static int64_t least_bytes(const bench *b) {
    int64_t bytes = 0;
    for (const lm_slot *slot = b->optimizer.slots; slot < b->optimizer.slots + b->model.parameters.count; slot++) {
        if (lm_is_frozen(slot->parameter)) continue;
        bytes += 3 * bytes_of(slot->weight) + (lm_shards_have_masters(&b->shards) ? bytes_of(slot->weight) / 2 : 0);
        for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
            bytes += (state->is_moment ? 2 : 1) * bytes_of(*state->tensor);
    }
    return bytes;
}

static void time_update(bench *b, int64_t update) {
    lm_device *device = &b->device;
    lm_step step = lm_optimizer_begin(&b->optimizer, update);
    for (int i = 0; i < b->model.parameters.count; i++) {
        const lm_parameter *p = &b->model.parameters.list[i];
        if (p->requires_grad) device->fill_normal(device, lm_gradient(p), lm_update_key(0, 0, p->name, update), 1e-3f);
    }
    device->wait(device);
    flops = 0;
    double started = lm_now();
    lm_optimizer_step(&b->optimizer, &step, lm_all_units(&b->model), 1);
    lm_optimizer_end(&b->optimizer, &step);
    device->wait(device);
    printf("%s{\"seconds\": %g, \"refresh_seconds\": %g, \"flops\": %g}", update > 1 ? ", " : "", lm_now() - started,
           step.refresh_seconds, flops);
}

static lm_status prepare(bench *b, const lm_command *command, const lm_comm *comm, lm_error *err) {
    lm_model_config config;
    LM_TRY(lm_optimizer_resolve(&b->optimizer, err));
    LM_TRY(lm_peft_resolve(&b->peft, command, b->optimizer.method, err));
    LM_TRY(lm_model_config_load(&config, b->model_config, err));
    LM_TRY(lm_peft_configure(&config, &b->peft, err));
    LM_TRY(lm_device_open(&b->device, comm, &b->device_options, err));
    lm_model_declare(&b->model, &config, &b->device, (lm_dtype)b->device_options.dtype);
    lm_shards_plan(&b->shards, &b->model, &b->plan, (lm_storage){0});
    lm_setup setup = {.shards = &b->shards, .schedule = &b->schedule, .rank = b->peft.rank};
    LM_TRY(lm_optimizer_declare(&b->optimizer, &b->plan, setup, err));
    LM_TRY(lm_optimizer_plan_batches(&b->optimizer, b->device.batch_bytes, err));
    LM_TRY(lm_plan_commit(&b->plan, &b->device, err));
    lm_weight_sink sink = lm_shards_sink(&b->shards);
    lm_model_initialize(&b->model, &sink);
    uncounted_matmul = b->device.matmul;
    b->device.matmul = counted_matmul;
    return LM_OK;
}

static lm_status measure(bench *b, const lm_command *command, const lm_comm *comm, lm_error *err) {
    LM_TRY(prepare(b, command, comm, err));
    printf("{\"updates\": [");
    for (int64_t update = 1; update <= b->schedule.num_training_steps; update++)
        time_update(b, update);
    printf("], \"least_bytes\": %g}\n", (double)least_bytes(b));
    return lm_device_check(&b->device, err);
}

static lm_status optimizer_speed(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    bench b = {0};
    lm_command command = {.program = "optimizer_speed",
                          .summary = "Prints the seconds of each of an optimizer's steps, as JSON.",
                          .usage = "--model_config FILE --num_training_steps N [lm-train's method options]",
                          .examples = "",
                          .groups = {{"Model", option_table, &b},
                                     {"Length and rate", lm_schedule_option_table, &b.schedule},
                                     {"Device", lm_device_option_table, &b.device_options}}};
    lm_peft_add_options(&b.peft, &command);
    lm_optimizer_add_options(&b.optimizer, &command);
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = measure(&b, &command, comm, err);
    lm_plan_free(&b.plan);
    lm_optimizer_free(&b.optimizer);
    lm_shards_free(&b.shards);
    lm_model_free(&b.model);
    lm_device_close(&b.device);
    lm_command_free(&command);
    return status;
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("optimizer_speed", NULL, optimizer_speed, argc, argv);
}
