#include "kernels/ranks.h"

#include <mpi.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "kernels/host_exchange.h"
#include "kernels/polling.h"

enum {
    MESSAGE_ELEMENTS = 1 << 20, /* bounds MPI's own buffers, and its int counts */
    MESSAGE_TAG = 1,
};

static const char START[] = "MPI's start-up";
static lm_pulse pulse = {.collective = START, .lock = PTHREAD_MUTEX_INITIALIZER};

lm_pulse *lm_ranks_pulse(void) {
    return &pulse;
}

static bool has_finished(void *request) {
    int done = 0;
    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    if (!done) lm_host_exchange_advance();
    return done;
}

/* MPI's own handler would end the job too, but the watchdog can say where the run was. */
// NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature
static void end_on_error(MPI_Comm *communicator, int *code, ...) {
    (void)communicator;
    static char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(*code, text, &length);
    for (char *newline = text; (newline = strchr(newline, '\n'));)
        *newline = ' ';
    pulse.mpi_failure = text;
    lm_ranks_abort(EXIT_FAILURE);
}

static void handle_errors(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(end_on_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Errhandler_free(&handler);
}

/* Linux takes only a set with room for every CPU that the machine could have, which may be up to 8,192. */
typedef struct {
    cpu_set_t parts[8192 / CPU_SETSIZE];
} core_set;

static core_set own_cores(void) {
    core_set own = {0};
    sched_getaffinity(0, sizeof own, own.parts);
    return own;
}

static int count_cores(core_set set) {
    return (int)lm_max(1, CPU_COUNT_S(sizeof set, set.parts));
}

static int share_of_cores(MPI_Comm node, int node_count) {
    core_set own = own_cores(), all;
    MPI_Allreduce(&own, &all, sizeof own, MPI_BYTE, MPI_BOR, node);
    return (int)lm_max(1, lm_min(count_cores(own), count_cores(all) / node_count));
}

lm_ranks lm_ranks_alone(void) {
    return (lm_ranks){.count = 1, .node_count = 1, .cores = count_cores(own_cores()), .allows_threads = true};
}

void lm_ranks_start(lm_ranks *ranks) {
    int provided;
    MPI_Comm node;
    lm_pulse_begin_wait(&pulse, START);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    ranks->allows_threads = provided >= MPI_THREAD_FUNNELED;
    MPI_Comm_rank(MPI_COMM_WORLD, &ranks->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks->count);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, ranks->rank, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &ranks->node_rank);
    MPI_Comm_size(node, &ranks->node_count);
    ranks->cores = share_of_cores(node, ranks->node_count);
    MPI_Comm_free(&node);
    ranks->pulse = ranks->count > 1 ? &pulse : NULL;
    if (ranks->count > 1) handle_errors();
    lm_host_exchange_start(ranks);
    lm_pulse_end_wait(&pulse);
}

void lm_ranks_stop(void) {
    lm_host_exchange_stop();
    lm_pulse_begin_wait(&pulse, "MPI's shutdown");
    MPI_Finalize();
}

/* A launcher that ends the job drops what it has not yet read from this rank, which is the line that says why. */
void lm_ranks_abort(int status) {
    pulse.given_up = true;
    sleep(1);
    MPI_Abort(MPI_COMM_WORLD, status);
}

void lm_ranks_reduce(const lm_ranks *ranks, void *values, int64_t count, lm_dtype dtype, lm_reduction reduction) {
    assert(dtype == LM_F32 || dtype == LM_F64 || dtype == LM_I64);
    MPI_Datatype type = dtype == LM_F32 ? MPI_FLOAT : dtype == LM_F64 ? MPI_DOUBLE : MPI_INT64_T;
    MPI_Op operation = reduction == LM_REDUCE_SUM ? MPI_SUM : reduction == LM_REDUCE_MIN ? MPI_MIN : MPI_MAX;
    for (int64_t done = 0; ranks->count > 1 && done < count; done += MESSAGE_ELEMENTS) {
        MPI_Request request;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE
        MPI_Iallreduce(MPI_IN_PLACE, (char *)values + done * lm_dtype_bytes(dtype),
                       (int)lm_min(MESSAGE_ELEMENTS, count - done), type, operation, MPI_COMM_WORLD, &request);
        lm_poll_until(has_finished, &request, "MPI's all-reduce of totals or statuses");
    }
}

void lm_ranks_broadcast(const lm_ranks *ranks, void *data, int bytes, int root) {
    if (ranks->count == 1) return;
    MPI_Request request;
    MPI_Ibcast(data, bytes, MPI_BYTE, root, MPI_COMM_WORLD, &request);
    lm_poll_until(has_finished, &request, "MPI's broadcast of a decision");
}

void lm_ranks_send(const void *data, int bytes, int to) {
    MPI_Request request;
    MPI_Isend(data, bytes, MPI_BYTE, to, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    lm_poll_until(has_finished, &request, "MPI's send");
}

lm_receipt lm_ranks_expect(void *data, int bytes, int from) {
    MPI_Request request;
    MPI_Irecv(data, bytes, MPI_BYTE, from, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    return (lm_receipt){MPI_Request_c2f(request)};
}

void lm_ranks_await(lm_receipt receipt) {
    MPI_Request request = MPI_Request_f2c(receipt.handle);
    lm_poll_until(has_finished, &request, "MPI's receive");
}
