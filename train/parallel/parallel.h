/* Moves weights and gradients between the ranks while a pass runs, in every sharding mode, and takes per-layer steps.
 * Every call is collective. */
#pragma once

#include "common/model/pass.h"
#include "train/parallel/feed.h"
#include "train/step/optimizer.h"

/* Zeroed means closed. */
typedef struct {
    lm_pass *pass;
    lm_model *model;
    lm_optimizer *optimizer;
    lm_collective *transfers; /* room for a unit's */
    int64_t payload;          /* bytes that have had to cross the ring once, in this update */

    int64_t *weight_tickets;       /* for each unit */
    int gathered[LM_UNIT_BUFFERS]; /* the unit in each buffer of weights, or -1 */

    lm_step *step; /* NULL outside an update's passes */
    bool is_first_batch, is_last_batch;
    int64_t *gradient_tickets;
    int unsent, unreceived; /* units below these still are, as backward counts down */
    int stepped_units;      /* per layer, in this update: those that came before any value that is not finite */
} lm_parallel;

/* Listens to the pass from here on. */
void lm_parallel_open(lm_parallel *parallel, lm_pass *pass, lm_optimizer *optimizer);
void lm_parallel_close(lm_parallel *parallel);

/* Leaves with each holder the gradient of loss_scale times the mean loss over the feed's rows, or with per-layer
 * updates takes the optimizer's steps by it, as long as all is finite. Adds the losses and the gradients' squares to
 * the pass. A rank that fails to read still joins every collective, and then returns its own failure. */
LM_CHECKED lm_status lm_parallel_run_passes(lm_parallel *parallel, const lm_feed *feed, lm_step *step,
                                            double loss_scale, lm_error *err);

/* After the owners have changed their weights. The transfers may last into the next pass. */
void lm_parallel_publish_weights(lm_parallel *parallel, bool frozen_too);
/* Before anything but a pass uses the weights. */
void lm_parallel_settle(lm_parallel *parallel);

/* The bytes of weights, gradients and preconditioned gradients that the average rank sends in an update, if every
 * collective runs on a ring: as it will be, or as it was in this one. */
int64_t lm_parallel_bytes_sent(lm_parallel *parallel, int64_t micro_batches, bool refreshing);
int64_t lm_parallel_bytes_just_sent(const lm_parallel *parallel, const lm_step *step);
