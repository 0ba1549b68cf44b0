/* Sharding decides which rank owns which rows of each parameter, and where a rank keeps its local shard.
 *
 * The model's passes see whole units. The optimizer and the checkpoints see this rank's local shards. A linear layer
 * with all its parts has one owner, and so has a norm's weight. The embedding and the head are too large for that, and
 * are split by rows where the optimizer allows. */
#pragma once

#include "common/model/loading/init.h"

typedef enum {
    LM_SHARD_NONE,      /* Every rank has everything, as under DDP. */
    LM_SHARD_OPTIMIZER, /* Only the owner has the master weight and the optimizer's state, as under ZeRO-1. */
    LM_SHARD_FULL,      /* Only the owner keeps the weight and its gradient too, as under FSDP. */
    LM_SHARD_HYBRID,    /* Each group of ranks shards a replica fully, as under HSDP. */
} lm_sharding;

/* As a split_grain, this stands for the length of a row of the embedding and the head. */
enum { LM_ROW_GRAIN = -1 };

typedef struct {
    lm_sharding sharding;  /* Hybrid sharding is LM_SHARD_FULL here, with a group_size below the world's. */
    int group_size;        /* So many consecutive ranks share one replica of the model. It is 1 without sharding. */
    int64_t split_grain;   /* A split falls after a multiple of so many elements. With 0, no parameter is split. */
    bool per_layer;        /* A unit's gradient lasts only until another unit needs its buffer. */
    bool pooled_gradients; /* An lm_gradient_pool has the gradients that are kept. */
    bool without_masters;  /* The bf16 weights are all that there is. */
    bool bf16_gradients;   /* The local shards keep the gradients, in bf16. */
    bool reduces_bf16;     /* The ranks sum their gradients in bf16. */
} lm_storage;

/* This is what a rank has of a parameter outside the units. Each tensor is absent where the unit's own serves. */
typedef struct {
    lm_tensor master;           /* The 16-bit weight is rounded from this fp32 one. */
    lm_tensor weight, gradient; /* [1, lm_owned_elements]; a gradient is whole unless the shards split gradients. */
} lm_local_shard;

enum { LM_UNIT_BUFFERS = 3 };

/* Zeroed shards are empty. Planned ones must not move. */
typedef struct {
    lm_model *model;
    lm_storage storage;
    int *owners;           /* Each parameter has a rank here, or -1 if it is split. This is NULL without sharding. */
    lm_local_shard *local; /* Each parameter has one. */
    lm_arena weight_buffers[LM_UNIT_BUFFERS], gradient_buffers[LM_UNIT_BUFFERS], send_buffers[LM_UNIT_BUFFERS];
    lm_arena kept_buffers[LM_UNIT_BUFFERS]; /* Under per-layer updates, the units' bf16 gradients reuse these. */
    lm_tensor
        *sent_gradients; /* Each unit has one in the send buffers. This is NULL unless the storage reduces_bf16. */
} lm_shards;

static inline int lm_shards_replica_count(const lm_shards *shards) {
    return shards->model->device->comm->world_size / shards->storage.group_size;
}

/* This says which replica this rank has a shard of. What must count once over the ranks counts in replica 0. */
static inline int lm_shards_replica(const lm_shards *shards) {
    return shards->model->device->comm->rank / shards->storage.group_size;
}

static inline bool lm_shards_are_hybrid(const lm_shards *shards) {
    return shards->storage.group_size > 1 && lm_shards_replica_count(shards) > 1;
}

/* This is the group in which a parameter's owner is the root of its collectives. */
static inline lm_process_group lm_shards_group(const lm_shards *shards) {
    return lm_shards_are_hybrid(shards) ? LM_SHARD_GROUP : LM_WORLD;
}

/* shard_assignment.c has these. Every rank finds the same answers. An owner is a rank of the first shard group, and the
 * ranks with the same index in the other groups own the same rows. */

int *lm_assign_owners(const lm_parameters *parameters, int group_size, int64_t split_grain);
/* This returns a rank for each item, in an array that the caller frees. The costliest item that is left goes to the
 * least loaded rank, and ties go to the lower index. */
int *lm_balance_over_ranks(const int64_t *costs, int count, int world_size);
/* This gives the ranks that may own rows of the parameter. Without sharding, that is rank 0. */
lm_interval lm_owning_ranks(const lm_shards *shards, const lm_parameter *p);
/* The count is 0 if the rank owns none of the rows. Without sharding, every rank owns all. */
lm_interval lm_owned_rows(const lm_shards *shards, const lm_parameter *p, int rank);
/* These say where those rows lie in the unit, with their padding, and where their gradient lies in this step. */
lm_interval lm_owned_elements(const lm_shards *shards, const lm_parameter *p, int rank);
lm_interval lm_owned_gradient_elements(const lm_shards *shards, const lm_parameter *p, int rank);

/* shards.c has the rest. */

/* This plans a declared model's weights and gradients, in place of lm_model_plan_weights. */
void lm_shards_plan(lm_shards *shards, lm_model *model, lm_plan *plan, lm_storage storage);
void lm_shards_free(lm_shards *shards);
lm_weight_sink lm_shards_sink(const lm_shards *shards);

static inline bool lm_shards_have_masters(const lm_shards *shards) {
    return shards->model->dtype != LM_F32 && !shards->storage.without_masters;
}

/* Only the owner keeps a gradient. */
static inline bool lm_shards_split_gradients(const lm_shards *shards) {
    return shards->storage.sharding == LM_SHARD_FULL;
}

static inline bool lm_shards_reuse_gradient_buffers(const lm_shards *shards) {
    return shards->storage.sharding == LM_SHARD_FULL || shards->storage.per_layer || shards->storage.bf16_gradients;
}

/* Backward leaves this gradient in the unit's `gradients`, from where it is sent or kept. */
static inline bool lm_is_computed_whole(const lm_parameter *p) {
    return p->requires_grad && p->strip_elements == 0;
}

/* Gradients are kept in this type until the optimizer has read them. */
static inline lm_dtype lm_shards_gradient_dtype(const lm_shards *shards) {
    return shards->storage.bf16_gradients ? LM_BF16 : LM_F32;
}

/* The collectives of a unit's gradients work in this buffer. */
static inline lm_tensor lm_sent_gradients(const lm_shards *shards, const lm_unit *unit) {
    return shards->storage.reduces_bf16 ? shards->sent_gradients[unit->index] : unit->gradients;
}

/* A gradient lies so many elements later there than in the unit's `gradients`. */
static inline int64_t lm_sent_gradient_shift(const lm_shards *shards, const lm_parameter *p) {
    return shards->storage.reduces_bf16 ? p->region.offset - p->gradient_offset : 0;
}

/* Where the units reuse a few buffers, this says which one a unit has. */
int lm_shards_unit_buffer(const lm_shards *shards, int unit);

static inline lm_local_shard *lm_local_shard_of(const lm_shards *shards, const lm_parameter *p) {
    return &shards->local[p - shards->model->parameters.list];
}

static inline lm_interval lm_local_rows(const lm_shards *shards, const lm_parameter *p) {
    return lm_owned_rows(shards, p, shards->model->device->comm->rank);
}

/* These give this rank's rows, of which it must own some. A frozen parameter may have no gradient. */
lm_tensor lm_local_weight(const lm_shards *shards, const lm_parameter *p);
lm_tensor lm_local_gradient(const lm_shards *shards, const lm_parameter *p);
/* This is what the optimizer updates and a checkpoint holds: the master weight, or else the weight. */
lm_tensor lm_local_stored_weight(const lm_shards *shards, const lm_parameter *p);
