/* Collectives on tensors are queued and cut into messages, of which a few at a time are non-blocking MPI collectives.
 * The cuts depend on a tensor's length alone, so the bits of an all-reduce do not depend on timing.
 *
 * MPI moves data only inside its own calls, and over TCP one call reads only 64 KiB or so from a socket. Where the
 * ranks span nodes, a progress thread therefore polls the queue while the main thread computes. Within a node the data
 * is copied by the ranks' own cores, so a thread would gain nothing. */
#include "kernels/comm.h"

#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/heartbeat.h"

enum {
    MESSAGE_ELEMENTS = 1 << 20, /* This bounds MPI's own buffers, and keeps its int counts in range. */
    MESSAGE_TAG = 1,
    MESSAGE_BYTES = 512 << 10,
    /* So many messages are in flight at once, and MPI may take a buffer for each. A message has several handshakes, and
     * between nodes it takes more messages to keep the link busy during those. */
    WINDOW = 16,
    WINDOW_IN_A_NODE = 4,
    QUEUE = 4096,
    BUSY_POLLS = 2000,
    NAP_MICROSECONDS = 20,
    PROGRESS_POLLS = 64, /* The progress thread polls this often between two naps. */
    PROGRESS_NAP_MICROSECONDS = 1000,
    SETTLE_MICROSECONDS = 200000,
};

static const char START[] = "MPI's start-up", SHUTDOWN[] = "MPI's shutdown";
static lm_heartbeat heartbeat = {.collective = START, .lock = PTHREAD_MUTEX_INITIALIZER};

lm_heartbeat *lm_comm_heartbeat(void) {
    return &heartbeat;
}

/* The watchdog's thread may not call MPI, so the main thread ends the job on its behalf. */
static void abort_if_given_up(void) {
    if (heartbeat.given_up) lm_comm_abort(EXIT_FAILURE);
}

/* MPI's own wait spins, which starves the awaited rank whenever ranks share a core, and it cannot be interrupted. */
static void poll_until(bool (*is_done)(void *), void *context, const char *collective) {
    abort_if_given_up();
    lm_heartbeat_begin_wait(&heartbeat, collective);
    for (int polls = 0; !is_done(context); abort_if_given_up()) {
        if (polls < BUSY_POLLS) {
            polls++;
            sched_yield();
        } else {
            usleep(NAP_MICROSECONDS);
        }
    }
    lm_heartbeat_end_wait(&heartbeat);
}

/* This describes either what is left of a queued collective, or one message of it. */
typedef struct {
    lm_collective_kind kind;
    int root;
    char *data;
    int64_t bytes, handle;
    lm_dtype dtype;
    lm_process_group group;
} collective_part;

/* `queue` and `messages` are ring buffers, and the four counts only rise. */
static struct {
    bool started, spans_nodes;
    MPI_Op add_bf16;
    /* The queue has communicators of its own, even for the world, since ranks post a message at different moments
     * relative to their blocking collectives. All groups share the queue, so every rank posts in the program's order,
     * and no two groups can wait for each other. */
    MPI_Comm communicators[LM_PROCESS_GROUPS];
    int ranks[LM_PROCESS_GROUPS], sizes[LM_PROCESS_GROUPS];
    bool has_groups;
    int64_t last_handle;
    collective_part queue[QUEUE], messages[WINDOW];
    MPI_Request requests[WINDOW];
    int64_t queued, dequeued, posted, finished;

    /* While the queue is not empty, a thread must hold the lock to use it or to call MPI. */
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    pthread_t progress_thread;
    bool wants_thread, has_thread;
} the = {.lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER};

// NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature
static void add_bf16(void *terms, void *sums, int *count, MPI_Datatype *type) {
    (void)type;
    const uint16_t *term = terms;
    uint16_t *sum = sums;
    for (int i = 0, end = *count; i < end; i++)
        sum[i] = lm_f32_to_bf16(lm_bf16_to_f32(sum[i]) + lm_bf16_to_f32(term[i]));
}

