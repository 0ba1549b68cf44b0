#include "train/records/metrics.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/base/ownership.h"
#include "common/formats/run_history.h"
#include "kernels/counts.h"

#define TENSORS_FILE "tensors.jsonl"

static bool note_line(void *found, json_t *line, int64_t step) {
    (void)line, (void)step;
    return *(bool *)found = true;
}

/* A kill may have cut the first line short, and a power cut may have zeroed it, which reads as empty text. */
static lm_status prove_lines(const char *path, const void *context, lm_error *err) {
    (void)context;
    static const char opening[] = "{\"update_step\"";
    lm_path pattern = lm_path_of("%.*s*", (int)lm_min(lm_file_bytes(path), (int64_t)sizeof opening - 1), opening);
    lm_status status = lm_prove_by_opening(path, pattern.text, err);
    if (status == LM_BAD_INPUT) status = lm_prove_by_opening(path, "", err);
    if (status != LM_BAD_INPUT) return status;
    bool found = false;
    LM_TRY(lm_record_lines_read(&(lm_line_reader){note_line, &found}, path, err));
    return lm_proved_if(found);
}

/* In a save_dir of the first release, this name was the user's, so a file that is not lm-train's stops no job. */
static bool has_own_tensors(const char *path) {
    static const char opening[] =
        "{\"update_step\": [0-9]*, \"tensor\": \"*\", \"grad_norm\": *, \"weight_norm\": *, \"update_norm\": *";
    return lm_check_replaceable(path, (lm_proof){"", "", lm_prove_by_opening, opening}, &(lm_error){0}) == LM_OK;
}

/* Only a run's first job writes parent_metrics.jsonl. */
lm_status lm_metrics_check_replaceable(const char *save_dir, bool is_resumed, lm_error *err) {
    lm_proof proof = {"the record of a run in this folder", "choose another --save_dir", prove_lines, NULL};
    LM_TRY(lm_check_replaceable(lm_path_join(save_dir, LM_METRICS_FILE).text, proof, err));
    if (!is_resumed) LM_TRY(lm_check_replaceable(lm_path_join(save_dir, LM_PARENT_METRICS_FILE).text, proof, err));
    return lm_check_replaceable(lm_path_join(save_dir, LM_SAMPLES_FILE).text, proof, err);
}

lm_status lm_metrics_replace_by_copy(const lm_lease *lease, lm_error *err) {
    LM_TRY(lm_journal_replace_by_copy(lm_path_join(lease->folder.text, LM_METRICS_FILE).text, err));
    LM_TRY(lm_journal_replace_by_copy(lm_path_join(lease->folder.text, LM_SAMPLES_FILE).text, err));
    lm_path tensors = lm_path_join(lease->folder.text, TENSORS_FILE);
    if (has_own_tensors(tensors.text)) LM_TRY(lm_journal_replace_by_copy(tensors.text, err));
    lm_tensorboard_replace_by_copy(lease);
    return LM_OK;
}

/* *last is the last line kept, or NULL. The caller releases it. */
static lm_status rewind_lines(json_t **last, const char *path, int64_t resumed_step, lm_error *err) {
    *last = NULL;
    lm_remove_temporaries(path);
    if (resumed_step < 0) return lm_file_bytes(path) > 0 ? lm_move_aside(path, err) : LM_OK;
    return lm_journal_drop_lines_after(last, path, resumed_step, err);
}

static lm_status rewind_files(lm_metrics *metrics, int64_t resumed_step, const json_t *settings, lm_error *err) {
    json_t *last;
    lm_evaluation score;
    LM_TRY(rewind_lines(&last, metrics->lines.path.text, resumed_step, err));
    if (lm_evaluation_in_line(&score, last, resumed_step, settings)) metrics->resumed_score = score.validation;
    metrics->resumed_line = last;
    LM_TRY(rewind_lines(&last, metrics->samples.path.text, resumed_step, err));
    json_decref(last);
    metrics->has_foreign_tensors = !has_own_tensors(metrics->tensors.path.text);
    if (!metrics->has_foreign_tensors) {
        LM_TRY(rewind_lines(&last, metrics->tensors.path.text, resumed_step, err));
        json_decref(last);
    }
    return lm_journal_append(&metrics->lines, "", 0, err);
}

