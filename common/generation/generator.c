#include "common/generation/generator.h"

#include <stdlib.h>

#include "common/runtime/runtime.h"
#include "kernels/random.h"

static void run_pass(lm_generator *g) {
    int64_t count = g->cache ? g->ids.count - g->cache->length : lm_min(g->ids.count, g->model->pass.cos_sin.rows);
    int32_t *tokens = g->ids.data + g->ids.count - count, *positions = lm_ids_reserve(&g->positions, count);
    for (int64_t i = 0; i < count; i++)
        positions[i] = (int32_t)(i + (g->cache ? g->cache->length : 0));
    lm_batch batch = {.count = count,
                      .sequences = 1,
                      .tokens = tokens,
                      .targets = tokens,
                      .positions = positions,
                      .cu_seqlens = (int32_t[]){0, (int32_t)count}};
    lm_model_predict(g->model, g->logits, &batch, g->cache);
}

/* Draw n of a seed serves new token n, whatever came before. */
static lm_status choose(int32_t *id, lm_generator *g, lm_error *err) {
    const lm_model *model = g->model;
    if (!g->logits) {
        g->logits = lm_alloc(model->config.vocab_size, sizeof *g->logits);
        g->candidates = lm_alloc(model->config.vocab_size, sizeof *g->candidates);
    }
    run_pass(g);
    LM_TRY(lm_device_status(model->device, err));
    lm_penalize(g->logits, &g->penalties, &g->ids);
    uint64_t bits = lm_random_bits(lm_random_bits(g->seed, LM_RANDOM_SAMPLING), (uint64_t)g->new_count);
    *id = lm_sample(&g->sampling, g->logits, model->config.vocab_size, (double)(bits >> 11) * 0x1p-53, g->candidates);
    if (*id >= 0) return LM_OK;
    return lm_fail(err, "the model's logits are not finite; %s",
                   model->dtype == LM_F16 ? "try --dtype float32" : "it has diverged, so try an earlier checkpoint");
}

lm_status lm_generator_step(lm_generator *g, lm_error *err) {
    const lm_model *model = g->model;
    const lm_comm *comm = model->device->comm;
    int32_t id = -1;
    if (comm->rank > 0) lm_model_predict(g->model, NULL, &(lm_batch){0}, NULL);
    LM_TRY(lm_agree(comm, comm->rank == 0 ? choose(&id, g, err) : LM_OK, err));
    lm_comm_broadcast(comm, &id, sizeof id, 0);
    lm_ids_push(&g->ids, id);
    g->new_count++;
    g->met_eos = !g->ignores_eos && lm_model_config_is_eos(&model->config, id);
    return LM_OK;
}

void lm_generator_free(lm_generator *g) {
    free(g->ids.data);
    free(g->positions.data);
    free(g->logits);
    free(g->candidates);
    *g = (lm_generator){0};
}
