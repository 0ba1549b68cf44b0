#include "convert/card.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "common/formats/run_record.h"

enum { MAX_CARD_BYTES = 4 << 20 };

static const char FOOTER[] = "\nExported by lm-convert in ",
                  STAMP[] = "<!-- lm-convert replaces this card until it is edited: ";

static lm_path stamp_of(const char *text, size_t bytes) {
    return lm_path_of("%s%016" PRIx64 " -->\n", STAMP, (uint64_t)XXH3_64bits(text, bytes));
}

static char *find_last(char *text, const char *part) {
    char *last = NULL;
    for (char *at = strstr(text, part); at; at = strstr(at + 1, part))
        last = at;
    return last;
}

static bool is_stamped(char *text) {
    const char *stamp = find_last(text, STAMP);
    return stamp && strcmp(stamp, stamp_of(text, (size_t)(stamp - text)).text) == 0;
}

bool lm_card_is_untouched(const char *path) {
    char *text;
    int64_t bytes;
    lm_error unused;
    if (lm_read_text(&text, &bytes, path, MAX_CARD_BYTES, &unused)) return false;
    bool untouched = is_stamped(text);
    free(text);
    return untouched;
}

/* Text from a run's files stays text: in a code span, without what would end the span, the cell or the line. */
static void print_cell(FILE *card, const char *text) {
    fputs(" `", card);
    for (const char *c = text; *c; c++)
        fputc(*c == '`' || *c == '|' || iscntrl((unsigned char)*c) ? '?' : *c, card);
    fputs("` |", card);
}

static void print_row(FILE *card, const char *title, const json_t *value) {
    if (!value || json_is_null(value)) return;
    char *text = json_is_string(value) ? lm_format("%s", json_string_value(value)) : lm_json_text(value, 0);
    fprintf(card, "| %s |", title);
    print_cell(card, text);
    fputc('\n', card);
    free(text);
}

static void print_model(FILE *card, const lm_average *inputs, const char *class_name, int64_t values) {
    const lm_model_source *source = inputs->list;
    const lm_model_config *c = &source->config;
    fprintf(card,
            "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- lmsuite\n---\n\n"
            "# %s %s of %" PRId64 " parameters\n\n"
            "It has a depth of %" PRId64 ", a width of %" PRId64 ", %" PRId64 " query and %" PRId64
            " key/value heads, a vocabulary of %" PRId64 ", and %s head.\n",
            strchr("AEIOU", class_name[0]) ? "An" : "A", class_name, values, c->num_hidden_layers, c->hidden_size,
            c->num_attention_heads, c->num_key_value_heads, c->vocab_size,
            c->tie_word_embeddings ? "a tied" : "an untied");
    const lm_linear_form *form = lm_form_of(&c->linear);
    if (inputs->count == 1 && !lm_linear_is_dense(&c->linear))
        fprintf(card, "It was trained with `%s` layers%s, which are merged into dense matrices.\n", form->name,
                form->has_rank ? lm_path_of(" of rank %" PRId64, c->linear.rank).text : "");
    fprintf(card,
            "\n```python\nfrom transformers import AutoModelForCausalLM%s\n\n"
            "model = AutoModelForCausalLM.from_pretrained(FOLDER)\n%s```\n",
            source->tokenizer.json ? ", AutoTokenizer" : "",
            source->tokenizer.json ? "tokenizer = AutoTokenizer.from_pretrained(FOLDER)\n" : "");
}

/* This is what is known of the run that saved a checkpoint. The last two members are zero unless the checkpoint still
 * lies in its own run's save_dir. */
typedef struct {
    lm_training_state state;
    json_t *settings;    /* This is settings.json. */
    lm_evaluation score; /* This is the last in metrics.jsonl, up to the checkpoint's step. */
} provenance;

/* The first release kept only its last job's hash. A later score over another number of tokens shows that an earlier
 * job was scored differently, so that job's hash is not known. */
