#include "common/self_test/self_test.h"

#include <stdio.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "common/self_test/cases.h"
#include "common/self_test/data_movement.h"
#include "kernels/cpu/cpu.h"

typedef struct {
    lm_device device, reference;
    const char *only;
    int64_t checks, failures;
} tester;

static bool is_wanted(const tester *t, const char *name) {
    return !t->only || strstr(name, t->only);
}

/* `fault` is NULL after a pass. A device that has failed outright can do no more checks. */
static lm_status record(tester *t, const char *name, const char *fault, lm_error *err) {
    t->checks++;
    if (t->device.failure) fault = "the device failed";
    if (!fault) return LM_OK;
    t->failures++;
    printf("FAILED on rank %d: %s: %s\n", t->device.comm->rank, name, fault);
    fflush(stdout);
    return lm_device_status(&t->device, err);
}

static double error_against(lm_device *expected, const lm_case *c, const lm_bench *got) {
    lm_bench wanted = lm_case_result(c, got->dtype, expected);
    double error = lm_case_result_error(c, got, &wanted);
    lm_case_result_free(&wanted);
    return error;
}

static lm_status check_case(tester *t, const lm_case *c, lm_dtype dtype, lm_error *err) {
    char name[128];
    lm_path fault = {0};
    snprintf(name, sizeof name, "%s, in %s", c->name, lm_float_dtype_names[dtype]);
    lm_bench got = lm_case_result(c, dtype, &t->device);
    double error = error_against(&t->reference, c, &got);
    if (!(error <= 1))
        fault = lm_case_error_text(error);
    else if (error_against(&t->device, c, &got) != 0)
        fault = lm_path_of("the same input gave different bits");
    lm_case_result_free(&got);
    return record(t, name, fault.text[0] ? fault.text : NULL, err);
}

/* Data movement is checked first, since every case relies on it. */
static lm_status check_all(tester *t, int only_dtype, lm_error *err) {
    for (const lm_movement_check *check = lm_movement_checks; check->name; check++)
        if (is_wanted(t, check->name)) LM_TRY(record(t, check->name, check->run(&t->device), err));
    const lm_case *c;
    for (int dtype = 0; lm_float_dtype_names[dtype]; dtype++)
        for (int i = 0; (only_dtype < 0 || dtype == only_dtype) && (c = lm_case_at(i)); i++)
            if (is_wanted(t, c->name) && (!c->fp32_only || dtype == LM_F32 || only_dtype >= 0))
                LM_TRY(check_case(t, c, c->fp32_only ? LM_F32 : (lm_dtype)dtype, err));
    return LM_OK;
}

static lm_status run(tester *t, const lm_comm *comm, lm_device_options *options, lm_error *err) {
    int only_dtype = options->dtype;
    double started = lm_now();
    if (options->tf32)
        return lm_refuse(err, "--tf32 is meant to differ from the CPU, so --self_test cannot take it; leave it out");
    options->connect_alone = true;
    LM_TRY(lm_device_open(&t->device, comm, options, err));
    lm_device_log_choice(options);
    lm_reference_open(&t->reference, comm);
    LM_TRY(check_all(t, only_dtype, err));
    if (t->checks == 0) return lm_refuse(err, "--self_test_only: no check has '%s' in its name; leave it out", t->only);

    int64_t checks = t->checks * comm->world_size;
    lm_comm_all_reduce(comm, &t->failures, 1, LM_I64, LM_REDUCE_SUM);
    if (comm->rank == 0)
        printf("%lld of %lld checks passed on %d x %s, in %s\n", (long long)(checks - t->failures), (long long)checks,
               comm->world_size, t->device.description, lm_duration_text(lm_now() - started).text);
    LM_TRY(lm_flush_results(err));
    return t->failures ? lm_fail(err, "the self-test failed; do not train on this device, and report the lines above")
                       : LM_OK;
}

lm_status lm_self_test(const lm_comm *comm, lm_device_options *options, const char *only, lm_error *err) {
    tester t = {.only = only};
    lm_status status = run(&t, comm, options, err);
    lm_device_close(&t.reference);
    lm_device_close(&t.device);
    return status;
}