// NOLINTBEGIN(performance-no-int-to-ptr): MPI_IN_PLACE
static void post(collective_part message) {
    MPI_Comm communicator = the.communicators[message.group];
    MPI_Request *request = &the.requests[the.posted % WINDOW];
    int count = (int)(message.bytes / lm_dtype_bytes(message.dtype));
    MPI_Datatype type = message.dtype == LM_BF16 ? MPI_UINT16_T : MPI_FLOAT;
    MPI_Op add = message.dtype == LM_BF16 ? the.add_bf16 : MPI_SUM;
    the.messages[the.posted++ % WINDOW] = message;
    if (message.kind == LM_BROADCAST)
        MPI_Ibcast(message.data, (int)message.bytes, MPI_BYTE, message.root, communicator, request);
    else if (message.kind == LM_ALL_REDUCE)
        MPI_Iallreduce(MPI_IN_PLACE, message.data, count, type, add, communicator, request);
    else if (message.root == the.ranks[message.group])
        MPI_Ireduce(MPI_IN_PLACE, message.data, count, type, add, message.root, communicator, request);
    else
        MPI_Ireduce(message.data, NULL, count, type, add, message.root, communicator, request);
}
// NOLINTEND(performance-no-int-to-ptr)

static bool overlaps_the_window(collective_part message) {
    for (int64_t i = the.finished; i < the.posted; i++) {
        collective_part earlier = the.messages[i % WINDOW];
        if (message.data < earlier.data + earlier.bytes && earlier.data < message.data + message.bytes) return true;
    }
    return false;
}

static void fill_window(void) {
    int window = the.spans_nodes ? WINDOW : WINDOW_IN_A_NODE;
    while (the.dequeued < the.queued && the.posted - the.finished < window) {
        collective_part *left = &the.queue[the.dequeued % QUEUE], message = *left;
        message.bytes = lm_min(message.bytes, MESSAGE_BYTES);
        if (overlaps_the_window(message)) return;
        post(message);
        left->data += message.bytes;
        left->bytes -= message.bytes;
        if (left->bytes == 0) the.dequeued++;
    }
}

/* This returns whether the oldest message has now finished. Afterwards the window is empty only if the queue is. */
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
    poll_until(finish_oldest, NULL, names[the.messages[the.finished % WINDOW].kind]);
}

static void *progress_in_background(void *unused) {
    pthread_mutex_lock(&the.lock);
    while (the.wants_thread && !heartbeat.given_up) {
        if (the.finished == the.posted) {
            pthread_cond_wait(&the.has_work, &the.lock);
            continue;
        }
        for (int polls = 0; polls < PROGRESS_POLLS; polls++)
            finish_oldest(NULL);
        pthread_mutex_unlock(&the.lock);
        usleep(PROGRESS_NAP_MICROSECONDS);
        pthread_mutex_lock(&the.lock);
    }
    pthread_mutex_unlock(&the.lock);
    return unused;
}

/* The first collective starts the thread, so a run on GPUs never has one. If it cannot start, the main thread polls. */
static void wake_progress_thread(void) {
    if (the.wants_thread && !the.has_thread)
        the.wants_thread = the.has_thread =
            pthread_create(&the.progress_thread, NULL, progress_in_background, NULL) == 0;
    pthread_cond_signal(&the.has_work);
}

static void stop_progress_thread(void) {
    pthread_mutex_lock(&the.lock);
    the.wants_thread = false;
    pthread_cond_signal(&the.has_work);
    pthread_mutex_unlock(&the.lock);
    if (the.has_thread) pthread_join(the.progress_thread, NULL);
    the.has_thread = false;
}

static void advance_queue(void) {
    while (finish_oldest(NULL)) {
    }
}

void lm_comm_progress(void) {
    if (!the.started) return;
    lm_heartbeat_beat(&heartbeat);
    if (!the.has_thread) advance_queue();
}

static void enqueue(lm_collective collective, int64_t handle) {
    lm_tensor x = collective.x;
    if (x.cols == 0) return;
    assert(collective.group == LM_WORLD || the.has_groups);
    while (the.queued - the.dequeued == QUEUE)
        wait_for_oldest();
    the.queue[the.queued++ % QUEUE] = (collective_part){
        collective.kind, collective.root, x.data, x.cols * lm_dtype_bytes(x.dtype), handle, x.dtype, collective.group};
    fill_window();
}

