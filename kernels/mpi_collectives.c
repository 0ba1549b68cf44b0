/* Transfers are cut into messages, of which a few at a time are non-blocking collectives. The cuts depend on a
 * transfer's length alone, so the sums' bits do not depend on timing. */
#include "kernels/mpi_collectives.h"

#include <mpi.h>

#include "kernels/polling.h"

enum {
    MESSAGE_BYTES = 512 << 10,
    WINDOW = 4, /* messages at a time; MPI may take a buffer for each */
    QUEUE = 4096,
};

/* Of a transfer that is queued, what is left; or a message. */
typedef struct {
    lm_collective_kind kind;
    int root;
    char *data;
    int64_t bytes, ticket;
} piece;

/* The two arrays are rings, and the counts only rise. */
static struct {
    bool started;
    int rank;
    MPI_Comm communicator; /* ranks post a message at different moments among their other collectives */
    int64_t last_ticket;
    piece queue[QUEUE], messages[WINDOW];
    MPI_Request requests[WINDOW];
    int64_t queued, dequeued, posted, finished;
} the;

// NOLINTBEGIN(performance-no-int-to-ptr): MPI_IN_PLACE
static void post(piece message) {
    MPI_Request *request = &the.requests[the.posted % WINDOW];
    int floats = (int)(message.bytes / (int64_t)sizeof(float));
    the.messages[the.posted++ % WINDOW] = message;
    if (message.kind == LM_BROADCAST)
        MPI_Ibcast(message.data, (int)message.bytes, MPI_BYTE, message.root, the.communicator, request);
    else if (message.kind == LM_ALL_REDUCE)
        MPI_Iallreduce(MPI_IN_PLACE, message.data, floats, MPI_FLOAT, MPI_SUM, the.communicator, request);
    else if (message.root == the.rank)
        MPI_Ireduce(MPI_IN_PLACE, message.data, floats, MPI_FLOAT, MPI_SUM, message.root, the.communicator, request);
    else
        MPI_Ireduce(message.data, NULL, floats, MPI_FLOAT, MPI_SUM, message.root, the.communicator, request);
}
// NOLINTEND(performance-no-int-to-ptr)

static bool overlaps_the_window(piece message) {
    for (int64_t i = the.finished; i < the.posted; i++) {
        piece earlier = the.messages[i % WINDOW];
        if (message.data < earlier.data + earlier.bytes && earlier.data < message.data + message.bytes) return true;
    }
    return false;
}

static void fill_window(void) {
    while (the.dequeued < the.queued && the.posted - the.finished < WINDOW) {
        piece *left = &the.queue[the.dequeued % QUEUE], message = *left;
        message.bytes = lm_min(message.bytes, MESSAGE_BYTES);
        if (overlaps_the_window(message)) return;
        post(message);
        left->data += message.bytes;
        left->bytes -= message.bytes;
        if (left->bytes == 0) the.dequeued++;
    }
}

/* Whether the oldest message has now finished. Afterwards the window is empty only if the queue is. */
static bool finish_oldest(void *unused) {
    (void)unused;
    int done = 0;
    if (the.finished == the.posted) return false;
    MPI_Test(&the.requests[the.finished % WINDOW], &done, MPI_STATUS_IGNORE);
    if (!done) return false;
    the.finished++;
    fill_window();
    return true;
}

static void wait_for_oldest(void) {
    static const char *const names[] = {[LM_ALL_REDUCE] = "MPI's all-reduce of tensors",
                                        [LM_REDUCE] = "MPI's reduce of tensors",
                                        [LM_BROADCAST] = "MPI's broadcast of tensors"};
    lm_poll_until(finish_oldest, NULL, names[the.messages[the.finished % WINDOW].kind]);
}

void lm_mpi_collectives_advance(void) {
    if (the.started) lm_heartbeat_beat(lm_comm_heartbeat());
    while (finish_oldest(NULL)) {
    }
}

int64_t lm_mpi_collectives(const lm_collective *transfers, int64_t count) {
    int64_t ticket = ++the.last_ticket;
    for (int64_t i = 0; i < count; i++) {
        lm_collective t = transfers[i];
        assert(t.x.rows == 1 && (t.x.dtype == LM_F32 || t.kind == LM_BROADCAST));
        if (!the.started || t.x.cols == 0) continue;
        while (the.queued - the.dequeued == QUEUE)
            wait_for_oldest();
        the.queue[the.queued++ % QUEUE] =
            (piece){t.kind, t.root, t.x.data, t.x.cols * lm_dtype_bytes(t.x.dtype), ticket};
        fill_window();
    }
    lm_mpi_collectives_advance();
    return ticket;
}

void lm_mpi_collectives_await(int64_t ticket) {
    assert(ticket >= 0 && ticket <= the.last_ticket);
    while (the.finished < the.posted && the.messages[the.finished % WINDOW].ticket <= ticket)
        wait_for_oldest();
}

void lm_mpi_collectives_drain(void) {
    lm_mpi_collectives_await(the.last_ticket);
}

void lm_mpi_collectives_start(const lm_comm *comm) {
    the.rank = comm->rank;
    the.started = comm->world_size > 1;
    if (the.started) MPI_Comm_dup(MPI_COMM_WORLD, &the.communicator);
}

void lm_mpi_collectives_stop(void) {
    lm_mpi_collectives_drain();
    if (the.started) MPI_Comm_free(&the.communicator);
    the.started = false;
}
