/* The machine's fp32 matrix-product rate: the best of each library under its own threading and of our device, on large
 * square matrices, each at the fastest of several runs. */
#include <cblas.h>
#include <omp.h>
#include <stdio.h>

#ifdef LM_HAVE_ONEDNN
#include <oneapi/dnnl/dnnl.h>
#endif

#include "common/base/command.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/plan.h"
#include "common/runtime/ranks_main.h"
#include "common/runtime/runtime.h"

enum { SIDE = 3072, RUNS = 4 };

typedef struct {
    lm_device device;
    lm_tensor a, b, c;
    int threads;
} problem;

static void by_device(problem *p) {
    p->device.matmul(&p->device, p->c, p->a, p->b, (lm_product){.alpha = 1});
}

static void by_openblas(problem *p) {
    openblas_set_num_threads(p->threads);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, SIDE, SIDE, SIDE, 1, p->a.data, SIDE, p->b.data, SIDE, 0,
                p->c.data, SIDE);
}

#ifdef LM_HAVE_ONEDNN
static void by_onednn(problem *p) {
    omp_set_num_threads(p->threads);
    dnnl_sgemm('N', 'N', SIDE, SIDE, SIDE, 1, p->a.data, SIDE, p->b.data, SIDE, 0, p->c.data, SIDE);
}
#endif

/* Ours goes first, since the others change the libraries' thread counts. */
static const struct {
    const char *name;
    void (*multiply)(problem *);
} ways[] = {
    {"lmsuite", by_device},
#ifdef LM_HAVE_ONEDNN
    {"onednn", by_onednn},
#endif
    {"openblas", by_openblas},
};

static void print_rates(problem *p) {
    double best = 0;
    printf("{\"by_library\": {");
    for (int way = 0; way < LM_COUNT_OF(ways); way++) {
        double rate = 0;
        for (int run = 0; run < RUNS; run++) {
            double started = lm_now();
            ways[way].multiply(p);
            double gflops = 2e-9 * SIDE * SIDE * SIDE / (lm_now() - started);
            rate = gflops > rate ? gflops : rate;
        }
        best = rate > best ? rate : best;
        printf("%s\"%s\": %.1f", way ? ", " : "", ways[way].name, rate);
    }
    printf("}, \"gflops\": %.1f}\n", best);
}

static lm_status measure(const lm_comm *comm, lm_device_options *options, lm_error *err) {
    problem p = {.threads = options->threads == LM_UNSET ? comm->cores : (int)options->threads};
    lm_plan plan = {0};
    options->threads = p.threads;
    LM_TRY(lm_device_open(&p.device, comm, options, err));
    lm_plan_add(&plan, &p.a, LM_MEMORY_WEIGHTS, LM_F32, SIDE, SIDE);
    lm_plan_add(&plan, &p.b, LM_MEMORY_WEIGHTS, LM_F32, SIDE, SIDE);
    lm_plan_add(&plan, &p.c, LM_MEMORY_WEIGHTS, LM_F32, SIDE, SIDE);
    lm_status status = lm_plan_commit(&plan, &p.device, err);
    if (!status) {
        p.device.fill_normal(&p.device, p.a, 1, 1);
        p.device.fill_normal(&p.device, p.b, 2, 1);
        print_rates(&p);
    }
    lm_plan_free(&plan);
    lm_device_close(&p.device);
    return status;
}

static lm_status product_rate(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    lm_device_options options;
    lm_command command = {.program = "product_rate",
                          .summary = "Prints the matrix-product rate in GFLOP/s, as JSON.",
                          .usage = "[--threads N]",
                          .examples = "",
                          .groups = {{"Device", lm_device_option_table, &options}}};
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = measure(comm, &options, err);
    lm_command_free(&command);
    return status;
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("product_rate", NULL, product_rate, argc, argv);
}
