#include "common/generation/generator.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/runtime/runtime.h"
#include "common/text/unicode/utf8.h"
#include "kernels/random.h"

static lm_status encode(lm_ids *ids, lm_span prompt, const lm_tokenizer *tokenizer, lm_error *err) {
    for (int64_t at = 0, length; at < prompt.bytes; at += length)
        if ((length = lm_utf8_check(prompt.data + at, prompt.data + prompt.bytes)) < 0)
            return lm_refuse(err, "byte %" PRId64 " is not UTF-8; convert the text with iconv", at + 1);
    lm_encoder *encoder = lm_encoder_new(tokenizer, LM_SPECIALS_PARSED);
    lm_status status = lm_encode_prompt(ids, encoder, prompt, err);
    lm_encoder_free(encoder);
    return status;
}

lm_status lm_prompt_encode(lm_ids *ids, const char *prompt, const lm_tokenizer *tokenizer, int32_t eos_id,
                           const lm_model_config *config, lm_error *err) {
    lm_error cause;
    if (encode(ids, lm_span_of(prompt), tokenizer, &cause)) return lm_refuse(err, "--prompt: %s", cause.message);
    if (ids->count == 0) {
        int64_t opening = config->bos_token_id >= 0 ? config->bos_token_id : eos_id;
        if (opening < 0)
            return lm_refuse(err, "--prompt: it has no token, and the model has no start token; give some text");
        lm_ids_push(ids, (int32_t)opening);
    }
    for (int64_t i = 0; i < ids->count; i++)
        if (ids->data[i] >= config->vocab_size)
            return lm_refuse(
                err, "--prompt: it has the id %d, but the model has %" PRId64 " ids; use the model's own tokenizer",
                ids->data[i], config->vocab_size);
    return LM_OK;
}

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
