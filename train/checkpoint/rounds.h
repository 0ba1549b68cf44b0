/* Who writes which file of a checkpoint, and when each piece travels to its writer: a pure function of the layout, so
 * every rank works it out alone. In a round, each writer gets the next LM_STAGED_BYTES of its files. */
#pragma once

#include "train/checkpoint/contents.h"

/* Entries of one array that one rank gives to the writer, which may be itself. */
typedef struct {
    const lm_file_contents *file;
    const lm_saved_array *array;
    lm_interval entries;
    int holder, writer;
    int64_t round;
    int offset, bytes; /* in the writer's buffer */
} lm_piece;

typedef struct {
    lm_file_contents *files;
    int *writers; /* of each file */
    int file_count;
    lm_piece *pieces; /* those that this rank gives or writes: round by round, and each writer's in the files' order */
    int64_t piece_count, piece_capacity;
    int64_t count; /* of rounds, the same on all ranks */
} lm_rounds;

void lm_rounds_plan(lm_rounds *rounds, const lm_optimizer *optimizer, const lm_comm *comm);
void lm_rounds_free(lm_rounds *rounds);
