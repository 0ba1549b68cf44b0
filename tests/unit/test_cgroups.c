#include "common/base/output.h"
#include "common/runtime/host_memory.h"
#include "tests/support/testing.h"

static void put(const char *name, const char *text) {
    expect_ok(lm_make_folders(lm_path_folder(scratch_path(name).text).text, &test_error));
    scratch_text(name, text);
}

static int64_t limit_under(const char *root) {
    return lm_cgroup_memory_limit(scratch_path(root).text);
}

static void a_limit_on_the_job_holds_for_its_task(void **state) {
    (void)state;
    put("v2/proc/self/cgroup", "0::/slurm/job_7/step_0/task_0\n");
    put("v2/sys/fs/cgroup/slurm/job_7/step_0/task_0/memory.max", "max\n");
    put("v2/sys/fs/cgroup/slurm/job_7/step_0/memory.max", "68719476736\n");
    put("v2/sys/fs/cgroup/slurm/job_7/memory.max", "8589934592\n");
    put("v2/sys/fs/cgroup/slurm/job_8/memory.max", "4096\n");
    assert_int_equal(limit_under("v2"), INT64_C(8589934592));
}

static void version_1_has_a_hierarchy_for_memory(void **state) {
    (void)state;
    put("v1/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/\n");
    put("v1/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put("v1/sys/fs/cgroup/memory/other/memory.limit_in_bytes", "4096\n");
    put("v1/sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes", "6442450944\n");
    assert_int_equal(limit_under("v1"), INT64_C(6442450944));
}

static void a_container_has_its_limit_at_the_top(void **state) {
    (void)state;
    put("container/proc/self/cgroup", "4:memory:/docker/0123abcd\n");
    put("container/sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824\n");
    assert_int_equal(limit_under("container"), 1073741824);
}

static void there_may_be_no_limit(void **state) {
    (void)state;
    assert_int_equal(limit_under("absent"), INT64_MAX);
    put("free/proc/self/cgroup", "\nnonsense\n0::/user\n");
    put("free/sys/fs/cgroup/user/memory.max", "max\n");
    assert_int_equal(limit_under("free"), INT64_MAX);
}

static int64_t spare_under(const char *root) {
    return lm_spare_host_memory(scratch_path(root).text);
}

static void spare_memory_is_the_least_that_the_machine_and_each_group_leave(void **state) {
    (void)state;
    put("used/proc/meminfo", "MemTotal:   2000 kB\nMemFree:   10 kB\nMemAvailable:   1100 kB\n");
    assert_int_equal(spare_under("used"), 1000 * 1024);
    put("used/proc/self/cgroup", "0::/job/task\n");
    put("used/sys/fs/cgroup/job/task/memory.max", "400000\n");
    put("used/sys/fs/cgroup/job/task/memory.current", "100000\n");
    assert_int_equal(spare_under("used"), 280000);
    put("used/sys/fs/cgroup/job/memory.max", "1000000\n");
    put("used/sys/fs/cgroup/job/memory.current", "990000\n");
    assert_int_equal(spare_under("used"), -40000);
    put("used/sys/fs/cgroup/job/memory.stat", "file 900000\nshmem 750000\ninactive_file 100000\nactive_file 50000\n");
    assert_int_equal(spare_under("used"), 110000);
    put("used/proc/self/cgroup", "4:memory:/job\n");
    put("used/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "200000\n");
    put("used/sys/fs/cgroup/memory/job/memory.usage_in_bytes", "200000\n");
    put("used/sys/fs/cgroup/memory/job/memory.stat",
        "active_file 1\ntotal_inactive_file 20000\ntotal_active_file 300\n");
    assert_int_equal(spare_under("used"), 10300);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_limit_on_the_job_holds_for_its_task),
        cmocka_unit_test(version_1_has_a_hierarchy_for_memory),
        cmocka_unit_test(a_container_has_its_limit_at_the_top),
        cmocka_unit_test(there_may_be_no_limit),
        cmocka_unit_test(spare_memory_is_the_least_that_the_machine_and_each_group_leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
