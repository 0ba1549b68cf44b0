#include "train/checkpoint/checkpointer.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "train/checkpoint/contents.h"

/* A checkpoint that is saved while steps are being skipped for NaN may hold diverged weights, so it never causes an
 * older one to be deleted. */
static void delete_surplus(lm_checkpointer *c, lm_progress_counts counts) {
    int64_t keep = c->options->keep_only_last_model ? 1 : c->options->keep_checkpoints;
    if (keep > 0 && counts.consecutive_bad_steps == 0)
        lm_save_dir_keep_newest(&c->kept, c->lease->folder.text, c->saved_step, keep);
}

lm_status lm_checkpointer_tidy(lm_checkpointer *c, bool starts_in_save_dir, lm_progress_counts counts, lm_error *err) {
    lm_save_dir_clear_leftovers(c->lease->folder.text);
    if (!starts_in_save_dir) return LM_OK;
    LM_TRY(lm_save_dir_set_aside_after(c->lease->folder.text, c->saved_step, err));
    delete_surplus(c, counts);
    return LM_OK;
}

/* A periodic checkpoint waits while steps are being skipped for NaN, since the weights may have diverged. */
bool lm_checkpointer_is_due(const lm_checkpointer *c, lm_progress_counts counts, bool interval_has_passed) {
    int64_t every = c->options->save_every;
    bool is_time = interval_has_passed || (every > 0 && counts.step / every > c->saved_step / every);
    return is_time && counts.consecutive_bad_steps == 0;
}

enum { PIECE_ALIGNMENT = 8 };

/* Each HDF5 file has one rank that writes it, to which the other ranks send their local shards. A piece is the entries
 * of one array that one rank sends to the file's writer, which may be that rank itself. */
typedef struct {
    const lm_file_contents *file;
    const lm_saved_array *array;
    lm_interval entries;
    int sender, writer;
    int64_t round;
    int offset, bytes; /* These locate it in the writer's buffer. */
} array_piece;

/* Who writes which file, and when each piece is sent, is a pure function of the sharding, so every rank works it out
 * alone. In a round, each writer gets the next LM_STAGED_BYTES of its files. */
typedef struct {
    const lm_optimizer *optimizer;
    const lm_comm *comm;
    const char *folder;
    int file_count;
    lm_file_contents *files;
    int *writers;        /* [file_count] */
    lm_h5 *outputs;      /* [file_count]; the files of other writers stay closed. */
    array_piece *pieces; /* This rank sends or writes these. They are sorted by round, and then in the files' order. */
    int64_t piece_count, piece_capacity;
    int64_t rounds;       /* All ranks have this many. */
    lm_request *receipts; /* [piece_count] */
    char *incoming, *outgoing;
} tensor_writer;

/* This finds a rank whose local shard has the entries from `first`. The writer is preferred, since then nothing is
 * sent. */
static void choose_sender(array_piece *piece, const lm_optimizer *optimizer, int world_size, int64_t first) {
    piece->sender = piece->writer;
    piece->entries = (lm_interval){first, 0};
    for (int offset = 0; offset < world_size; offset++) {
        int rank = (piece->writer + offset) % world_size;
        lm_interval local = lm_contents_local_entries(optimizer, piece->array, rank);
        if (first < local.first || first >= local.first + local.count) continue;
        piece->sender = rank;
        piece->entries.count = local.first + local.count - first;
        return;
    }
    assert(lm_h5_entries(piece->array->shape) == 0);
}

/* *position counts the bytes of the writer's rounds so far. */
static void cut_array(tensor_writer *w, array_piece piece, int64_t *position) {
    int64_t entry_bytes = lm_dtype_bytes(piece.array->shape.dtype), first = 0;
    do {
        choose_sender(&piece, w->optimizer, w->comm->world_size, first);
        piece.round = *position / LM_STAGED_BYTES;
        piece.offset = (int)(*position % LM_STAGED_BYTES);
        piece.entries.count = lm_min(piece.entries.count, (LM_STAGED_BYTES - piece.offset) / entry_bytes);
        piece.bytes = (int)(piece.entries.count * entry_bytes);
        *position += lm_ceil_div(piece.bytes, PIECE_ALIGNMENT) * PIECE_ALIGNMENT;
        first += piece.entries.count;
        w->rounds = lm_max(w->rounds, piece.round + 1);
        if (piece.sender != w->comm->rank && piece.writer != w->comm->rank) continue;
        w->pieces = lm_grow(w->pieces, &w->piece_capacity, w->piece_count + 1, sizeof piece);
        w->pieces[w->piece_count++] = piece;
    } while (first < lm_h5_entries(piece.array->shape));
}

