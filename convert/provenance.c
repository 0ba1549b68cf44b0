#include "convert/provenance.h"

#include "common/formats/run_record.h"

/* The first release kept only its last job's hash. A later score over another number of tokens shows that an earlier
 * job was scored differently, so that job's hash is not known. */
static bool take_score(void *provenance, json_t *line, int64_t step) {
    lm_provenance *run = provenance;
    lm_evaluation found;
    if (!lm_evaluation_in_line(&found, line, step, run->settings)) return false;
    if (step <= run->state.counts.step)
        run->score = found;
    else if (!run->score.is_labelled && !found.is_labelled && found.validation.targets != run->score.validation.targets)
        run->score.validation.data_hash[0] = '\0';
    return true;
}

/* A checkpoint that was copied into another run's folder does not get that run's perplexity. */
static lm_status read_record(lm_provenance *run, const char *checkpoint, lm_error *err) {
    LM_TRY(lm_run_record_of_checkpoint(&run->settings, checkpoint, run->state.settings, err));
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
