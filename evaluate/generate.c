/* lm-eval generate continues a prompt, and prints the text as it comes. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "common/generation/continuation.h"
#include "common/generation/generator.h"
#include "evaluate/commands.h"
#include "evaluate/loading.h"

typedef struct {
    const char *checkpoint, *tokenizer_path, *prompt, *prompt_ids;
    int64_t seed;
    bool ignore_eos, json;
} generate_options;

#define OPTION(field, type) LM_OPTION(generate_options, field, type)

static const lm_option option_table[] = {
    {OPTION(checkpoint, LM_OPT_TEXT), NULL,
     "a model_<step> folder, a save_dir (its newest checkpoint), or a Hugging Face folder or hub name", "DIR",
     .required = true},
    {OPTION(tokenizer_path, LM_OPT_TEXT), NULL,
     "use this tokenizer, and its start and end tokens, in place of the model's own", "FILE|DIR"},
    {OPTION(prompt, LM_OPT_TEXT), NULL, "the text to continue; without one, the model begins a document",
     .may_be_empty = true},
    {OPTION(prompt_ids, LM_OPT_TEXT), NULL, "the prompt as ids, which needs no tokenizer", "ID,ID..."},
    {OPTION(seed, LM_OPT_COUNT), "42",
     "the seed for sampling. With the same seed, a longer text begins as a shorter one does"},
    {OPTION(ignore_eos, LM_OPT_SWITCH), NULL, "do not stop at an end token"},
    {OPTION(json, LM_OPT_SWITCH), NULL,
     "print one JSON object at the end, with the keys ids and text (the new tokens), stopped_by (eos or "
     "max_new_tokens), prompt_ids, prompt_tokens, prompt_seconds and seconds"},
    {NULL},
};

static const char NOTES[] =
    "The prompt gets the tokenizer's start token, unless it already opens with it, and never an end token. The "
    "prompt and the new tokens may together fill 2^20 positions. Past the model's max_position_embeddings there is "
    "a warning.\n"
    "As in transformers, the penalties act first, also in greedy decoding, and then the temperature, --top_k and "
    "--top_p. Of equal logits, the lower id comes first. generation_config.json gives the start and end ids and "
    "the penalties, but no sampling settings.\n"
    "Special tokens are printed as they are spelt, except for the end token that stops the text. Without a "
    "tokenizer, the output is ids. On a terminal, control characters are shown as ?. In JSON, prompt_seconds and "
    "seconds are the times to the first and the last new token, without loading.\n"
    "On the CPU, a model that is stored in bf16 or fp16 stays in that type in memory, and the arithmetic is fp32.\n";

typedef struct {
    generate_options options;
    lm_loading loading;
    lm_kv_cache cache;
    lm_generator generator;
    lm_continuation continuation;
    int64_t prompt_tokens;
    double prompt_seconds, seconds;
} generation;

/* The ids may also be written as Python prints a list. */
static lm_status read_ids(lm_ids *ids, const char *text, int64_t vocab_size, lm_error *err) {
    static const char separators[] = ", \t\r\n[]";
    for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
        size_t length = strcspn(text, separators);
        long long id = strspn(text, "0123456789") == length ? strtoll(text, NULL, 10) : -1;
        if (id < 0 || id >= vocab_size)
            return lm_refuse(err, "--prompt_ids: '%.*s' is not one of the model's ids; give numbers from 0 to %" PRId64,
                             (int)lm_min((int64_t)length, 40), text, vocab_size - 1);
        lm_ids_push(ids, (int32_t)id);
        text += length;
    }
    return ids->count > 0 ? LM_OK : lm_refuse(err, "--prompt_ids: the list is empty; give at least one id");
}

static lm_status read_prompt(generation *g, lm_error *err) {
    const generate_options *o = &g->options;
    lm_loading *loading = &g->loading;
    const lm_model_config *config = &loading->model.config;
    if (!o->prompt_ids || o->tokenizer_path || loading->source.tokenizer.json)
        LM_TRY(lm_loading_open_tokenizer(loading, o->tokenizer_path, NULL, err));
    /* A run on bare tokens keeps its config's special ids, which may be those of any other tokenizer. */
    if (o->tokenizer_path && loading->tokenizer_files.special[LM_TOKEN_EOS].id >= 0)
        lm_model_config_use_tokenizer(&loading->model.config, &loading->tokenizer_files);
    if (o->prompt_ids) return read_ids(&g->generator.ids, o->prompt_ids, config->vocab_size, err);
    return lm_prompt_encode(&g->generator.ids, o->prompt ? o->prompt : "", loading->tokenizer,
                            loading->tokenizer_files.special[LM_TOKEN_EOS].id, config, err);
}

