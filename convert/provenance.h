/* What is known of the run that saved a checkpoint. */
#pragma once

#include "common/formats/checkpoint.h"
#include "common/formats/run_record.h"

/* The last two are zero unless the checkpoint still lies in its own run's save_dir. */
typedef struct {
    lm_training_state state;
    json_t *settings;    /* settings.json */
    lm_evaluation score; /* the last in metrics.jsonl, up to the checkpoint's step */
} lm_provenance;

/* Free it after a failure too. */
LM_CHECKED lm_status lm_provenance_read(lm_provenance *run, const char *checkpoint, lm_error *err);
void lm_provenance_free(lm_provenance *run);
