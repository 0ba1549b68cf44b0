#include "common/base/command.h"
#include "common/base/program.h"
#include "convert/average.h"
#include "convert/export.h"
#include "kernels/dtype.h"

static const lm_option option_table[] = {
    {LM_OPTION(lm_export_options, average, LM_OPT_SWITCH), NULL,
     "export the mean of the weights of 2 to 256 checkpoints of one model"},
    {LM_OPTION(lm_export_options, dtype, LM_OPT_CHOICE), "float32", "the type of the exported weights",
     .choices = lm_float_dtype_names},
    {LM_OPTION(lm_export_options, max_shard_size, LM_OPT_BYTES), "5G",
     "split the weights into parts of up to this size"},
    {LM_OPTION(lm_export_options, tokenizer_path, LM_OPT_TEXT), NULL,
     "export this tokenizer, for a model that was trained on a bare .bin", "FILE|DIR"},
    {NULL},
};

static lm_status convert(const lm_command *command, const lm_export_options *options, lm_error *err) {
    int inputs = command->operand_count - 1;
    if (!options->average && inputs != 1)
        return lm_refuse(err, "give two folders, INPUT_DIR and OUTPUT_DIR%s; see --help",
                         inputs > 1 ? ", or --average" : "");
    if (options->average && (inputs < 2 || inputs > LM_MAX_AVERAGED))
        return lm_refuse(err, "--average: give 2 to %d checkpoints, and then OUTPUT_DIR; see --help", LM_MAX_AVERAGED);
    return lm_export(command->operands[inputs], command->operands, inputs, options, err);
}

int main(int argc, char **argv) {
    lm_error err;
    lm_export_options options = {0};
    lm_command command = {
        .program = "lm-convert",
        .summary = "Exports a checkpoint, a save_dir's newest one or a published model as a Hugging Face folder.",
        .usage = "INPUT_DIR OUTPUT_DIR | --average CHECKPOINT... OUTPUT_DIR  [options]",
        .examples = "  lm-convert runs/60m export\n  lm-convert runs/60m/model_5000 export-bf16 --dtype bfloat16\n"
                    "  lm-convert argonne-model llama-model --dtype bfloat16 --max_shard_size 2G\n"
                    "  lm-convert --average runs/60m/model_{8000,9000,10000} export-mean\n",
        .groups = {{"Export", option_table, &options}},
        .takes_operands = true,
        .operands_may_be_numbers = true,
    };
    lm_program_start(command.program);
    lm_status status = lm_command_parse(&command, argc, argv, &err);
    if (!status && !command.answered) status = convert(&command, &options, &err);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return lm_program_end(status, &err);
}