static bool take_score(void *context, json_t *line, int64_t step) {
    provenance *run = context;
    lm_evaluation found;
    if (!lm_evaluation_in_line(&found, line, step, run->settings)) return false;
    if (step <= run->state.counts.step)
        run->score = found;
    else if (!run->score.is_labelled && !found.is_labelled && found.validation.targets != run->score.validation.targets)
        run->score.validation.data_hash[0] = '\0';
    return true;
}

/* A checkpoint that was copied into another run's folder does not get that run's perplexity. A record that is missing
 * or unfit costs the card some lines, and does not stop the export. */
static lm_status read_provenance(provenance *run, const char *checkpoint, lm_error *err) {
    LM_TRY(lm_checkpoint_read_state(&run->state, checkpoint, err));
    lm_line_reader reader = {.take = take_score, .context = run, .only_with = LM_PERPLEXITY_KEY};
    lm_status status = lm_run_record_of_checkpoint(&run->settings, checkpoint, run->state.settings, err);
    if (!status && run->settings)
        status = lm_record_lines_read(&reader, lm_path_join(checkpoint, "../" LM_METRICS_FILE).text, err);
    if (status) run->score = (lm_evaluation){0};
    return status == LM_BAD_INPUT ? LM_OK : status;
}

static void print_evaluation(FILE *card, const provenance *run) {
    fputs("\n## Perplexity\n\n", card);
    if (run->score.perplexity == 0) {
        fputs("None was recorded for this checkpoint. `lm-eval --checkpoint FOLDER --data_path DATA` measures it.\n",
              card);
        return;
    }
    int64_t step = run->score.step;
    fprintf(card, "**%.6g** on %" PRId64 " validation tokens, at step %" PRId64 "%s.\n", run->score.perplexity,
            run->score.validation.targets, step,
            step == run->state.counts.step ? "" : ", the last that was scored before this checkpoint");
}

static void print_training(FILE *card, const provenance *run) {
    static const char *const main_settings[] = {
        "peft_model",       "optimizer", "lr",         "scheduler", "weight_decay",
        "total_batch_size", "layout",    "max_length", "dtype",     "seed"};
    const json_t *settings = run->state.settings;
    fprintf(card, "\n## Training\n\nlm-train made %" PRId64 " steps on %" PRId64 " tokens.\n\n| | |\n|---|---|\n",
            run->state.counts.step, run->state.counts.tokens_seen);
    print_row(card, "Recipe", json_object_get(json_object_get(run->settings, "recipe"), "name"));
    print_row(card, "Data hash", json_object_get(settings, LM_DATA_HASH_KEY));
    const char *scored_hash = run->score.validation.data_hash;
    json_t *val_data_hash = scored_hash[0] ? json_string(scored_hash) : NULL;
    print_row(card, "Validation data hash", val_data_hash);
    json_decref(val_data_hash);
    for (int i = 0; i < LM_COUNT_OF(main_settings); i++)
        print_row(card, lm_path_of("`--%s`", main_settings[i]).text, json_object_get(settings, main_settings[i]));
    /* No line of indented JSON can close the fence. */
    char *text = lm_json_text(settings, JSON_INDENT(2));
    fprintf(card,
            "\n<details><summary>Every setting that shapes the result</summary>\n\n```json\n%s\n```\n\n</details>\n",
            text);
    free(text);
}

static lm_status print_own_card(FILE *card, const char *path, lm_error *err) {
    char *text;
    int64_t bytes;
    LM_TRY(lm_read_text(&text, &bytes, path, MAX_CARD_BYTES, err));
    char *footer = is_stamped(text) ? find_last(text, FOOTER) : NULL;
    if (footer) *footer = '\0';
    fprintf(card, "%s%s", text, lm_ends_with(text, "\n") ? "" : "\n");
    free(text);
    return LM_OK;
}

