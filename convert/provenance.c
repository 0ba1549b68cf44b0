#include "convert/provenance.h"

#include <string.h>

#include "common/formats/run_record.h"

/* A checkpoint that was copied into another run's folder must not get that run's perplexity. */
static bool is_same_run(const json_t *file, json_t *shaping) {
    const json_t *options = json_object_get(file, "options");
    const char *name;
    json_t *value;
    json_object_foreach(shaping, name, value) {
        const json_t *saved = json_object_get(strcmp(name, LM_DATA_HASH_KEY) == 0 ? file : options, name);
        if (saved && !json_equal(saved, value)) return false;
    }
    return options != NULL;
}

static bool take_score(void *provenance, json_t *line, int64_t update) {
    lm_provenance *run = provenance;
    lm_evaluation found;
    if (!lm_evaluation_in_line(&found, line, update)) return false;
    if (update <= run->state.counts.update_step) run->score = found;
    return true;
}

static lm_status read_record(lm_provenance *run, const char *checkpoint, lm_error *err) {
    json_t *file;
    LM_TRY(lm_json_load(&file, lm_path_join(checkpoint, "../" LM_SETTINGS_FILE).text, 0, err));
    if (is_same_run(file, run->state.settings)) run->settings = json_incref(file);
    json_decref(file);
    if (!run->settings) return LM_OK;
    lm_line_reader reader = {.take = take_score, .context = run, .only_with = LM_PERPLEXITY_KEY};
    return lm_record_lines_read(&reader, lm_path_join(checkpoint, "../" LM_METRICS_FILE).text, err);
}

/* A record that is missing or unfit costs the card some lines, and does not stop the export. */
lm_status lm_provenance_read(lm_provenance *run, const char *checkpoint, lm_error *err) {
    *run = (lm_provenance){0};
    LM_TRY(lm_checkpoint_read_state(&run->state, checkpoint, err));
    lm_status status = read_record(run, checkpoint, err);
    if (status) run->score = (lm_evaluation){0};
    return status == LM_BAD_INPUT ? LM_OK : status;
}

void lm_provenance_free(lm_provenance *run) {
    json_decref(run->state.settings);
    json_decref(run->settings);
    *run = (lm_provenance){0};
}