static int by_round(const void *left, const void *right) {
    const array_piece *a = left, *b = right;
    if (a->round != b->round) return a->round < b->round ? -1 : 1;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    if (a->array != b->array) return a->array < b->array ? -1 : 1;
    return a->offset - b->offset;
}

static void plan_rounds(tensor_writer *w) {
    int64_t *bytes = lm_alloc(w->file_count, sizeof *bytes);
    int64_t *positions = lm_alloc(w->comm->world_size, sizeof *positions);
    for (int f = 0; f < w->file_count; f++) {
        w->files[f] = lm_contents_of(w->optimizer, f % 2 ? LM_CHECKPOINT_OPTIMIZER : LM_CHECKPOINT_WEIGHTS, f / 2);
        bytes[f] = lm_contents_bytes(&w->files[f]);
    }
    w->writers = lm_balance_over_ranks(bytes, w->file_count, w->comm->world_size);
    for (int f = 0; f < w->file_count; f++) {
        const lm_file_contents *file = &w->files[f];
        int writer = w->writers[f];
        for (const lm_saved_array *array = file->arrays; array < file->arrays + file->count; array++)
            cut_array(w, (array_piece){.file = file, .array = array, .writer = writer}, &positions[writer]);
    }
    free(positions);
    free(bytes);
    if (w->pieces) qsort(w->pieces, (size_t)w->piece_count, sizeof *w->pieces, by_round);
}

/* Every writer expects all of its pieces before any rank sends, so no two ranks wait for each other. Only a device can
 * fail here, and with other ranks about that ends the job. */
static lm_status gather_pieces(tensor_writer *w, const array_piece *first, const array_piece *end, lm_error *err) {
    int me = w->comm->rank, expected = 0;
    for (const array_piece *piece = first; piece < end; piece++)
        if (piece->sender != me)
            w->receipts[expected++] = lm_comm_irecv(w->incoming + piece->offset, piece->bytes, piece->sender);
    for (const array_piece *piece = first; piece < end; piece++) {
        if (piece->sender != me) continue;
        char *host = piece->writer == me ? w->incoming + piece->offset : w->outgoing;
        if (piece->entries.count > 0) lm_contents_fetch(w->optimizer, host, piece->array, piece->entries);
        LM_TRY(lm_device_status(w->optimizer->model->device, err));
        if (piece->writer != me) lm_comm_send(w->outgoing, piece->bytes, piece->writer);
    }
    for (int i = 0; i < expected; i++)
        lm_comm_wait(w->receipts[i]);
    return LM_OK;
}

static bool all_finite(const float *values, int64_t count) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(values[i]) != 0;
    return finite;
}

static lm_status create(tensor_writer *w, const lm_file_contents *file, lm_error *err) {
    if (!lm_is_folder(w->folder)) return lm_checkpoint_fail_unshared(w->folder, err);
    return lm_checkpoint_create_file(&w->outputs[file - w->files], w->folder, file->part, file->unit, err);
}

static lm_status write_piece(tensor_writer *w, const array_piece *piece, lm_error *err) {
    const lm_saved_array *array = piece->array;
    const lm_file_contents *file = piece->file;
    const void *data = w->incoming + piece->offset;
    lm_interval entries = piece->entries;
    lm_h5 *output = &w->outputs[file - w->files];
    if (array->shape.dtype == LM_F32 && !all_finite(data, entries.count))
        return lm_fail(err, "%s: " LM_NOT_FINITE_IN_SAVE "; lower --lr", array->name);
    if (!output->path) LM_TRY(create(w, file, err));
    LM_TRY(lm_h5_put_piece(output, array->name, array->shape, entries.first, entries.count, data, err));
    bool is_last =
        array == file->arrays + file->count - 1 && entries.first + entries.count == lm_h5_entries(array->shape);
    return is_last ? lm_h5_finish(output, err) : LM_OK;
}

static lm_status write_round(tensor_writer *w, const array_piece *first, const array_piece *end, lm_error *err) {
    LM_TRY(gather_pieces(w, first, end, err));
    for (const array_piece *piece = first; piece < end; piece++)
        if (piece->writer == w->comm->rank) LM_TRY(write_piece(w, piece, err));
    return LM_OK;
}

/* Syncing comes after the rounds, since within one it would keep all other ranks waiting. */
static lm_status publish(tensor_writer *w, lm_unit_checksums *checksums, lm_error *err) {
    for (int f = 0; f < w->file_count; f++) {
        const lm_file_contents *file = &w->files[f];
        if (w->writers[f] != w->comm->rank) continue;
        if (file->count == 0) LM_TRY(create(w, file, err));
        LM_TRY(lm_checkpoint_publish_file(&w->outputs[f], &checksums[file->unit].of[file->part], err));
    }
    return lm_device_check(w->optimizer->model->device, err);
}