lm_status lm_metrics_open(lm_metrics *metrics, const lm_lease *lease, int64_t resumed_step, lm_error *err) {
    const char *folder = lease->folder.text;
    *metrics = (lm_metrics){.lines = {lease, lm_path_join(folder, LM_METRICS_FILE)},
                            .samples = {lease, lm_path_join(folder, LM_SAMPLES_FILE)},
                            .tensors = {lease, lm_path_join(folder, TENSORS_FILE)}};
    const char *path = metrics->lines.path.text;
    if (lm_file_bytes(path) > 0 && resumed_step < 0)
        lm_log("%s has steps that no checkpoint holds, so the run starts from its beginning", path);

    json_t *settings; /* A finished run's settings are not rewritten, so they may be damaged. */
    if (lm_json_load(&settings, lm_path_join(folder, LM_SETTINGS_FILE).text, 0, &(lm_error){0}))
        settings = json_object();
    lm_status status = rewind_files(metrics, resumed_step, settings, err);
    if (!status) lm_tensorboard_open(&metrics->events, lease, resumed_step, settings);
    json_decref(settings);
    return status;
}

/* This takes over both objects. The label, which may be NULL, goes into the line, and to TensorBoard as text. */
static lm_status add_line(lm_metrics *metrics, json_t *scalars, json_t *label, lm_error *err) {
    assert(scalars); /* jansson takes only finite numbers. */
    json_t *line = json_copy(scalars);
    if (label) json_object_update(line, label);
    lm_status status = metrics->lines.lease ? lm_journal_append_line(&metrics->lines, line, err) : LM_OK;
    if (!status) lm_tensorboard_add_scalars(&metrics->events, scalars);
    if (!status && label) {
        char *text = lm_json_text(label, 0);
        lm_tensorboard_add_text(&metrics->events, json_integer_value(json_object_get(line, "update_step")), "eval_data",
                                text);
        free(text);
    }
    json_decref(line);
    json_decref(label);
    json_decref(scalars);
    return status;
}

/* TensorBoard gets each number of a tensor as KEY/TENSOR, so that it shows the tensors of one key side by side. */
static lm_status add_tensors(lm_metrics *metrics, int64_t step, const json_t *lines, lm_error *err) {
    const char *path = metrics->tensors.path.text;
    if (metrics->has_foreign_tensors && lm_path_exists(path)) LM_TRY(lm_move_aside(path, err));
    metrics->has_foreign_tensors = false;
    json_t *scalars = json_pack("{s:I}", "update_step", (json_int_t)step), *value;
    lm_status status = LM_OK;
    for (size_t i = 0; i < json_array_size(lines) && !status; i++) {
        json_t *line = json_array_get(lines, i);
        const char *key, *tensor = json_string_value(json_object_get(line, "tensor"));
        status = lm_journal_append_line(&metrics->tensors, line, err);
        json_object_foreach(line, key, value) {
            if (json_is_real(value) || json_is_null(value))
                json_object_set(scalars, lm_path_of("%s/%s", key, tensor).text, value);
        }
    }
    if (!status) lm_tensorboard_add_scalars(&metrics->events, scalars);
    json_decref(scalars);
    return status;
}

