/* This is data parallelism in every sharding mode: gradient accumulation, the all-reduce or reduce-scatter of
 * gradients, and the all-gather of weights, overlapped with the passes. Per-layer steps are taken here too. Every call
 * is collective. */
#pragma once

#include "common/data/loader.h"
#include "train/inspection/inspector.h"
#include "train/parallel/accumulation.h"
#include "train/step/optimizer.h"

/* A feed has the micro-batches of a step. Its sequences are chosen, and its first micro-batch is prefetched, while the
 * device still works on the step before. The later micro-batches need no such help, since the host is ahead of the
 * device by then. */
typedef struct {
    lm_loader *loader;
    lm_global_batch global;
    lm_batch first;
    lm_status status; /* A failure waits here for the step that it belongs to. */
    lm_error error;
} lm_feed;

/* A window limits the passes to the gradients of some units. Once the gradients from the unit `pause_after` up are
 * complete, backward pauses for `at_pause`, which returns the unit of the next pause. */
typedef struct {
    lm_interval units;
    int pause_after;
    int (*at_pause)(void *context); /* This is NULL unless windows.c runs the passes. */
    void *context;
} lm_window;

/* A payload is the bytes that cross a ring once. */
typedef struct {
    int64_t in_group;      /* The ring is all ranks, or under hybrid sharding one group. */
    int64_t reduced;       /* So many of those bytes are summed for an owner. */
    int64_t across_groups; /* Under hybrid sharding, the rings of replicas together carry so many. */
} lm_payload;

/* A zeroed lm_parallel is closed. */
typedef struct {
    lm_model *model;
    const lm_shards *shards;
    lm_optimizer *optimizer;
    lm_inspector *inspector;
    lm_collective *collectives; /* This can hold the collectives of one unit. */
    lm_sum_job *sum_jobs;       /* This can hold a job for each parameter. */
    lm_payload payload;         /* This counts the present step, except for `reduced`. */

    int64_t *weight_handles, *gradient_handles; /* Each unit has those of its collectives in flight. */
    int gathered[LM_UNIT_BUFFERS];              /* This is the unit in each buffer of weights, or -1. */
    bool must_publish, publishes_frozen;        /* These tell which weights have yet to start for the other ranks. */

    lm_step *step; /* This is NULL outside a step's passes, and in passes that take no step. */
    lm_window window;
    lm_accumulation at; /* The caller sets the step's number, before its passes. */
    bool is_last_batch;
    bool lacks_data; /* This rank has failed to read a micro-batch since lm_windows_run_passes began. */
    /* Backward counts down, so the units below these have not yet started, or finished, their reduction. */
    int unstarted, unfinished;
    int stepped_units; /* So many units have taken their per-layer step, before any value that was not finite. */
} lm_parallel;

/* This installs the model's hooks. */
void lm_parallel_open(lm_parallel *parallel, lm_optimizer *optimizer, lm_inspector *inspector);
void lm_parallel_close(lm_parallel *parallel);

/* This runs every micro-batch of the feed forward and backward. Each owner is left with the gradient of loss_scale
 * times the mean loss, or under --per_layer has stepped by it, as long as all is finite. The losses and the gradients'
 * squares go to the model's accumulator. A rank that fails to read still joins every collective, and then returns its
 * own failure. With a NULL `step`, no layer is stepped. */
LM_CHECKED lm_status lm_parallel_run_passes(lm_parallel *parallel, const lm_feed *feed, lm_step *step,
                                            double loss_scale, lm_error *err);

/* This is lm_optimizer_step, as the inspector sees it. */
void lm_parallel_step(lm_parallel *parallel, lm_step *step, lm_interval units, double gradient_scale);

/* This comes after the owners have changed their weights. The next forward pass overlaps their all-gather. */
void lm_parallel_publish_weights(lm_parallel *parallel, bool frozen_too);
/* This comes before anything but a pass uses the weights. */
void lm_parallel_settle(lm_parallel *parallel);

/* These plan a payload for the present requests: that of the passes for the gradients of some units, and the bytes
 * of lm_parallel_publish_weights. */
void lm_parallel_add_passes_payload(lm_payload *payload, lm_parallel *parallel, lm_interval units,
                                    int64_t micro_batches);
int64_t lm_parallel_publishing_payload(lm_parallel *parallel);

typedef struct {
    int64_t in_group, across_groups;
} lm_bytes_sent;

/* These give the bytes of weights, gradients and preconditioned gradients that the average rank sends, if every
 * collective runs on a ring: for a payload and the bytes that `precondition` shares, and in this step. */
lm_bytes_sent lm_parallel_sent_by_a_rank(const lm_parallel *parallel, lm_payload payload, int64_t shared_bytes);
int64_t lm_parallel_bytes_just_sent(const lm_parallel *parallel, const lm_step *step);
