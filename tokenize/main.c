#include "common/base/program.h"
#include "tokenize/commands/commands.h"
#include "tokenize/tokenize.h"

static lm_status tokenize(int argc, char **argv, lm_error *err) {
    lm_tokenize_options options = {0};
    lm_command command = lm_tokenize_command(&options);
    lm_status status = lm_command_parse(&command, argc, argv, err);
    if (!status && !command.answered) status = lm_tokenize_run(&options, command.operands, command.operand_count, err);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}

static const lm_subcommand COMMANDS[] = {
    {"train", "learn a byte-level BPE from a corpus, and write its tokenizer.json", lm_train_command},
    {"encode", "show the ids of a text", lm_encode_command},
    {"decode", "show the text of ids", lm_decode_command},
    {.run = tokenize},
};

int main(int argc, char **argv) {
    lm_error err;
    lm_program_start("lm-tokenize");
    return lm_program_end(lm_subcommand_run(COMMANDS, NULL, argc, argv, &err), &err);
}
