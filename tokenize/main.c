#include <signal.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "tokenize/commands/commands.h"
#include "tokenize/tokenize.h"

static const struct {
    const char *word;
    lm_status (*run)(int argc, char **argv, lm_error *err);
} COMMANDS[] = {{"train", lm_train_command}, {"encode", lm_encode_command}, {"decode", lm_decode_command}};

int main(int argc, char **argv) {
    lm_tokenize_options options;
    lm_command command = lm_tokenize_command(&options);
    lm_error err;
    lm_log_start(command.program, false);
    signal(SIGXFSZ, SIG_IGN); /* a file size limit is then a write error, which is cleaned up after */
    for (int i = 0; argc > 1 && i < LM_COUNT_OF(COMMANDS); i++)
        if (strcmp(argv[1], COMMANDS[i].word) == 0) return lm_report(COMMANDS[i].run(argc - 1, argv + 1, &err), &err);
    lm_status status = lm_command_parse(&command, argc, argv, &err);
    if (!status && !command.answered) status = lm_tokenize_run(&options, command.operands, command.operand_count, &err);
    lm_command_free(&command);
    return lm_report(status, &err);
}
