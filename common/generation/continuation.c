#include "common/generation/continuation.h"

#include <stdlib.h>

static void push(lm_continuation *c, int32_t id) {
    if (lm_token_spelling(c->tokenizer, id).data) lm_ids_push(&c->window, id);
}

void lm_continuation_start(lm_continuation *c, const lm_tokenizer *tokenizer, const lm_ids *prompt) {
    *c = (lm_continuation){.tokenizer = tokenizer};
    for (int64_t i = 0; i < prompt->count; i++)
        push(c, prompt->data[i]);
    c->decoded = c->window.count;
}

static bool ends_broken(lm_span text) {
    lm_span mark = lm_span_of("\xef\xbf\xbd"); /* U+FFFD */
    return text.bytes >= mark.bytes && lm_spans_equal(lm_span_part(text, text.bytes - mark.bytes, text.bytes), mark);
}

/* This finds the text that the held-back ids add. Where they would change the text before them, they are decoded
 * alone. */
static lm_status decode_rest(lm_span *rest, lm_text *before, lm_text *whole, const lm_continuation *c, lm_error *err) {
    const lm_ids *ids = &c->window;
    LM_TRY(lm_decode(before, c->tokenizer, ids->data, c->decoded, false, err));
    LM_TRY(lm_decode(whole, c->tokenizer, ids->data, ids->count, false, err));
    if (!lm_span_starts_with(lm_text_span(whole), lm_text_span(before))) {
        before->bytes = whole->bytes = 0;
        LM_TRY(lm_decode(whole, c->tokenizer, ids->data + c->decoded, ids->count - c->decoded, false, err));
    }
    *rest = lm_span_part(lm_text_span(whole), before->bytes, whole->bytes);
    return LM_OK;
}

static lm_status advance(lm_continuation *c, bool is_last, lm_error *err) {
    if (c->window.count == c->decoded) return LM_OK;
    lm_text before = {0}, whole = {0};
    lm_span rest = {0};
    lm_status status = decode_rest(&rest, &before, &whole, c, err);
    if (!status && rest.bytes > 0 && (is_last || !ends_broken(rest))) {
        lm_text_append_span(&c->text, rest);
        c->window.count -= c->decoded;
        memmove(c->window.data, c->window.data + c->decoded, (size_t)c->window.count * sizeof *c->window.data);
        c->decoded = c->window.count;
    }
    free(before.data);
    free(whole.data);
    return status;
}

lm_status lm_continuation_add(lm_continuation *c, int32_t id, lm_error *err) {
    push(c, id);
    return advance(c, false, err);
}

lm_status lm_continuation_finish(lm_continuation *c, lm_error *err) {
    return advance(c, true, err);
}

void lm_continuation_free(lm_continuation *c) {
    free(c->text.data);
    free(c->window.data);
    *c = (lm_continuation){0};
}
