#include "common/base/program.h"
#include "tokenize/commands/commands.h"

static const lm_subcommand COMMANDS[] = {
    {"train", "learn a byte-level BPE from a corpus, and write its tokenizer.json", lm_train_command},
    {"encode", "show the ids of a text", lm_encode_command},
    {"decode", "show the text of ids", lm_decode_command},
    {.run = lm_tokenize_command},
};

int main(int argc, char **argv) {
    lm_error err;
    lm_program_start("lm-tokenize");
    return lm_program_end(lm_subcommand_run(COMMANDS, NULL, argc, argv, &err), &err);
}