/* The last token takes no position. */
static int64_t most_positions(const generation *g) {
    return g->prompt_tokens + g->generator.sampling.max_new_tokens - 1;
}

static lm_status plan(generation *g, lm_error *err) {
    lm_loading *loading = &g->loading;
    const lm_model_config *config = &loading->model.config;
    LM_TRY(read_prompt(g, err));
    LM_TRY(lm_penalties_complete(&g->generator.penalties, loading->source.folder.text, err));
    g->prompt_tokens = g->generator.ids.count;
    int64_t positions = most_positions(g);
    if (positions > LM_MAX_LENGTH)
        return lm_refuse(err,
                         "--max_new_tokens: with the prompt, %" PRId64 " positions are over the limit of %d; lower it",
                         positions, LM_MAX_LENGTH);
    LM_TRY(lm_model_config_check_length(config, positions, "the prompt with --max_new_tokens", err));
    if (positions > config->max_position_embeddings)
        lm_log("warning: the model is made for %" PRId64 " positions, and this text may reach %" PRId64,
               config->max_position_embeddings, positions);
    lm_model_plan_activations(&loading->model, &loading->plan, g->prompt_tokens, positions, LM_RECOMPUTE_NOTHING);
    lm_kv_cache_plan(&g->cache, &loading->plan, &loading->model.config, loading->model.dtype, positions);
    return LM_OK;
}

static void print_ids(const lm_ids *ids, int64_t first) {
    for (int64_t i = first; i < ids->count; i++)
        printf("%s%d", i > 0 ? " " : "", ids->data[i]);
}

static lm_status show_prompt(const generation *g, lm_error *err) {
    const lm_ids *ids = &g->generator.ids;
    lm_text text = {0};
    lm_error unshown;
    if (!g->loading.tokenizer)
        print_ids(ids, 0);
    else if (g->options.prompt)
        lm_text_append_span(&text, lm_span_of(g->options.prompt));
    else if (lm_decode(&text, g->loading.tokenizer, ids->data, ids->count, true, &unshown))
        lm_log("the prompt is not shown: %s", unshown.message);
    lm_print_text(lm_text_span(&text).data, text.bytes);
    free(text.data);
    return lm_flush_results(err);
}

static lm_status take_new_id(generation *g, lm_error *err) {
    const lm_generator *generator = &g->generator;
    const lm_ids *ids = &generator->ids;
    lm_text *text = &g->continuation.text;
    int64_t shown = text->bytes;
    if (g->loading.tokenizer) {
        if (!generator->met_eos) LM_TRY(lm_continuation_add(&g->continuation, ids->data[ids->count - 1], err));
        if (lm_generator_is_done(generator)) LM_TRY(lm_continuation_finish(&g->continuation, err));
    }
    if (g->options.json) return LM_OK;
    if (!g->loading.tokenizer) print_ids(ids, ids->count - 1);
    lm_print_text(lm_text_span(text).data + shown, text->bytes - shown);
    return lm_flush_results(err);
}

static json_t *json_of_ids(const int32_t *ids, int64_t count) {
    json_t *list = json_array();
    for (int64_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ids[i]));
    return list;
}

static void print_json(generation *g) {
    const lm_generator *generator = &g->generator;
    lm_span text = lm_text_span(&g->continuation.text);
    json_t *object = json_pack(
        "{s:o, s:o, s:s, s:o, s:I, s:f, s:f}", "ids",
        json_of_ids(generator->ids.data + g->prompt_tokens, generator->new_count), "text",
        g->loading.tokenizer ? json_stringn((const char *)text.data, (size_t)text.bytes) : json_null(), "stopped_by",
        generator->met_eos ? "eos" : "max_new_tokens", "prompt_ids", json_of_ids(generator->ids.data, g->prompt_tokens),
        "prompt_tokens", (json_int_t)g->prompt_tokens, "prompt_seconds", g->prompt_seconds, "seconds", g->seconds);
    lm_print_json(object, JSON_ENSURE_ASCII);
}