/* MPI has no bf16, and with an operation of ours MPICH's all-reduce sends the whole tensor log2(ranks) times. A reduce
 * of one slice to each rank, and its broadcast from there, send what a ring does. */
static void enqueue_bf16_all_reduce(lm_collective whole, int64_t handle) {
    int size = the.sizes[whole.group];
    for (lm_collective_kind kind = LM_REDUCE; kind <= LM_BROADCAST; kind++)
        for (int root = 0; root < size; root++) {
            int64_t first = whole.x.cols * root / size, end = whole.x.cols * (root + 1) / size;
            enqueue((lm_collective){kind, root, lm_cols(whole.x, first, end - first), whole.group}, handle);
        }
}

int64_t lm_comm_start_collectives(const lm_collective *collectives, int64_t count) {
    int64_t handle = ++the.last_handle;
    pthread_mutex_lock(&the.lock);
    for (int64_t i = 0; i < count; i++) {
        lm_collective collective = collectives[i];
        bool is_bf16 = collective.x.dtype == LM_BF16;
        assert(collective.x.rows == 1 && (collective.x.dtype == LM_F32 || is_bf16 || collective.kind == LM_BROADCAST));
        if (the.started)
            (is_bf16 && collective.kind == LM_ALL_REDUCE ? enqueue_bf16_all_reduce : enqueue)(collective, handle);
    }
    wake_progress_thread();
    pthread_mutex_unlock(&the.lock);
    lm_comm_progress();
    return handle;
}

void lm_comm_wait_collectives(int64_t handle) {
    assert(handle >= 0 && handle <= the.last_handle);
    pthread_mutex_lock(&the.lock);
    while (the.finished < the.posted && the.messages[the.finished % WINDOW].handle <= handle)
        wait_for_oldest();
    pthread_mutex_unlock(&the.lock);
}

void lm_comm_wait_all_collectives(void) {
    lm_comm_wait_collectives(the.last_handle);
}

/* The awaited rank may itself be waiting for a queued collective, so every wait advances those too. */
static bool has_finished(void *request) {
    int done = 0;
    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    if (!done) advance_queue();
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

/* Linux accepts only a set that can hold every CPU that the machine could have, which may be up to 8,192. */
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

static int cores_per_rank(MPI_Comm node, int local_world_size) {
    core_set own = own_cores(), all;
    MPI_Allreduce(&own, &all, sizeof own, MPI_BYTE, MPI_BOR, node);
    return (int)lm_max(1, lm_min(count_cores(own), count_cores(all) / local_world_size));
}

lm_comm lm_comm_alone(void) {
    return (lm_comm){.world_size = 1, .local_world_size = 1, .cores = count_cores(own_cores()), .allows_threads = true};
}

void lm_comm_start(lm_comm *comm) {
    int provided;
    MPI_Comm node;
    lm_heartbeat_begin_wait(&heartbeat, START);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    comm->allows_threads = provided >= MPI_THREAD_FUNNELED;
    MPI_Comm_rank(MPI_COMM_WORLD, &comm->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &comm->world_size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, comm->rank, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &comm->local_rank);
    MPI_Comm_size(node, &comm->local_world_size);
    comm->cores = cores_per_rank(node, comm->local_world_size);
    MPI_Comm_free(&node);
    comm->heartbeat = comm->world_size > 1 ? &heartbeat : NULL;
    if (comm->world_size > 1) handle_errors();
    the.ranks[LM_WORLD] = comm->rank;
    the.sizes[LM_WORLD] = comm->world_size;
    the.started = comm->world_size > 1;
    the.spans_nodes = comm->local_world_size < comm->world_size;
    the.wants_thread = the.spans_nodes && provided >= MPI_THREAD_SERIALIZED;
    if (the.started) MPI_Comm_dup(MPI_COMM_WORLD, &the.communicators[LM_WORLD]);
    if (the.started) MPI_Op_create(add_bf16, true, &the.add_bf16);
    lm_heartbeat_end_wait(&heartbeat);
}

static void close_groups(void) {
    lm_comm_wait_all_collectives();
    for (lm_process_group group = LM_SHARD_GROUP; the.has_groups && group < LM_PROCESS_GROUPS; group++)
        MPI_Comm_free(&the.communicators[group]);
    the.has_groups = false;
}

void lm_comm_open_groups(int shard_group_size) {
    if (!the.started) return;
    int rank = the.ranks[LM_WORLD];
    close_groups();
    lm_heartbeat_begin_wait(&heartbeat, "MPI's split into groups");
    for (lm_process_group group = LM_SHARD_GROUP; group < LM_PROCESS_GROUPS; group++) {
        MPI_Comm_split(MPI_COMM_WORLD, lm_group_color(group, rank, shard_group_size), rank, &the.communicators[group]);
        MPI_Comm_rank(the.communicators[group], &the.ranks[group]);
        MPI_Comm_size(the.communicators[group], &the.sizes[group]);
    }
    lm_heartbeat_end_wait(&heartbeat);
    the.has_groups = true;
}

/* In MPI_Finalize, MPICH 4.0 over UCX's TCP waits for a reply from each rank that this one has sent to, and then stops
 * replying itself. That hangs unless every pair of ranks waits for each other, which the all-to-all ensures. The pause
 * keeps a rank from replying while it is still in the all-to-all, before it has asked for its own replies. */
static void settle_connections(void) {
    int world_size;
    MPI_Request request;
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    char *bytes = calloc(2, (size_t)world_size);
    if (!bytes) lm_comm_abort(EXIT_FAILURE);
    MPI_Ialltoall(bytes, 1, MPI_BYTE, bytes + world_size, 1, MPI_BYTE, MPI_COMM_WORLD, &request);
    poll_until(has_finished, &request, SHUTDOWN);
    free(bytes);
    usleep(SETTLE_MICROSECONDS);
}

void lm_comm_stop(void) {
    close_groups();
    stop_progress_thread();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN); /* No work is left that an error could spoil. */
    if (the.spans_nodes) settle_connections();
    if (the.started) MPI_Comm_free(&the.communicators[LM_WORLD]);
    if (the.started) MPI_Op_free(&the.add_bf16);
    the.started = false;
    lm_heartbeat_begin_wait(&heartbeat, SHUTDOWN);
    MPI_Finalize();
}