/* A card may be published, so of an input's path it has only the folder's name and, for a checkpoint, its run's. */
static void print_input_name(FILE *card, const lm_model_source *source) {
    char resolved[PATH_MAX];
    const char *path = realpath(source->folder.text, resolved) ? resolved : source->folder.text;
    lm_path name = lm_path_name(path);
    if (source->is_checkpoint) name = lm_path_join(lm_path_name(lm_path_folder(path).text).text, name.text);
    json_t *text = lm_json_string(name.text);
    print_cell(card, json_string_value(text));
    json_decref(text);
}

static lm_status print_input(FILE *card, lm_model_source *source, lm_error *err) {
    uint64_t hash;
    LM_TRY(lm_model_source_hash(&hash, source, err));
    provenance run = {0};
    bool has_run = source->is_checkpoint && lm_checkpoint_has_state(source->folder.text);
    lm_status status = has_run ? read_provenance(&run, source->folder.text, err) : LM_OK;
    lm_progress_counts counts = run.state.counts;
    fputc('|', card);
    print_input_name(card, source);
    fprintf(card, " `%016" PRIx64 "` | `%s` | %s | %s |\n", hash, lm_form_of(&source->config.linear)->name,
            has_run ? lm_path_of("%" PRId64 " | %" PRId64, counts.step, counts.tokens_seen).text : "|",
            run.score.perplexity > 0 && run.score.step == counts.step ? lm_path_of("%.6g", run.score.perplexity).text
                                                                      : "");
    json_decref(run.state.settings);
    json_decref(run.settings);
    return status;
}

static lm_status print_average(FILE *card, lm_average *inputs, lm_error *err) {
    fprintf(
        card,
        "\n## Average\n\nThe weights are the mean of these %d checkpoints', each with its layers merged into dense "
        "matrices.\nThe mean itself has not been scored. `lm-eval --checkpoint FOLDER --data_path DATA` does that.\n\n"
        "| Checkpoint | Weights hash | Layers | Step | Tokens | Its own perplexity |\n|---|---|---|---|---|---|\n",
        inputs->count);
    bool has_cards = false;
    for (lm_model_source *source = inputs->list; source < inputs->list + inputs->count; source++) {
        LM_TRY(print_input(card, source, err));
        has_cards |= !source->is_checkpoint && lm_path_exists(lm_path_join(source->folder.text, LM_CARD_FILE).text);
    }
    if (has_cards) fputs("\nThe inputs' own model cards have any licence and credit that apply.\n", card);
    return LM_OK;
}

static lm_status print_body(FILE *card, lm_average *inputs, const char *class_name, int64_t values, lm_error *err) {
    const lm_model_source *source = inputs->list;
    const char *folder = source->folder.text;
    lm_path own = lm_path_join(folder, LM_CARD_FILE);
    if (inputs->count == 1 && !source->is_checkpoint && lm_input_may_exist(own.text))
        return print_own_card(card, own.text, err);
    print_model(card, inputs, class_name, values);
    if (inputs->count > 1) return print_average(card, inputs, err);
    if (!source->is_checkpoint || !lm_checkpoint_has_state(folder)) return LM_OK;
    provenance run = {0};
    lm_status status = read_provenance(&run, folder, err);
    if (!status) print_evaluation(card, &run);
    if (!status) print_training(card, &run);
    json_decref(run.state.settings);
    json_decref(run.settings);
    return status;
}

lm_status lm_card_write(const char *folder, lm_average *inputs, const char *class_name, int64_t values, lm_dtype dtype,
                        lm_error *err) {
    lm_path path = lm_path_join(folder, LM_CARD_FILE);
    char *text = NULL;
    size_t bytes = 0;
    FILE *card = open_memstream(&text, &bytes);
    if (!card) return lm_write_failure(path.text, err);
    lm_status status = print_body(card, inputs, class_name, values, err);
    fprintf(card, "%s%s.\n\n", FOOTER, lm_float_dtype_names[dtype]);
    if (fflush(card) == 0) fputs(stamp_of(text, bytes).text, card);
    if (fclose(card) != 0 && !status) status = lm_write_failure(path.text, err);
    if (!status) status = lm_write_file(path.text, text, (int64_t)bytes, err);
    free(text);
    return status;
}
