#include "common/generation/prompt.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/text/unicode/utf8.h"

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