static lm_status write_all(tensor_writer *w, lm_unit_checksums *checksums, lm_error *err) {
    const array_piece *pieces = w->pieces;
    for (int64_t round = 0, first = 0, end = 0; round < w->rounds; round++, first = end) {
        while (end < w->piece_count && pieces[end].round == round)
            end++;
        LM_TRY(lm_agree(w->comm, first < end ? write_round(w, pieces + first, pieces + end, err) : LM_OK, err));
    }
    LM_TRY(lm_agree(w->comm, publish(w, checksums, err), err));
    /* Every rank but a file's writer adds 0 to its checksum. */
    lm_comm_all_reduce(w->comm, checksums, w->file_count, LM_I64, LM_REDUCE_SUM);
    return LM_OK;
}

/* The call is collective, with the same status on all ranks. After a success every HDF5 file is on disk, under its name
 * in `folder`. `checksums` must have a zeroed entry for each unit. */
static lm_status save_tensors(lm_unit_checksums *checksums, const lm_optimizer *optimizer, const char *folder,
                              lm_error *err) {
    tensor_writer w = {optimizer, optimizer->model->device->comm, folder,
                       .file_count = 2 * optimizer->model->parameters.unit_count};
    w.files = lm_alloc(w.file_count, sizeof *w.files);
    w.outputs = lm_alloc(w.file_count, sizeof *w.outputs);
    plan_rounds(&w);
    w.receipts = lm_alloc(w.piece_count, sizeof *w.receipts);
    w.incoming = lm_alloc(LM_STAGED_BYTES, 1);
    w.outgoing = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = write_all(&w, checksums, err);
    for (int f = 0; f < w.file_count; f++) {
        lm_h5_close(&w.outputs[f]);
        lm_contents_free(&w.files[f]);
    }
    lm_free_large(w.outgoing);
    lm_free_large(w.incoming);
    free(w.receipts);
    free(w.pieces);
    free(w.writers);
    free(w.outputs);
    free(w.files);
    return status;
}

static lm_status complete_draft(const lm_checkpointer *c, const lm_model *model, const lm_training_state *state,
                                const lm_unit_checksums *checksums, const char *draft, lm_error *err) {
    LM_TRY(lm_model_config_save(&model->config, lm_path_join(draft, LM_CONFIG_FILE).text, lm_float_dtype_names[LM_F32],
                                err));
    if (c->tokenizer->json) LM_TRY(lm_tokenizer_files_save(c->tokenizer, draft, err));
    LM_TRY(lm_checkpoint_write_state(draft, state, checksums, model->parameters.unit_count, err));
    return lm_save_dir_publish(c->lease->folder.text, state->counts.step, err);
}

/* Rank 0 goes on to delete old checkpoints, so the watchdog's time-out stays long until the next collective is over. */
lm_status lm_checkpointer_save(lm_checkpointer *c, const lm_optimizer *optimizer, lm_progress_counts counts,
                               lm_loss_scale loss_scale, lm_error *err) {
    const lm_model *model = optimizer->model;
    const lm_comm *comm = model->device->comm;
    lm_training_state state = {counts, loss_scale, c->settings, c->options->schedule.origin, c->source};
    lm_path draft = lm_checkpoint_draft_path(c->lease->folder.text, counts.step);
    double started = lm_now();
    lm_watchdog_allow_slow_work();

    lm_unit_checksums *checksums = lm_alloc(model->parameters.unit_count, sizeof *checksums);
    /* The folders above the draft are not made, since that would bring a lost lease back. */
    lm_status status = comm->rank == 0 && mkdir(draft.text, 0777) != 0 ? lm_write_failure(draft.text, err) : LM_OK;
    status = lm_agree(comm, status, err);
    if (!status) status = save_tensors(checksums, optimizer, draft.text, err);
    if (!status && comm->rank == 0) status = complete_draft(c, model, &state, checksums, draft.text, err);
    free(checksums);
    status = lm_agree(comm, lm_lease_check(c->lease, status, err), err);
    if (status && comm->rank == 0) lm_remove_tree(draft.text);
    LM_TRY(status);

    c->saved_step = counts.step;
    lm_log("saved %s in %s", lm_checkpoint_path(c->options->save_dir, c->saved_step).text,
           lm_duration_text(lm_now() - started).text);
    if (comm->rank == 0) delete_surplus(c, counts);
    return LM_OK;
}

void lm_checkpointer_close(lm_checkpointer *c) {
    free(c->kept.items);
    json_decref(c->settings);
    json_decref(c->source);
    *c = (lm_checkpointer){0};
}