/* A launcher that ends the job drops what it has not yet read from this rank, which is the line that says why. The
 * pause also lets the other thread leave MPI, since both stop polling once the job is given up. */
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
        pthread_mutex_lock(&the.lock);
        // NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE
        MPI_Iallreduce(MPI_IN_PLACE, (char *)values + done * lm_dtype_bytes(dtype),
                       (int)lm_min(MESSAGE_ELEMENTS, count - done), type, operation, MPI_COMM_WORLD, &request);
        poll_until(has_finished, &request, "MPI's all-reduce of totals or statuses");
        pthread_mutex_unlock(&the.lock);
    }
}

void lm_comm_broadcast(const lm_comm *comm, void *data, int bytes, int root) {
    if (comm->world_size == 1) return;
    MPI_Request request;
    pthread_mutex_lock(&the.lock);
    MPI_Ibcast(data, bytes, MPI_BYTE, root, MPI_COMM_WORLD, &request);
    poll_until(has_finished, &request, "MPI's broadcast of a decision");
    pthread_mutex_unlock(&the.lock);
}

void lm_comm_send(const void *data, int bytes, int to) {
    MPI_Request request;
    pthread_mutex_lock(&the.lock);
    MPI_Isend(data, bytes, MPI_BYTE, to, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    poll_until(has_finished, &request, "MPI's send");
    pthread_mutex_unlock(&the.lock);
}

lm_request lm_comm_irecv(void *data, int bytes, int from) {
    MPI_Request request;
    pthread_mutex_lock(&the.lock);
    MPI_Irecv(data, bytes, MPI_BYTE, from, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    lm_request receive = {MPI_Request_c2f(request)};
    pthread_mutex_unlock(&the.lock);
    return receive;
}

void lm_comm_wait(lm_request receive) {
    pthread_mutex_lock(&the.lock);
    MPI_Request request = MPI_Request_f2c(receive.handle);
    poll_until(has_finished, &request, "MPI's receive");
    pthread_mutex_unlock(&the.lock);
}
