/* Writes the logits, mean loss and gradients of one batch as safetensors, for comparison with transformers. */
#include <stdlib.h>

#include "common/base/command.h"
#include "common/base/memory.h"
#include "common/model/loading/init.h"
#include "common/runtime/ranks_main.h"
#include "common/runtime/runtime.h"

typedef struct {
    const char *checkpoint, *data_path, *output;
    lm_layout layout;
    int64_t max_length, rows, seed;
    double lora_dropout;
    bool freeze_a, dense_gradients;
} dump_options;

static const lm_option option_table[] = {
    {LM_OPTION(dump_options, checkpoint, LM_OPT_TEXT), NULL, "the model", .required = true},
    {LM_OPTION(dump_options, data_path, LM_OPT_TEXT), NULL, "the tokens", .required = true},
    {LM_OPTION(dump_options, output, LM_OPT_TEXT), NULL, "the file to write", .required = true},
    {LM_OPTION(dump_options, layout, LM_OPT_CHOICE), NULL, "the layout", .choices = lm_layout_names},
    {LM_OPTION(dump_options, max_length, LM_OPT_COUNT), "256", "tokens in a row", .min = 1, .max = 1 << 16},
    {LM_OPTION(dump_options, rows, LM_OPT_COUNT), "1", "the leading rows to take", .min = 1, .max = 1 << 10},
    {LM_OPTION(dump_options, seed, LM_OPT_COUNT), "0", "of dropout, which the logits are without"},
    {LM_OPTION(dump_options, lora_dropout, LM_OPT_REAL), "0", "before the factors; the config has the other rates",
     .max = 0.9},
    {LM_OPTION(dump_options, freeze_a, LM_OPT_SWITCH), NULL, "train B alone"},
    {LM_OPTION(dump_options, dense_gradients, LM_OPT_SWITCH), NULL, "as at a refresh of GoLore's layers"},
    {NULL},
};

typedef struct {
    dump_options options;
    lm_device_options device_options;
    lm_device device;
    lm_model_source source;
    lm_corpus corpus;
    lm_loader loader;
    lm_plan plan;
    lm_model model;
    lm_tensor logits;
} dump;

static lm_status write_step(dump *d, int64_t count, float loss, lm_error *err) {
    const lm_parameters *parameters = &d->model.parameters;
    int64_t vocabulary = d->model.config.vocab_size;
    lm_safetensor *entries = lm_alloc(parameters->count + 2, sizeof *entries);
    lm_tensor *tensors = lm_alloc(parameters->count + 2, sizeof *tensors);
    float *values = lm_alloc(lm_max(parameters->largest, count * vocabulary), sizeof *values);
    entries[0] = (lm_safetensor){"loss", 1, {1}};
    entries[1] = (lm_safetensor){"logits", 2, {count, vocabulary}};
    tensors[1] = lm_cols(lm_rows(d->logits, 0, count), 0, vocabulary);
    int written = 2;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        if (!p->requires_grad) continue;
        entries[written] = lm_parameter_safetensor(p);
        tensors[written++] = lm_gradient(p);
    }

    lm_output out;
    lm_status status = lm_output_open(&out, d->options.output, err);
    if (!status) status = lm_safetensors_begin(&out, entries, written, LM_F32, NULL, err);
    if (!status) status = lm_safetensors_append(&out, &loss, entries[0], LM_F32, err);
    for (int i = 1; i < written && !status; i++) {
        d->device.download(&d->device, values, tensors[i]);
        status = lm_safetensors_append(&out, values, entries[i], LM_F32, err);
    }
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    free(values);
    free(tensors);
    free(entries);
    return status;
}

static lm_status take_step(dump *d, const lm_comm *comm, lm_error *err) {
    const dump_options *o = &d->options;
    LM_TRY(lm_device_open(&d->device, comm, &d->device_options, err));
    lm_path folder;
    LM_TRY(lm_model_source_find(&folder, o->checkpoint, LM_CHECKPOINT_WEIGHTS, lm_readers_of(comm), err));
    LM_TRY(lm_model_source_open(&d->source, folder.text, err));
    lm_loader_spec spec = {.layout = o->layout,
                           .max_length = o->max_length,
                           .vocab_size = d->source.config.vocab_size,
                           .capacity = o->rows * o->max_length,
                           .max_sequences = o->rows,
                           .world_size = 1};
    lm_global_batch global;
    lm_batch batch;
    LM_TRY(lm_corpus_open(&d->corpus, o->data_path, err));
    LM_TRY(lm_loader_open(&d->loader, &d->corpus, spec, err));
    LM_TRY(lm_loader_select(&d->loader, &global, 0, o->rows, err));
    LM_TRY(lm_loader_read(&d->loader, &batch, 0, err));

    lm_model_config config = d->source.config;
    config.linear.dropout = o->lora_dropout;
    lm_model_declare(&d->model, &config, &d->device, (lm_dtype)d->device_options.dtype);
    lm_model_plan_weights(&d->model, &d->plan, d->model.dtype, true);
    d->model.seed = (uint64_t)o->seed;
    for (lm_parameter *p = d->model.parameters.list; p < d->model.parameters.list + d->model.parameters.count; p++) {
        if (o->freeze_a && p->part == LM_PART_A) p->requires_grad = false;
        if (o->dense_gradients) p->requires_grad = p->part == LM_PART_WEIGHT;
    }
    lm_model_plan_activations(&d->model, &d->plan, spec.capacity, o->max_length, LM_RECOMPUTE_NOTHING);
    lm_plan_add(&d->plan, &d->logits, LM_MEMORY_ACTIVATIONS, LM_F32, batch.count, d->model.head.logits.cols);
    LM_TRY(lm_plan_commit(&d->plan, &d->device, err));
    lm_model_prepare(&d->model);
    LM_TRY(lm_model_load(&d->model, &d->source, NULL, err));

    lm_tensor hidden = lm_forward(&d->model, &batch, LM_EVAL);
    lm_head_logits(&d->model.pass, &d->model.head, d->logits, hidden);
    lm_forward(&d->model, &batch, LM_TRAIN);
    lm_backward(&d->model, 1 / (float)batch.count, true);
    lm_totals totals;
    LM_TRY(lm_accumulator_take(&d->model.accumulator, &totals, err));
    return write_step(d, batch.count, (float)(totals.loss / (double)batch.count), err);
}

static lm_status dump_step(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    dump d = {0};
    lm_command command = {
        .program = "dump_step",
        .summary = "Writes one batch's logits, loss and gradients.",
        .usage = "options",
        .examples = "",
        .groups = {{"Step", option_table, &d.options}, {"Device", lm_device_option_table, &d.device_options}}};
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = take_step(&d, comm, err);
    lm_plan_free(&d.plan);
    lm_model_free(&d.model);
    lm_loader_close(&d.loader);
    lm_corpus_close(&d.corpus);
    lm_model_source_close(&d.source);
    lm_device_close(&d.device);
    lm_command_free(&command);
    return status;
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("dump_step", NULL, dump_step, argc, argv);
}
