#include "common/base/command.h"
#include "common/base/program.h"
#include "convert/average.h"
#include "convert/export.h"
#include "kernels/dtype.h"

static const lm_option option_table[] = {
    {LM_OPTION(lm_export_options, average, LM_OPT_SWITCH), NULL,
     "export the mean of the weights of 2 to 256 checkpoints of one model"},
    {LM_OPTION(lm_export_options, dtype, LM_OPT_CHOICE), "float32",
     "the type of the exported weights. A weight that does not fit the type is refused",
     .choices = lm_float_dtype_names},
    {LM_OPTION(lm_export_options, max_shard_size, LM_OPT_BYTES), "5G",
     "split the weights into files of at most this size, from 1M. A larger tensor gets a file to itself"},
    {LM_OPTION(lm_export_options, tokenizer_path, LM_OPT_TEXT), NULL,
     "the tokenizer of a model that was trained on a bare .bin, or a folder that adds a chat template to the model's "
     "own tokenizer",
     "FILE|DIR"},
    {NULL},
};

static const char EXPORT_NOTES[] =
    "Low-rank factors are merged in fp32, before any rounding. An imported model comes back bit for bit in its own "
    "type. The memory needed is about twice the largest tensor, plus 100 MB and a large tokenizer's size.\n"
    "An earlier export in OUTPUT_DIR is replaced once the new one is complete, and other files stay. A downloaded "
    "model, or an export that you edited or saved again from transformers, is refused. A README.md that you wrote "
    "or edited is never overwritten, and an imported model keeps its own card. The card's recipe and perplexity "
    "come from the save_dir, so a checkpoint that was moved out of it lacks them.\n"
    "The chat template and the tokenizer's other settings come from --tokenizer_path, or else from the --init_from "
    "model, or else from the tokenizer that made the token files. The class is always PreTrainedTokenizerFast. If "
    "the post-processor appended a token, tokenizer_config.json keeps the original under lmsuite_post_processor. "
    "If the documents ended in another token than the model's eos_token, lmsuite_document_end names it, and "
    "generation stops there too. An imported model keeps its sampling settings, so greedy text in transformers may "
    "need do_sample=False.\n"
    "A qwen2 model with another tokenizer than Qwen's becomes a LLaMA with attention_bias, and its "
    "max_position_embeddings is cut to any sliding window.\n"
    "With --average, the inputs must share one architecture and one tokenizer. Each counts with the weights of its "
    "own fp32 export. The sum is taken in fp64, which needs 8 bytes for each value of the largest tensor, and is "
    "rounded once. The first input gives the tokenizer's and the generation settings. In case you forgot "
    "OUTPUT_DIR, a checkpoint or a save_dir in its place is refused, as is an earlier export if any input is a "
    "Hugging Face folder.\n";

static const char NOTES[] =
    "These rules hold wherever a model is read: here, in lm-eval, and in lm-train's --init_from and "
    "--model_config.\n"
    "A hub name is looked up in the first of these that is set: $HF_HUB_CACHE, $HUGGINGFACE_HUB_CACHE, "
    "$HF_HOME/hub, $XDG_CACHE_HOME/huggingface/hub and ~/.cache/huggingface/hub. A revision is a branch, a tag or "
    "a whole commit hash. Short names such as gpt2 and t5-base stand for their full names. A resumed run takes "
    "everything from its checkpoint, and no longer needs the cache.\n"
    "Tensors may have transformers' names, with or without 'model.', or Argonne's, whose model_type is argonne2. "
    "The wrappers' names module, _orig_mod, _fsdp_wrapped_module, _checkpoint_wrapped_module and wrapped_model are "
    "ignored, and so are stored RoPE tables such as inv_freq. A tied matrix may be stored as the embedding, the "
    "head or both. A tensor that is missing, misshapen or no part of the model is refused, as are Meta's "
    "consolidated files. A model may have 65,536 tensors with names of 200 bytes, a header of 100 MB and an index "
    "of 16 MiB.\n"
    "For ReLoRA and SLTrain, name the model_<step> folder itself. The scale comes from relora_config.json or "
    "splora_config.json. Without either, the model trains with the run's --lora_alpha, and cannot be merged until "
    "config.json has lmsuite_layers. A folder of CoLA's looks like one of the form low-rank, so give lm-train "
    "--peft_model cola. GoLore's authors swap lora_A and lora_B, and their layers are refused.\n"
    "In config.json, vocab_size may be 2^24, hidden_size and intermediate_size 2^18, and the layers and heads "
    "1,024 each. head_dim must be even and at most 1,024. In llama and qwen2, the heads must divide hidden_size. "
    "hidden_act is silu or swish. A null means the default, and some families have defaults of their own:\n"
    "  qwen3     num_key_value_heads 32, head_dim 128, max_position_embeddings 32768\n"
    "  olmo2     rms_norm_eps 1e-5\n"
    "  smollm3   num_key_value_heads 4, rope_theta 2000000, tie_word_embeddings true,\n"
    "            max_position_embeddings 32768, no_rope_layer_interval 4\n"
    "  mistral   sliding_window 4096, where null means no window\n"
    "  argonne2  tie_word_embeddings true\n"
    "For mistral and qwen2, state num_key_value_heads and max_position_embeddings, because transformers has other "
    "defaults for them. The keys use_sliding_window, max_window_layers and no_rope_layers act as they do in "
    "transformers. max_sequence_length is another name for max_position_embeddings.\n"
    "RoPE's keys may stand in rope_scaling or rope_parameters, and the two must agree. Each rope_type needs "
    "factor. llama3 also needs low_freq_factor, high_freq_factor and original_max_position_embeddings. yarn may "
    "have the last of these, and beta_fast, beta_slow, truncate, attention_factor, mscale and mscale_all_dim, with "
    "transformers' defaults. Checkpoints state the factor and the original length, so a longer --max_length does "
    "not change the function.\n"
    "eos_token_id may list 32 ids, and those of generation_config.json are added. In training, the tokenizer's ids "
    "replace bos_token_id, eos_token_id and pad_token_id, but a list that holds its end token stays. An id outside "
    "the vocabulary is dropped. A pad token that occurs in the data is trained like any other, whereas "
    "transformers gives its embedding no gradient.\n"
    "A key that would make transformers compute another function is refused, such as partial_rotary_factor, a "
    "dynamic rope_type, or layer_types that the window's keys do not imply. So are the later Argonne models' "
    "qk_norm, v_norm, sandwich_norm, logit_softcap and interleaved_local_attention. A --model_config also refuses "
    "any key that is not known to be harmless, unless it starts with an underscore. In a Hugging Face folder, a "
    "key that transformers ignores is ignored.\n";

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
        .notes = NOTES,
        .groups = {{"Export", option_table, &options, .notes = EXPORT_NOTES}},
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
