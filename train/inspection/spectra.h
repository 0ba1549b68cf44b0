/* The spectra are the singular values of each target's gradient, of its change in one step, and of its change since the
 * initial weights, which a step file keeps so that they cost no memory and outlast the job. */
#pragma once

#include "train/inspection/step_files.h"

typedef enum {
    LM_SPECTRUM_GRADIENT,
    LM_SPECTRUM_UPDATE,
    LM_SPECTRUM_TOTAL_CHANGE,
    LM_SPECTRUM_MERGED_CHANGE, /* This is the total change of the matrix that a layer of factors multiplies by. */
    LM_SPECTRA
} lm_spectrum;

/* Zeroed spectra are empty. Planned ones must not move. */
typedef struct {
    const lm_shards *shards;
    /* These flat buffers lie in the plan's transient arena. The first two can hold the largest matrix. */
    lm_tensor matrix, rotated, vectors, norms, svd_workspace;

    float *values;   /* This has every spectrum of the step, with zeros for those that other ranks find. */
    int64_t *starts; /* [parameters * LM_SPECTRA + 1]: a spectrum ends in `values` where the next one starts. */
    lm_safetensors initial_weights;
    int64_t initial_step;
} lm_spectra;

/* The targets have spectra, and so have the trained factors of a linear layer. */
bool lm_spectra_cover(const lm_parameter *p);

void lm_spectra_plan(lm_spectra *spectra, const lm_shards *shards, lm_plan *plan);
void lm_spectra_free(lm_spectra *spectra);

/* This collective call opens the initial weights in `folder`. If there are none, it first saves the present weights
 * there, as those of `step`. */
LM_CHECKED lm_status lm_spectra_open(lm_spectra *spectra, const char *folder, int64_t step, lm_error *err);

/* One rank calls each of these two for a covered parameter. The first finds the spectrum of x / divisor, where x is
 * fp32. The second finds those of the changes since the initial weights. */
void lm_spectra_measure(lm_spectra *spectra, const lm_parameter *p, lm_spectrum which, lm_tensor x, double divisor);
LM_CHECKED lm_status lm_spectra_measure_total_change(lm_spectra *spectra, const lm_parameter *p, lm_error *err);
/* This is lm_spectra_measure for a matrix of the parameter's shape in host memory. */
void lm_spectra_measure_on_upload(lm_spectra *spectra, const lm_parameter *p, lm_spectrum which, const float *values);

/* This collective call starts the spectra anew. On rank 0, it first adds them to `lines`, which has an object for each
 * parameter. */
void lm_spectra_take(lm_spectra *spectra, json_t *lines);
