#include "train/metrics.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"

enum { WINDOW_BYTES = 4096 }; /* several times the longest line */
enum { COPIED_BYTES = 1 << 20 };

static lm_path path_under(const lm_claim *claim) {
    return lm_path_join(claim->folder.text, "metrics.jsonl");
}

static lm_status copy(lm_output *out, const lm_input *in, lm_error *err) {
    char *piece = lm_alloc(COPIED_BYTES, 1);
    lm_status status = LM_OK;
    while (!status && out->bytes < in->bytes) {
        int64_t bytes = lm_min(COPIED_BYTES, in->bytes - out->bytes);
        status = lm_input_read(in, piece, out->bytes, bytes, err);
        if (!status) status = lm_output_append(out, piece, bytes, err);
    }
    free(piece);
    return status;
}

lm_status lm_metrics_replace_by_copy(const lm_claim *claim, lm_error *err) {
    lm_path path = path_under(claim);
    if (!lm_path_exists(path.text)) return LM_OK;
    lm_input in;
    lm_output out = {0};
    LM_TRY(lm_input_open(&in, path.text, err));
    lm_status status = lm_output_open(&out, path.text, err);
    if (!status) status = copy(&out, &in, err);
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    lm_input_close(&in);
    return status;
}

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

static lm_status open_for_appending(lm_metrics *metrics, lm_error *err) {
    metrics->descriptor = open(metrics->path.text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    return metrics->descriptor >= 0 ? LM_OK : lm_write_failure(metrics->path.text, err);
}

lm_status lm_metrics_open(lm_metrics *metrics, const lm_claim *claim, int64_t resumed_step, lm_error *err) {
    *metrics = (lm_metrics){.claim = claim, .path = path_under(claim), .descriptor = -1};
    const char *path = metrics->path.text;
    lm_remove_temporaries(path);
    if (lm_file_bytes(path) > 0 && resumed_step >= 0) LM_TRY(drop_lines_after(metrics, resumed_step, err));
    if (lm_file_bytes(path) > 0 && resumed_step < 0) {
        lm_log("%s has updates that no checkpoint holds, so the run starts from its beginning", path);
        LM_TRY(lm_move_aside(path, err));
    }
    return open_for_appending(metrics, err);
}

static lm_status append(lm_metrics *metrics, const char *line, lm_error *err) {
    LM_TRY(lm_claim_check(metrics->claim, LM_OK, err));
    for (ssize_t written; *line; line += written)
        if ((written = write(metrics->descriptor, line, strlen(line))) < 0)
            return lm_write_failure(metrics->path.text, err);
    return LM_OK;
}

/* Takes over `object`. */
static lm_status add_line(lm_metrics *metrics, json_t *object, lm_error *err) {
    assert(object); /* jansson takes finite numbers only */
    char *text = lm_json_text(object, 0), *line = lm_format("%s\n", text);
    lm_status status = metrics->claim ? append(metrics, line, err) : LM_OK;
    free(line);
    free(text);
    json_decref(object);
    return status;
}

static json_t *real_or_null(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

lm_status lm_metrics_add_update(lm_metrics *metrics, const lm_update_metrics *u, lm_error *err) {
    json_t *line =
        json_pack("{s:I, s:o, s:f, s:o, s:I, s:f, s:I}", "update_step", (json_int_t)u->update_step, "loss",
                  real_or_null(u->loss), "lr", u->lr, u->gradnorm_is_projected ? "projected_gradnorm" : "gradnorm",
                  real_or_null(u->gradnorm), "tokens_seen", (json_int_t)u->tokens_seen, "throughput_tokens",
                  u->throughput_tokens, "max_memory", (json_int_t)u->max_memory);
    if (u->bytes_sent > 0) json_object_set_new(line, "bytes_sent", json_integer(u->bytes_sent));
    if (!isnan(u->mfu)) json_object_set_new(line, "mfu", json_real(u->mfu));
    if (u->loss_scale > 0) json_object_set_new(line, "loss_scale", json_real(u->loss_scale));
    if (u->loss_scale > 0 || u->skipped_updates > 0)
        json_object_set_new(line, "skipped_updates", json_integer(u->skipped_updates));
    if (!isnan(u->refresh_seconds)) json_object_set_new(line, "refresh_seconds", json_real(u->refresh_seconds));
    if (u->cycles.restarts >= 0) {
        json_object_set_new(line, "n_lora_restarts", json_integer(u->cycles.restarts));
        json_object_set_new(line, "n_optimizer_resets", json_integer(u->cycles.resets));
    }
    return add_line(metrics, line, err);
}

lm_status lm_metrics_add_score(lm_metrics *metrics, int64_t update_step, const lm_score *score, lm_error *err) {
    LM_TRY(add_line(metrics,
                    json_pack("{s:I, s:f, s:f, s:I}", "update_step", (json_int_t)update_step, "eval_loss", score->loss,
                              "eval_perplexity", score->perplexity, "eval_tokens", (json_int_t)score->tokens),
                    err));
    return lm_metrics_sync(metrics, err); /* no checkpoint follows one that was made up */
}

/* A network file system may report a full disk only at the close. */
static lm_status sync_and_reopen(lm_metrics *metrics, lm_error *err) {
    if (fsync(metrics->descriptor) != 0) return lm_write_failure(metrics->path.text, err);
    int closed = close(metrics->descriptor);
    metrics->descriptor = -1;
    return closed == 0 ? open_for_appending(metrics, err) : lm_write_failure(metrics->path.text, err);
}

lm_status lm_metrics_sync(lm_metrics *metrics, lm_error *err) {
    return metrics->claim ? lm_claim_check(metrics->claim, sync_and_reopen(metrics, err), err) : LM_OK;
}

void lm_metrics_close(lm_metrics *metrics) {
    if (metrics->claim && metrics->descriptor >= 0) close(metrics->descriptor);
    metrics->claim = NULL;
}
