#include "train/run/ownership.h"

#include "common/base/ownership.h"
#include "common/formats/record_lines.h"
#include "common/formats/run_record.h"
#include "kernels/counts.h"

static const char REMEDY[] = "choose another --save_dir";

/* A copy of some run's settings, such as one that was edited for --config, has neither checkpoints nor metrics beside
 * it. Damaged settings beside the run's checkpoints pass, since lm_settings_save keeps them under another name. */
static lm_status prove_settings(const char *path, const void *context, lm_error *err) {
    const lm_run *run = context;
    const char *save_dir = run->options.save_dir, *written_for;
    json_t *settings, *unused;
    lm_status status = lm_json_load(&settings, path, 0, err);
    if (status) return status == LM_BAD_INPUT && run->was_in_save_dir ? LM_OK : status;
    bool is_ours = json_unpack(settings, "{s:o, s:o, s:{s:s}}", "format_version", &unused, LM_DATA_HASH_KEY, &unused,
                               "options", "save_dir", &written_for) == 0 &&
                   (run->was_in_save_dir || lm_same_file(written_for, save_dir) ||
                    lm_path_exists(lm_path_join(save_dir, LM_METRICS_FILE).text));
    json_decref(settings);
    return lm_proved_if(is_ours);
}

static bool note_line(void *found, json_t *line, int64_t update) {
    (void)line, (void)update;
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

static lm_status check(const lm_run *run, const char *name, lm_status (*prove)(const char *, const void *, lm_error *),
                       lm_error *err) {
    return lm_check_replaceable(lm_path_join(run->options.save_dir, name).text,
                                (lm_proof){"the record of a run in this folder", REMEDY, prove, run}, err);
}

lm_status lm_check_records_replaceable(const lm_run *run, lm_error *err) {
    if (run->comm->rank != 0 || !lm_is_folder(run->options.save_dir)) return LM_OK;
    if (!lm_run_is_finished(run)) LM_TRY(check(run, LM_SETTINGS_FILE, prove_settings, err));
    LM_TRY(check(run, LM_METRICS_FILE, prove_lines, err));
    return check(run, LM_SAMPLES_FILE, prove_lines, err);
}
