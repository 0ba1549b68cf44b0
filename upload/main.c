/* lm-wandb reads its command line here, so that its help, its man page and its refusals need no Python. It then becomes
 * lm_wandb.py, whose arguments are the options, as a JSON object, and the folders. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/command.h"
#include "common/base/json.h"
#include "common/base/memory.h"
#include "common/base/paths.h"

typedef struct {
    bool follow;
    double with_job;
    const char *project, *entity, *name, *tags;
} upload_options;

#define OPTION(field, type) LM_OPTION(upload_options, field, type), NULL

static const lm_option sending_options[] = {
    {OPTION(follow, LM_OPT_SWITCH), "wait for the run, and send its steps through all its jobs until it is finished"},
    {OPTION(with_job, LM_OPT_REAL),
     "for lm-train: follow until stdin ends, after the job's exit status, and give up this much later", "SECONDS",
     .min = 1, .max = 1e6},
    {NULL},
};

static const lm_option label_options[] = {
    {OPTION(project, LM_OPT_TEXT), "by default the run's --wandb_project_name, WANDB_PROJECT, or lmsuite"},
    {OPTION(entity, LM_OPT_TEXT), "by default the run's --entity, WANDB_ENTITY, or the account's own"},
    {OPTION(name, LM_OPT_TEXT), "by default the run's --name, WANDB_NAME, its --model_name, or its folder's name"},
    {OPTION(tags, LM_OPT_TEXT), "tags to add to the run's --tags and WANDB_TAGS, with commas between them"},
    {NULL},
};

static lm_status check_folders(const lm_command *command, const upload_options *o, lm_error *err) {
    if (command->operand_count == 0) return lm_refuse(err, "give the save_dir of a run; see --help");
    if (command->operand_count == 1) return LM_OK;
    if (o->follow || lm_command_given(command, "with_job"))
        return lm_refuse(err, "one lm-wandb follows one run; start another for each of the others");
    if (getenv("WANDB_RUN_ID")) return lm_refuse(err, "WANDB_RUN_ID would make these runs one; unset it");
    return LM_OK;
}

/* The folders follow the JSON as arguments of their own, since a path need not be UTF-8. */
static lm_status become_python(const lm_command *command, lm_error *err) {
    lm_path script = lm_path_in_prefix("share/lmsuite/upload/lm_wandb.py");
    if (!lm_path_exists(script.text)) return lm_fail(err, "%s is missing; install lmsuite again", script.text);
    const char *python = getenv("LMSUITE_PYTHON");
    if (!python || !*python) python = "python3";
    json_t *options = lm_command_json(command, false);
    char *text = lm_json_text(options, 0);
    const char *first[] = {python, "-B", script.text, text};
    const char **words = lm_alloc(LM_COUNT_OF(first) + command->operand_count + 1, sizeof *words);
    memcpy(words, first, sizeof first);
    memcpy(words + LM_COUNT_OF(first), command->operands, (size_t)command->operand_count * sizeof *words);
    words[LM_COUNT_OF(first) + command->operand_count] = NULL;
    execvp(python, (char *const *)words);
    lm_status status = lm_fail(err, "cannot run %s: %s; set LMSUITE_PYTHON to a Python that has the wandb package",
                               python, strerror(errno));
    free(words);
    free(text);
    json_decref(options);
    return status;
}

static const char NOTES[] =
    "wandb's step is update_step, and its config is settings.json. The numbers of tensors.jsonl are sent too, as "
    "grad_norm/TENSOR and so on. No samples, logs, code or system metrics are sent. The client's files and its log, "
    "lm-wandb.log, are in SAVE_DIR/wandb.\n"
    "wandb's history only grows. Steps that a crash undid are not sent again, so the curves pause until the run has "
    "caught up. A later evaluation of a step that was already sent goes only into the summary.\n"
    "A folder that starts from nothing with other settings becomes a new wandb run, while a copy of a folder "
    "remains the same run. To separate a copy, or to replace a run that you deleted in wandb, set WANDB_RUN_ID "
    "once.\n"
    "Under WANDB_MODE=offline, each job writes a folder of its own, and prints the wandb sync command that joins "
    "them. That needs wandb 0.32 or later. Upload a run either that way or with lm-wandb, but not both.\n";

int main(int argc, char **argv) {
    lm_error err;
    upload_options options = {0};
    lm_command command = {
        .program = "lm-wandb",
        .summary = "Sends a run's settings and metrics to Weights & Biases. Repeating it sends only the new steps.",
        .usage = "SAVE_DIR... [options]",
        .examples = "  lm-wandb runs/60m\n  lm-wandb runs/adamw runs/galore --project c4 --tags baseline,60m\n"
                    "  lm-wandb runs/1b --follow\n  WANDB_MODE=offline lm-wandb runs/60m\n",
        .notes = NOTES,
        .groups = {{"Sending", sending_options, &options}, {"Labels", label_options, &options}},
        .takes_operands = true,
        .operands_may_be_numbers = true,
    };
    lm_program_start(command.program);
    lm_status status = lm_command_parse(&command, argc, argv, &err);
    if (!status && !command.answered) status = check_folders(&command, &options, &err);
    if (!status && !command.answered) status = become_python(&command, &err);
    bool is_with_job = status == LM_FAILED && lm_command_given(&command, "with_job");
    lm_command_free(&command);
    int exit_status = lm_program_end(status, &err);
    return is_with_job ? 0 : exit_status; /* lm-train takes any other status for a death without a message. */
}
