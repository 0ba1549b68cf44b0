#include "common/base/program.h"
#include "common/runtime/ranks_main.h"
#include "evaluate/commands.h"

static const lm_subcommand COMMANDS[] = {
    {"generate", "continue a prompt", .run_on_ranks = lm_generate},
    {"choices", "multiple-choice accuracy, as on HellaSwag", .run_on_ranks = lm_choices},
    {"compare", "put runs side by side, in a table and a page of curves", .run_on_ranks = lm_compare},
    {.run_on_ranks = lm_evaluate},
};

static lm_status run(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    return lm_subcommand_run(COMMANDS, comm, argc, argv, err);
}

int main(int argc, char **argv) {
    return lm_run_on_ranks("lm-eval", NULL, run, argc, argv);
}
