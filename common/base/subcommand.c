#include "common/base/subcommand.h"

#include <string.h>

static const lm_subcommand NONE[] = {{NULL}};
static const lm_subcommand *offered = NONE;

const lm_subcommand *lm_subcommands(void) {
    return offered;
}

lm_status lm_subcommand_run(const lm_subcommand *table, const lm_comm *comm, int argc, char **argv, lm_error *err) {
    const lm_subcommand *row = table;
    while (row->word && (argc < 2 || strcmp(argv[1], row->word) != 0))
        row++;
    offered = row->word ? NONE : table;
    if (row->word) argc--, argv++;
    return row->run ? row->run(argc, argv, err) : row->run_on_ranks(comm, argc, argv, err);
}