static lm_status generate(generation *g, const lm_comm *comm, lm_error *err) {
    lm_generator *generator = &g->generator;
    bool prints = comm->rank == 0;
    if (g->loading.tokenizer) lm_continuation_start(&g->continuation, g->loading.tokenizer, &generator->ids);
    LM_TRY(lm_agree(comm, prints && !g->options.json ? show_prompt(g, err) : LM_OK, err));
    lm_watchdog_enter("the generation", -1);
    double began = lm_now();
    lm_status status = LM_OK;
    while (!status && !lm_generator_is_done(generator)) {
        status = lm_generator_step(generator, err);
        if (generator->new_count == 1) g->prompt_seconds = lm_now() - began;
        if (!status) status = lm_agree(comm, prints ? take_new_id(g, err) : LM_OK, err);
    }
    g->seconds = lm_now() - began;
    if (!prints || (status && g->options.json)) return status;
    if (g->options.json) print_json(g);
    if (!g->options.json) putchar('\n');
    return status ? status : lm_flush_results(err);
}

static void log_penalties(const lm_penalties *p) {
    if (p->repetition_penalty > 0 && p->repetition_penalty != 1)
        lm_log("--repetition_penalty is %g; 1 turns it off", p->repetition_penalty);
    if (p->no_repeat_ngram_size > 0)
        lm_log("--no_repeat_ngram_size is %" PRId64 "; 0 turns it off", p->no_repeat_ngram_size);
}

static lm_status run(generation *g, const lm_comm *comm, lm_error *err) {
    const generate_options *o = &g->options;
    lm_loading *loading = &g->loading;
    if (o->prompt && o->prompt_ids)
        return lm_refuse(err, "--prompt and --prompt_ids set the same thing; leave one out");
    LM_TRY(lm_loading_plan(loading, o->checkpoint, comm, err));
    LM_TRY(lm_agree(comm, plan(g, err), err));
    LM_TRY(lm_loading_commit(loading, most_positions(g), err));
    lm_device_log_choice(&loading->device_options);
    lm_log("%s: in %s, on %s%s", loading->source.folder.text, lm_float_dtype_names[loading->model.dtype],
           loading->device.description, comm->world_size > 1 ? "; only the first rank works" : "");
    log_penalties(&g->generator.penalties);
    g->generator.seed = (uint64_t)o->seed;
    g->generator.ignores_eos = o->ignore_eos;
    LM_TRY(generate(g, comm, err));
    lm_log("%" PRId64 " tokens after a prompt of %" PRId64 ", at %.1f a second", g->generator.new_count,
           g->prompt_tokens, (double)g->generator.new_count / g->seconds);
    return LM_OK;
}

lm_status lm_generate(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    generation g = {.loading = {.generates = true}, .generator = {.model = &g.loading.model, .cache = &g.cache}};
    lm_command command = {
        .program = "lm-eval generate",
        .summary = "Continues a prompt, and prints the text as it comes.",
        .usage = "--checkpoint DIR [--prompt TEXT] [options]",
        .examples =
            "  lm-eval generate --checkpoint runs/60m --prompt 'The history of'\n"
            "  lm-eval generate --checkpoint export --prompt 'Once upon' --temperature 0.8 --top_p 0.95 --seed 7\n",
        .notes = NOTES,
        .groups = {{"Generation", option_table, &g.options},
                   {"Sampling", lm_sampling_option_table, &g.generator.sampling},
                   {"Penalties", lm_penalty_option_table, &g.generator.penalties}},
    };
    lm_loading_add_options(&command, &g.loading);
    lm_status status = lm_agree(comm, lm_command_parse(&command, argc, argv, err), err);
    if (!status && !command.answered) status = run(&g, comm, err);
    lm_continuation_free(&g.continuation);
    lm_generator_free(&g.generator);
    lm_loading_close(&g.loading);
    lm_kv_cache_free(&g.cache);
    if (!status) lm_command_log_ignored(&command);
    lm_command_free(&command);
    return status;
}
