#include "common/base/program.h"
#include "shard/commands.h"
#include "shard/meter.h"

static const lm_subcommand COMMANDS[] = {
    {"info", "describe datasets and token files", lm_info_command},
    {"verify", "read them whole, and name each file that is missing or damaged", lm_verify_command},
    {"show", "decode their documents", lm_show_command},
    {.run = lm_shard_command},
};

int main(int argc, char **argv) {
    lm_error err;
    lm_program_start("lm-shard");
    lm_status status = lm_subcommand_run(COMMANDS, NULL, argc, argv, &err);
    int exit_status = lm_program_end(status, &err);
    if (exit_status) lm_obey_stop_signal();
    return exit_status;
}
