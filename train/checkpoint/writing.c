#include "train/checkpoint/writing.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"
#include "train/checkpoint/rounds.h"

typedef struct {
    const lm_optimizer *optimizer;
    const lm_comm *comm;
    const char *folder;
    lm_unit_checksums *checksums;
    lm_rounds rounds;
    lm_h5 *outputs;       /* one for each of rounds.files; those of other writers stay closed */
    lm_request *receipts; /* one for each of rounds.pieces */
    char *incoming, *outgoing;
} writing;

static lm_status fetch(const writing *w, void *host, const lm_piece *piece, lm_error *err) {
    if (piece->entries.count > 0) lm_fetch_entries(w->optimizer, host, piece->array, piece->entries);
    return lm_device_status(w->optimizer->model->device, err);
}

/* Every writer expects all of its pieces before any rank sends, so no two ranks wait for each other. Only a device can
 * fail here, and with other ranks about that ends the job. */
static lm_status exchange(writing *w, const lm_piece *first, const lm_piece *end, lm_error *err) {
    int me = w->comm->rank, expected = 0;
    for (const lm_piece *piece = first; piece < end; piece++)
        if (piece->holder != me)
            w->receipts[expected++] = lm_comm_irecv(w->incoming + piece->offset, piece->bytes, piece->holder);
    for (const lm_piece *piece = first; piece < end; piece++) {
        if (piece->holder != me) continue;
        LM_TRY(fetch(w, piece->writer == me ? w->incoming + piece->offset : w->outgoing, piece, err));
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

static lm_status create(writing *w, const lm_file_contents *file, lm_error *err) {
    if (!lm_is_folder(w->folder)) return lm_checkpoint_fail_unshared(w->folder, err);
    return lm_checkpoint_create_file(&w->outputs[file - w->rounds.files], w->folder, file->part, file->unit, err);
}

static lm_status write_piece(writing *w, const lm_piece *piece, lm_error *err) {
    const lm_saved_array *array = piece->array;
    const lm_file_contents *file = piece->file;
    const void *data = w->incoming + piece->offset;
    lm_interval entries = piece->entries;
    lm_h5 *output = &w->outputs[file - w->rounds.files];
    if (array->shape.dtype == LM_F32 && !all_finite(data, entries.count))
        return lm_fail(err, "%s: not finite, so the run has diverged and is not saved; lower --lr", array->name);
    if (!output->path) LM_TRY(create(w, file, err));
    LM_TRY(lm_h5_put_piece(output, array->name, array->shape, entries.first, entries.count, data, err));
    bool is_last =
        array == file->arrays + file->count - 1 && entries.first + entries.count == lm_h5_entries(array->shape);
    return is_last ? lm_h5_finish(output, err) : LM_OK;
}

static lm_status write_round(writing *w, const lm_piece *first, const lm_piece *end, lm_error *err) {
    LM_TRY(exchange(w, first, end, err));
    for (const lm_piece *piece = first; piece < end; piece++)
        if (piece->writer == w->comm->rank) LM_TRY(write_piece(w, piece, err));
    return LM_OK;
}

/* Syncing comes after the rounds, where it would keep all other ranks waiting. */
static lm_status publish(writing *w, lm_error *err) {
    for (int f = 0; f < w->rounds.file_count; f++) {
        const lm_file_contents *file = &w->rounds.files[f];
        if (w->rounds.writers[f] != w->comm->rank) continue;
        if (file->count == 0) LM_TRY(create(w, file, err));
        LM_TRY(lm_checkpoint_publish_file(&w->outputs[f], &w->checksums[file->unit].of[file->part], err));
    }
    return lm_device_check(w->optimizer->model->device, err);
}

static lm_status write_all(writing *w, lm_error *err) {
    const lm_piece *pieces = w->rounds.pieces;
    for (int64_t round = 0, first = 0, end = 0; round < w->rounds.count; round++, first = end) {
        while (end < w->rounds.piece_count && pieces[end].round == round)
            end++;
        LM_TRY(lm_agree(w->comm, first < end ? write_round(w, pieces + first, pieces + end, err) : LM_OK, err));
    }
    LM_TRY(lm_agree(w->comm, publish(w, err), err));
    lm_comm_all_reduce(w->comm, w->checksums, w->rounds.file_count, LM_I64, LM_REDUCE_SUM); /* all but a writer add 0 */
    return LM_OK;
}

lm_status lm_write_tensor_files(lm_unit_checksums *checksums, const lm_optimizer *optimizer, const char *folder,
                                lm_error *err) {
    writing w = {
        .optimizer = optimizer, .comm = optimizer->model->device->comm, .folder = folder, .checksums = checksums};
    lm_rounds_plan(&w.rounds, optimizer, w.comm);
    w.outputs = lm_alloc(w.rounds.file_count, sizeof *w.outputs);
    w.receipts = lm_alloc(w.rounds.piece_count, sizeof *w.receipts);
    w.incoming = lm_alloc(LM_STAGED_BYTES, 1);
    w.outgoing = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = write_all(&w, err);
    for (int f = 0; f < w.rounds.file_count; f++)
        lm_h5_close(&w.outputs[f]);
    free(w.outgoing);
    free(w.incoming);
    free(w.receipts);
    free(w.outputs);
    lm_rounds_free(&w.rounds);
    return status;
}
