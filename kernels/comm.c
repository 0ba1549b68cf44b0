#include "kernels/comm.h"

#include <mpi.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "kernels/mpi_collectives.h"
#include "kernels/polling.h"

enum {
    MESSAGE_ELEMENTS = 1 << 20, /* bounds MPI's own buffers, and its int counts */
    MESSAGE_TAG = 1,
};

static const char START[] = "MPI's start-up";
static lm_heartbeat heartbeat = {.collective = START, .lock = PTHREAD_MUTEX_INITIALIZER};

lm_heartbeat *lm_comm_heartbeat(void) {
    return &heartbeat;
}

static bool has_finished(void *request) {
    int done = 0;
    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    if (!done) lm_mpi_collectives_advance();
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
    heartbeat.mpi_failure = text;
    lm_comm_abort(EXIT_FAILURE);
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

lm_comm lm_comm_alone(void) {
    return (lm_comm){.world_size = 1, .local_world_size = 1, .cores = count_cores(own_cores()), .allows_threads = true};
}

void lm_comm_start(lm_comm *comm) {
    int provided;
    MPI_Comm node;
    lm_heartbeat_begin_wait(&heartbeat, START);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    comm->allows_threads = provided >= MPI_THREAD_FUNNELED;
    MPI_Comm_rank(MPI_COMM_WORLD, &comm->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &comm->world_size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, comm->rank, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &comm->local_rank);
    MPI_Comm_size(node, &comm->local_world_size);
    comm->cores = share_of_cores(node, comm->local_world_size);
    MPI_Comm_free(&node);
    comm->heartbeat = comm->world_size > 1 ? &heartbeat : NULL;
    if (comm->world_size > 1) handle_errors();
    lm_mpi_collectives_start(comm);
    lm_heartbeat_end_wait(&heartbeat);
}

void lm_comm_stop(void) {
    lm_mpi_collectives_stop();
    lm_heartbeat_begin_wait(&heartbeat, "MPI's shutdown");
    MPI_Finalize();
}

/* A launcher that ends the job drops what it has not yet read from this rank, which is the line that says why. */
void lm_comm_abort(int status) {
    heartbeat.given_up = true;
    sleep(1);
    MPI_Abort(MPI_COMM_WORLD, status);
}

void lm_comm_all_reduce(const lm_comm *comm, void *values, int64_t count, lm_dtype dtype, lm_reduction reduction) {
    assert(dtype == LM_F32 || dtype == LM_F64 || dtype == LM_I64);
    MPI_Datatype type = dtype == LM_F32 ? MPI_FLOAT : dtype == LM_F64 ? MPI_DOUBLE : MPI_INT64_T;
    MPI_Op operation = reduction == LM_REDUCE_SUM ? MPI_SUM : reduction == LM_REDUCE_MIN ? MPI_MIN : MPI_MAX;
    for (int64_t done = 0; comm->world_size > 1 && done < count; done += MESSAGE_ELEMENTS) {
        MPI_Request request;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE
        MPI_Iallreduce(MPI_IN_PLACE, (char *)values + done * lm_dtype_bytes(dtype),
                       (int)lm_min(MESSAGE_ELEMENTS, count - done), type, operation, MPI_COMM_WORLD, &request);
        lm_poll_until(has_finished, &request, "MPI's all-reduce of totals or statuses");
    }
}

void lm_comm_broadcast(const lm_comm *comm, void *data, int bytes, int root) {
    if (comm->world_size == 1) return;
    MPI_Request request;
    MPI_Ibcast(data, bytes, MPI_BYTE, root, MPI_COMM_WORLD, &request);
    lm_poll_until(has_finished, &request, "MPI's broadcast of a decision");
}

void lm_comm_send(const void *data, int bytes, int to) {
    MPI_Request request;
    MPI_Isend(data, bytes, MPI_BYTE, to, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    lm_poll_until(has_finished, &request, "MPI's send");
}

lm_request lm_comm_irecv(void *data, int bytes, int from) {
    MPI_Request request;
    MPI_Irecv(data, bytes, MPI_BYTE, from, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    return (lm_request){MPI_Request_c2f(request)};
}

void lm_comm_wait(lm_request receipt) {
    MPI_Request request = MPI_Request_f2c(receipt.handle);
    lm_poll_until(has_finished, &request, "MPI's receive");
}