/* json_real gives NULL for a loss or a norm that is not finite, which "o?" writes as null. */
lm_status lm_metrics_add_step(lm_metrics *metrics, const lm_step_metrics *m, lm_error *err) {
    if (m->inspection.lines) LM_TRY(add_tensors(metrics, m->step, m->inspection.lines, err));
    json_t *line = json_pack(
        "{s:I, s:o?, s:f, s:o?, s:I, s:f, s:I}", "update_step", (json_int_t)m->step, "loss", json_real(m->loss), "lr",
        m->lr, m->gradnorm_is_projected ? "projected_gradnorm" : "gradnorm", json_real(m->gradnorm), "tokens_seen",
        (json_int_t)m->tokens_seen, "throughput_tokens", m->throughput_tokens, "max_memory", (json_int_t)m->max_memory);
    if (m->bytes_sent > 0) json_object_set_new(line, "bytes_sent", json_integer(m->bytes_sent));
    if (!isnan(m->mfu)) json_object_set_new(line, "mfu", json_real(m->mfu));
    if (m->loss_scale > 0) json_object_set_new(line, "loss_scale", json_real(m->loss_scale));
    if (m->loss_scale > 0 || m->skipped_steps > 0)
        json_object_set_new(line, "skipped_updates", json_integer(m->skipped_steps));
    if (!isnan(m->refresh_seconds)) json_object_set_new(line, "refresh_seconds", json_real(m->refresh_seconds));
    if (m->cycles.restarts >= 0) {
        json_object_set_new(line, "n_lora_restarts", json_integer(m->cycles.restarts));
        json_object_set_new(line, "n_optimizer_resets", json_integer(m->cycles.resets));
    }
    const char *name;
    json_t *mean;
    json_object_foreach(m->inspection.means, name, mean) {
        json_object_set(line, lm_path_of("optimizer/%s", name).text, mean);
    }
    return add_line(metrics, line, NULL, err);
}

static void put_score(json_t *scalars, const char *name, lm_score score) {
    json_object_set_new(scalars, lm_key_of_set("eval_loss", name).text, json_real(score.loss));
    json_object_set_new(scalars, lm_key_of_set(LM_PERPLEXITY_KEY, name).text, json_real(score.perplexity));
    json_object_set_new(scalars, lm_key_of_set(LM_EVAL_TOKENS_KEY, name).text, json_integer(score.tokens));
    if (isfinite(score.legacy_perplexity))
        json_object_set_new(scalars, lm_key_of_set(LM_LEGACY_PERPLEXITY_KEY, name).text,
                            json_real(score.legacy_perplexity));
}

lm_status lm_metrics_add_scores(lm_metrics *metrics, int64_t step, const lm_set_score *sets, int count, lm_error *err) {
    json_t *scalars = json_pack("{s:I}", "update_step", (json_int_t)step),
           *label = lm_validation_label(&sets->validation);
    put_score(scalars, "", sets->score);
    for (const lm_set_score *set = sets; set < sets + count; set++) {
        if (!set->name[0]) continue;
        put_score(scalars, set->name, set->score);
        json_object_set_new(label, lm_key_of_set(LM_VAL_DATA_HASH_KEY, set->name).text,
                            json_string(set->validation.data_hash));
    }
    LM_TRY(add_line(metrics, scalars, label, err));
    return lm_metrics_sync(metrics, err); /* No checkpoint follows an evaluation that a resumed job makes up. */
}

lm_status lm_metrics_add_sample(lm_metrics *metrics, int64_t step, const char *prompt, const char *text,
                                lm_error *err) {
    if (!metrics->lines.lease) return LM_OK;
    json_t *line = json_pack("{s:I, s:o, s:o}", "update_step", (json_int_t)step, "prompt", lm_json_string(prompt),
                             "text", lm_json_string(text));
    char *whole = lm_format("%s%s", json_string_value(json_object_get(line, "prompt")),
                            json_string_value(json_object_get(line, "text")));
    lm_status status = lm_journal_append_line(&metrics->samples, line, err);
    if (!status) lm_tensorboard_add_text(&metrics->events, step, "samples", whole);
    free(whole);
    json_decref(line);
    return status;
}

lm_status lm_metrics_sync(lm_metrics *metrics, lm_error *err) {
    if (!metrics->lines.lease) return LM_OK;
    lm_status status = lm_journal_sync(&metrics->lines, err);
    if (!status) status = lm_journal_sync(&metrics->samples, err);
    if (!status) status = lm_journal_sync(&metrics->tensors, err);
    if (!status) lm_tensorboard_sync(&metrics->events);
    return lm_lease_check(metrics->lines.lease, status, err);
}

void lm_metrics_close(lm_metrics *metrics) {
    lm_journal_close(&metrics->lines);
    lm_journal_close(&metrics->samples);
    lm_journal_close(&metrics->tensors);
    lm_tensorboard_close(&metrics->events);
    json_decref(metrics->resumed_line);
    metrics->resumed_line = NULL;
    metrics->lines.lease = NULL;
}
