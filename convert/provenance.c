#include "convert/provenance.h"

#include <stdio.h>
#include <stdlib.h>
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

/* A live run's last line may be half written. */
static json_t *last_score(const char *path, int64_t update) {
    FILE *file = fopen(path, "r");
    if (!file) return NULL;
    json_t *score = NULL;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        json_t *record = strstr(line, "\"eval_perplexity\"") ? json_loads(line, 0, NULL) : NULL;
        if (json_is_number(json_object_get(record, "eval_perplexity")) &&
            json_integer_value(json_object_get(record, "update_step")) <= update) {
            json_decref(score);
            score = json_incref(record);
        }
        json_decref(record);
    }
    free(line);
    fclose(file);
    return score;
}

lm_status lm_provenance_read(lm_provenance *run, const char *checkpoint, lm_error *err) {
    *run = (lm_provenance){0};
    LM_TRY(lm_checkpoint_read_state(&run->state, checkpoint, err));
    json_t *file;
    lm_error unused;
    if (lm_json_load(&file, lm_path_join(checkpoint, "../" LM_SETTINGS_FILE).text, 0, &unused)) return LM_OK;
    if (is_same_run(file, run->state.settings)) {
        run->settings = json_incref(file);
        run->score = last_score(lm_path_join(checkpoint, "../" LM_METRICS_FILE).text, run->state.counts.update_step);
    }
    json_decref(file);
    return LM_OK;
}

void lm_provenance_free(lm_provenance *run) {
    json_decref(run->state.settings);
    json_decref(run->settings);
    json_decref(run->score);
    *run = (lm_provenance){0};
}
