#pragma once

#include "train/parallel/parallel.h"

/* transfers.c: what must travel for a unit. The list lasts until the next is made. */
typedef enum { LM_GRADIENTS, LM_TRAINED_WEIGHTS, LM_ALL_WEIGHTS } lm_cargo;

typedef struct {
    const lm_collective *first;
    int64_t count, payload;
} lm_transfer_list;

lm_transfer_list lm_list_transfers(lm_parallel *parallel, int unit, lm_cargo cargo);
/* Gives the ticket. */
int64_t lm_start_transfers(lm_parallel *parallel, int unit, lm_cargo cargo);

/* weights.c: makes the unit's weights ready for the pass, and sends for those of `next`, unless that is -1. */
void lm_need_weights(lm_parallel *parallel, int unit, int next);
void lm_forget_gathered_weights(lm_parallel *parallel);

/* gradients.c */
void lm_open_gradients(lm_parallel *parallel, int unit);
void lm_send_gradients(lm_parallel *parallel, int unit);
/* Of every unit that has been sent. */
void lm_receive_gradients(lm_parallel *parallel);
