#include "train/metrics.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW_BYTES = 4096 }; /* several times the longest line */

/* Moves *end to the start of the line before it, unless that line is whole and not after `step`. */
static lm_status drop_last_line(lm_metrics *metrics, int64_t *end, const lm_input *file, int64_t step, lm_error *err) {
    char window[WINDOW_BYTES];
    int64_t bytes = lm_min(*end, WINDOW_BYTES);
    LM_TRY(lm_input_read(file, window, *end - bytes, bytes, err));
    const char *newline = memrchr(window, '\n', (size_t)bytes - 1), *line = newline ? newline + 1 : window;
    int64_t length = window + bytes - line;
    json_t *object = line[length - 1] == '\n' ? json_loadb(line, (size_t)length, 0, NULL) : NULL;
    json_t *found = json_object_get(object, "update_step");
    if (!json_is_integer(found) || json_integer_value(found) > step)
        *end -= length;
    else
        metrics->resumes_after_score = json_object_get(object, "eval_loss") != NULL;
    json_decref(object);
    return LM_OK;
}

static lm_status drop_lines_after(lm_metrics *metrics, int64_t step, lm_error *err) {
    const char *path = metrics->path.text;
    lm_input file;
    LM_TRY(lm_input_open(&file, path, err));
    lm_status status = LM_OK;
    int64_t end = file.bytes;
    for (int64_t before = -1; !status && end > 0 && end != before;) {
        before = end;
        status = drop_last_line(metrics, &end, &file, step, err);
    }
    if (!status && end < file.bytes && truncate(path, end) != 0) status = lm_write_failure(path, err);
    lm_input_close(&file);
    return status;
}

lm_status lm_metrics_open(lm_metrics *metrics, const char *save_dir, int64_t resumed_step, lm_error *err) {
    metrics->path = lm_path_join(save_dir, "metrics.jsonl");
    const char *path = metrics->path.text;
    if (lm_file_bytes(path) > 0)
        LM_TRY(resumed_step >= 0 ? drop_lines_after(metrics, resumed_step, err) : lm_move_aside(path, err));
    metrics->file = fopen(path, "ae");
    return metrics->file ? LM_OK : lm_write_failure(path, err);
}

/* Takes over `object`. */
static lm_status add_line(lm_metrics *metrics, json_t *object, lm_error *err) {
    assert(object); /* jansson takes finite numbers only */
    char *text = lm_json_text(object, 0);
    bool written = !metrics->file || (fprintf(metrics->file, "%s\n", text) > 0 && fflush(metrics->file) == 0);
    lm_status status = written ? LM_OK : lm_write_failure(metrics->path.text, err);
    free(text);
    json_decref(object);
    return status;
}

lm_status lm_metrics_add_update(lm_metrics *metrics, const lm_update_metrics *u, lm_error *err) {
    json_t *line = json_pack("{s:I, s:f, s:f, s:o, s:I, s:f, s:I}", "update_step", (json_int_t)u->update_step, "loss",
                             u->loss, "lr", u->lr, u->gradnorm_is_projected ? "projected_gradnorm" : "gradnorm",
                             isfinite(u->gradnorm) ? json_real(u->gradnorm) : json_null(), "tokens_seen",
                             (json_int_t)u->tokens_seen, "throughput_tokens", u->throughput_tokens, "max_memory",
                             (json_int_t)u->max_memory);
    if (u->bytes_sent > 0) json_object_set_new(line, "bytes_sent", json_integer(u->bytes_sent));
    if (!isnan(u->mfu)) json_object_set_new(line, "mfu", json_real(u->mfu));
    if (u->loss_scale > 0) {
        json_object_set_new(line, "loss_scale", json_real(u->loss_scale));
        json_object_set_new(line, "skipped_updates", json_integer(u->skipped_updates));
    }
    if (!isnan(u->refresh_seconds)) json_object_set_new(line, "refresh_seconds", json_real(u->refresh_seconds));
    if (u->cycles.restarts >= 0) {
        json_object_set_new(line, "n_lora_restarts", json_integer(u->cycles.restarts));
        json_object_set_new(line, "n_optimizer_resets", json_integer(u->cycles.resets));
    }
    return add_line(metrics, line, err);
}

lm_status lm_metrics_add_score(lm_metrics *metrics, int64_t update_step, const lm_score *score, lm_error *err) {
    return add_line(metrics,
                    json_pack("{s:I, s:f, s:f, s:I}", "update_step", (json_int_t)update_step, "eval_loss", score->loss,
                              "eval_perplexity", score->perplexity, "eval_tokens", (json_int_t)score->tokens),
                    err);
}

lm_status lm_metrics_sync(lm_metrics *metrics, lm_error *err) {
    return metrics->file ? lm_sync_path(metrics->path.text, err) : LM_OK;
}

void lm_metrics_close(lm_metrics *metrics) {
    if (metrics->file) fclose(metrics->file);
    metrics->file = NULL;
}
