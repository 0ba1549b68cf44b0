#include "common/generation/penalties.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/base/paths.h"
#include "common/model/config/config_keys.h"
#include "common/model/source.h"

#define OPTION(field, type) LM_OPTION(lm_penalties, field, type), NULL

const lm_option lm_penalty_option_table[] = {
    {OPTION(repetition_penalty, LM_OPT_REAL), "lowers the logits of ids in the text; 1 is off. By default the model's",
     .min = 1e-6, .max = 1e6},
    {OPTION(no_repeat_ngram_size, LM_OPT_COUNT), "no n-gram this long comes twice; 0 is off. By default the model's"},
    {NULL},
};

lm_status lm_penalties_complete(lm_penalties *penalties, const char *folder, lm_error *err) {
    lm_path path = lm_path_join(folder, LM_GENERATION_FILE);
    if (!lm_input_may_exist(path.text)) return LM_OK;
    json_t *file;
    LM_TRY(lm_json_load(&file, path.text, 0, err));
    lm_status status = LM_OK;
    for (const lm_option *key = lm_penalty_option_table; key->name && !status; key++)
        if (lm_option_is_default(key, penalties)) status = lm_config_read_key(penalties, key, file, err);
    json_decref(file);
    return status ? lm_refuse(err, "%s: %s", path.text, err->message) : LM_OK;
}

/* An id is penalized once, however often it has come, so all logits are read before any is written. */
static void lower_seen_ids(float *logits, float penalty, const lm_ids *ids) {
    float *seen = lm_alloc(ids->count, sizeof *seen);
    for (int64_t i = 0; i < ids->count; i++)
        seen[i] = logits[ids->data[i]];
    for (int64_t i = 0; i < ids->count; i++)
        logits[ids->data[i]] = seen[i] < 0 ? seen[i] * penalty : seen[i] / penalty;
    free(seen);
}

static void ban_repeated_ngrams(float *logits, int64_t size, const lm_ids *ids) {
    int64_t lead = size - 1;
    size_t bytes = (size_t)lead * sizeof *ids->data;
    for (int64_t last = lead; last < ids->count; last++)
        if (memcmp(ids->data + last - lead, ids->data + ids->count - lead, bytes) == 0)
            logits[ids->data[last]] = -INFINITY;
}

void lm_penalize(float *logits, const lm_penalties *penalties, const lm_ids *ids) {
    if (penalties->repetition_penalty > 0) lower_seen_ids(logits, (float)penalties->repetition_penalty, ids);
    if (penalties->no_repeat_ngram_size > 0) ban_repeated_ngrams(logits, penalties->no_repeat_ngram_size, ids);
}
