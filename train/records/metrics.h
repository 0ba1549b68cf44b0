/* A run records its progress in metrics.jsonl, samples.jsonl and tensors.jsonl, and the same again as TensorBoard's
 * events. Only rank 0 opens these files. On the other ranks, the calls that add to them do nothing. */
#pragma once

#include "common/formats/run_record.h"
#include "common/model/scoring.h"
#include "train/inspection/inspector.h"
#include "train/peft/relora.h"
#include "train/records/tensorboard.h"

typedef struct {
    int64_t step;
    double loss, gradnorm; /* In a skipped step, one or both are not finite. */
    double lr;
    bool gradnorm_is_projected;
    int64_t tokens_seen;
    int64_t bytes_sent; /* A single rank sends 0 bytes. */
    double throughput_tokens;
    int64_t max_memory; /* This is in bytes, on the rank that has used most. */
    double mfu;         /* This is NaN where the device's peak FLOPs are not known. */
    double loss_scale;  /* This is 0 unless the loss is scaled. */
    int64_t skipped_steps;
    double refresh_seconds; /* This is NaN unless the optimizer had a refresh. */
    lm_relora_counts cycles;
    lm_inspection inspection;
} lm_step_metrics;

typedef struct {
    const char *name; /* The name is empty for the unnamed validation set. */
    lm_validation validation;
    lm_score score;
} lm_set_score;

/* Zeroed metrics are closed. */
typedef struct {
    lm_journal lines, samples, tensors;
    lm_tensorboard events;
    bool has_foreign_tensors;    /* The tensors.jsonl is not lm-train's, and stays until a step needs its name. */
    json_t *resumed_line;        /* This is the last line that a resume kept, or NULL. */
    lm_validation resumed_score; /* That line's first set is this data. It is zeroed if the line is no evaluation. */
} lm_metrics;

/* This refuses a file in save_dir that has the name of one of these records, but that lm-train did not write. */
LM_CHECKED lm_status lm_metrics_check_replaceable(const char *save_dir, bool is_resumed, lm_error *err);

/* This replaces the files by copies before they are opened, so that nobody sees what an ousted job still writes to
 * them. */
LM_CHECKED lm_status lm_metrics_replace_by_copy(const lm_lease *lease, lm_error *err);

/* settings.json must have been saved. A resumed run drops the lines after `resumed_step`, whose steps will run again,
 * in a time that depends on those lines only. A new run gives a negative step, and earlier files are moved aside. */
LM_CHECKED lm_status lm_metrics_open(lm_metrics *metrics, const lm_lease *lease, int64_t resumed_step, lm_error *err);
LM_CHECKED lm_status lm_metrics_add_step(lm_metrics *metrics, const lm_step_metrics *m, lm_error *err);
/* All sets share one line. The first has the plain keys, and each named one has KEY/NAME. */
LM_CHECKED lm_status lm_metrics_add_scores(lm_metrics *metrics, int64_t step, const lm_set_score *sets, int count,
                                           lm_error *err);
/* `text` is what the model added to `prompt`. */
LM_CHECKED lm_status lm_metrics_add_sample(lm_metrics *metrics, int64_t step, const char *prompt, const char *text,
                                           lm_error *err);
/* The metrics are synced before each save, so that no checkpoint is ever ahead of them. */
LM_CHECKED lm_status lm_metrics_sync(lm_metrics *metrics, lm_error *err);
void lm_metrics_close(lm_metrics *metrics);
