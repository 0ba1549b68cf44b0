/* Runs operation cases with each matrix's rows spread over more than 2^32 elements, where a 32-bit index wraps round.
 * Only the emulator, whose memory costs nothing until it is used, has the room. */
#include <stdio.h>

#include "common/base/command.h"
#include "common/runtime/ranks_main.h"
#include "common/runtime/runtime.h"
#include "common/self_test/cases.h"
#include "kernels/cpu/cpu.h"

static lm_status run_cases(lm_device *device, lm_dtype dtype, const lm_command *command, lm_error *err) {
    lm_device reference;
    lm_reference_open(&reference, device->comm);
    for (int i = 0; i < command->operand_count; i++) {
        const lm_case *c = lm_case_at(0);
        for (int next = 1; c && strcmp(c->name, command->operands[i]) != 0; next++)
            c = lm_case_at(next);
        if (!c) return lm_refuse(err, "%s: no such case", command->operands[i]);
        lm_case far = *c;
        far.reach = (int64_t)1 << 32;
        double error = lm_case_error(&far, c->fp32_only ? LM_F32 : dtype, device, &reference);
        LM_TRY(lm_device_status(device, err));
        if (!(error <= 1)) return lm_fail(err, "%s: %g times the tolerance", c->name, error);
        printf("%s\n", c->name);
    }
    return LM_OK;
}

static lm_status far_rows(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    lm_device_options options = {0};
    lm_device device = {0};
    lm_command command = {.program = "far_rows",
                          .summary = "Prints the name of each case that passes.",
                          .usage = "[options] CASE...",
                          .groups = {{"Device", lm_device_option_table, &options}},
                          .takes_operands = true};
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = lm_device_open(&device, comm, &options, err);
    if (!status && !command.answered) status = run_cases(&device, (lm_dtype)options.dtype, &command, err);
    lm_device_close(&device);
    lm_command_free(&command);
    return status;
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("far_rows", NULL, far_rows, argc, argv);
}
