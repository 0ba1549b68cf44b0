#include "train/run/data.h"

#include <string.h>

#include "common/base/log.h"
#include "common/data/corpus.h"
#include "common/foreign/advice.h"
#include "common/formats/run_record.h"

/* This returns a path that gives the run's tokenizer, or NULL. */
static const char *known_tokenizer(const lm_train_data *data, const lm_train_options *o, const lm_start *start) {
    if (data->corpus.tokenizer.json) return data->corpus.listing.index_path;
    if (o->tokenizer_path) return o->tokenizer_path;
    return start->source.tokenizer.json ? start->source.folder.text : NULL;
}

lm_status lm_data_open_corpus(lm_train_data *data, const lm_train_options *o, const lm_start *start, lm_error *err) {
    lm_status status = lm_corpus_open(&data->corpus, o->data_path, err);
    return lm_advise_conversion(status, o->data_path, (lm_data_use){.tokenizer = known_tokenizer(data, o, start)}, err);
}

static lm_status refuse_named_tokenizer(const char *path, const char *other_path, lm_error *err) {
    return lm_refuse(err, "%s: its tokenizer is not that of %s; leave out --tokenizer_path, since that has its own",
                     path, other_path);
}

/* The index keeps the very tokenizer that made the data, whatever has become of its folder. */
static lm_status refuse_other_tokenizer(const lm_corpus *corpus, const lm_corpus *other, const lm_train_options *o,
                                        lm_error *err) {
    const char *tokenizer = other->tokenizer.json ? other->listing.index_path : o->tokenizer_path;
    return lm_refuse(err, "%s: its tokenizer is not that of %s; make it again with --tokenizer %s", corpus->path,
                     other->path, lm_shell_path(tokenizer).text);
}

/* The ids and the end of documents are the data's. The chat template and other settings are those of --tokenizer_path,
 * then of the first weights, then of the data. */
static lm_status combine_tokenizers(lm_train_data *data, const lm_train_options *o, const lm_start *start,
                                    const lm_tokenizer_files *named, lm_error *err) {
    const lm_tokenizer_files *own = &data->corpus.tokenizer, *inherited = &start->source.tokenizer;
    bool resumes = start->kind == LM_START_RESUMED && inherited->json;
    if (!lm_tokenizer_describes(named, own)) return refuse_named_tokenizer(o->tokenizer_path, o->data_path, err);
    if (resumes && !lm_tokenizer_describes(named, inherited))
        return refuse_named_tokenizer(o->tokenizer_path, start->source.folder.text, err);
    data->tokenizer = inherited;
    if (!own->json && !named->json) return LM_OK;

    lm_tokenizer_files *combined = &data->combined_tokenizer;
    lm_tokenizer_files_copy(combined, own->json ? own : resumes ? inherited : named);
    if (lm_tokenizer_describes(inherited, combined)) lm_tokenizer_files_overlay(combined, inherited);
    lm_tokenizer_files_overlay(combined, named);
    data->tokenizer = combined;
    return LM_OK;
}

lm_status lm_data_choose_tokenizer(lm_train_data *data, const lm_train_options *o, const lm_start *start,
                                   lm_error *err) {
    lm_tokenizer_files named = {0};
    bool is_in_checkpoint =
        start->source.tokenizer.json && lm_start_repeats_hub_name(start, "tokenizer_path", o->tokenizer_path);
    if (o->tokenizer_path && !is_in_checkpoint) LM_TRY(lm_tokenizer_files_load(&named, o->tokenizer_path, NULL, err));
    lm_status status = combine_tokenizers(data, o, start, &named, err);
    lm_tokenizer_files_free(&named);
    return status;
}

/* This resolves o->layout, and returns whether an option or the resumed run named it. */
static bool choose_layout(const lm_corpus *corpus, lm_train_options *o, const lm_start *start) {
    lm_layout resumed = LM_LAYOUT_DEFAULT;
    if (start->kind == LM_START_RESUMED && lm_start_has_same_data(start, corpus))
        resumed = lm_layout_named(json_string_value(json_object_get(start->saved.settings, "layout")));
    /* The stock recipes pad as their papers did, but one run of tokens has no documents to pad. */
    if (o->layout == LM_LAYOUT_PAD && resumed != LM_LAYOUT_PAD && !lm_corpus_is_divided(corpus) &&
        lm_command_source(&o->command, "layout") == LM_FROM_RECIPE && lm_recipe_stock_name(&o->recipe).text[0])
        o->layout = LM_LAYOUT_STREAM;
    if (o->layout == LM_LAYOUT_DEFAULT) o->layout = resumed;
    bool is_named = o->layout != LM_LAYOUT_DEFAULT;
    o->layout = lm_layout_resolve(o->layout, corpus);
    return is_named;
}

/* Padding that loses most of a corpus is refused, unless that layout was named. */
static lm_status measure_coverage(lm_coverage *coverage, lm_corpus *corpus, const lm_train_options *o,
                                  bool layout_is_named, lm_error *err) {
    if (!corpus->path) return LM_OK;
    LM_TRY(lm_coverage_measure(coverage, corpus, o->layout, o->max_length, err));
    if (layout_is_named || corpus->documents == 0 || !lm_loses_most_tokens(o->layout, *coverage)) return LM_OK;
    return lm_refuse_padding(corpus, *coverage, o->max_length, "", err);
}

static lm_status measure_all_coverage(lm_train_data *data, const lm_train_options *o, bool layout_is_named,
                                      lm_error *err) {
    LM_TRY(measure_coverage(&data->coverage, &data->corpus, o, layout_is_named, err));
    for (int i = 0; i < o->validation.count; i++)
        LM_TRY(measure_coverage(&data->validation_coverage[i], &data->validation[i].corpus, o, layout_is_named, err));
    return LM_OK;
}

void lm_data_log_coverage(const lm_train_data *data, lm_layout layout) {
    lm_path cutting = lm_path_of("the %s layout", lm_layout_names[layout]);
    lm_coverage_log(&data->corpus, data->coverage, cutting.text, (lm_token_limit){0});
    for (int i = 0; i < LM_MAX_VAL_SETS; i++) {
        const lm_scoring_data *set = &data->validation[i];
        lm_token_limit limit = {set->sequences < set->loader.sequences ? "--eval_max_tokens" : NULL, set->targets};
        if (set->corpus.path) lm_coverage_log(&set->corpus, data->validation_coverage[i], cutting.text, limit);
    }
}

/* A run that already scores itself on this data keeps doing so, as one from before this check must. Without its
 * settings nothing shows that the data is new to it. */
static bool began_with_both(const lm_corpus *training, const lm_corpus *validation, const lm_start *start) {
    if (start->kind != LM_START_RESUMED || !lm_start_has_same_data(start, training)) return false;
    return !start->last_settings || lm_run_record_validates_on(start->last_settings, validation->hash);
}

static lm_status check_held_out(lm_train_data *data, const lm_train_options *o, const lm_start *start, int index,
                                lm_error *err) {
    lm_corpus *validation = &data->validation[index].corpus;
    lm_overlap overlap;
    LM_TRY(lm_find_overlap(&overlap, &data->corpus, validation, err));
    if (overlap == LM_NO_OVERLAP) return LM_OK;
    const char *relation = overlap == LM_SAME_DOCUMENTS ? "is the same data as" : "shares a source file with";
    lm_path typed = lm_val_sets_text(&o->validation.list[index]);
    if (!began_with_both(&data->corpus, validation, start))
        return lm_refuse(err,
                         "--val_data_path %s: %s --data_path %s, so the model would be scored on what it trains on; "
                         "make both in one lm-shard command with --val_output, or give --allow_val_overlap",
                         typed.text, relation, o->data_path);
    lm_log("warning: --val_data_path %s %s --data_path %s, so its loss is too low", typed.text, relation, o->data_path);
    return LM_OK;
}

/* Beside a bare .bin, the sets' own tokenizers are all that can be compared. */
static lm_status check_validation_tokenizer(const lm_train_data *data, const lm_train_options *o, int index,
                                            lm_error *err) {
    const lm_tokenizer_files *own = data->corpus.tokenizer.json ? &data->corpus.tokenizer : &data->combined_tokenizer;
    const lm_corpus *validation = &data->validation[index].corpus;
    if (lm_tokenizers_differ(&validation->tokenizer, own))
        return refuse_other_tokenizer(validation, &data->corpus, o, err);
    for (int i = 0; i < index; i++)
        if (lm_tokenizers_differ(&validation->tokenizer, &data->validation[i].corpus.tokenizer))
            return refuse_other_tokenizer(validation, &data->validation[i].corpus, o, err);
    return LM_OK;
}

/* What reads as NAME=PATH may have been meant as one path, so a refusal shows how it was read. */
static lm_status open_validation(lm_train_data *data, const lm_train_options *o, const lm_start *start, int index,
                                 lm_loader_spec spec, lm_error *err) {
    const lm_val_set *set = &o->validation.list[index];
    lm_status status = lm_scoring_data_open(&data->validation[index], set->path, spec, o->eval_max_tokens, err);
    if (!data->validation[index].corpus.path)
        status = lm_advise_conversion(status, set->path, (lm_data_use){true, known_tokenizer(data, o, start)}, err);
    /* Another tokenizer is the cause of ids beyond the vocabulary, so it is reported first. */
    LM_TRY(check_validation_tokenizer(data, o, index, err));
    if (status && set->name[0]) lm_error_set(err, "the validation set %s=%s: %s", set->name, set->path, err->message);
    LM_TRY(status);
    return spec.rank == 0 && !o->allow_val_overlap ? check_held_out(data, o, start, index, err) : LM_OK;
}

lm_status lm_data_open_loaders(lm_train_data *data, lm_train_options *o, const lm_start *start, const lm_comm *comm,
                               int64_t vocab_size, lm_error *err) {
    bool is_named = choose_layout(&data->corpus, o, start);
    lm_loader_spec spec = {.layout = o->layout,
                           .max_length = o->max_length,
                           .shuffle = o->shuffle,
                           .seed = (uint64_t)o->seed,
                           .vocab_size = vocab_size,
                           .capacity = lm_min(o->batch_size, lm_ceil_div(o->total_batch_size, comm->world_size)) *
                                       o->max_length,
                           .max_sequences = o->total_batch_size,
                           .rank = comm->rank,
                           .world_size = comm->world_size};
    LM_TRY(lm_loader_open(&data->loader, &data->corpus, spec, err));
    for (int i = 0; i < o->validation.count; i++)
        LM_TRY(open_validation(data, o, start, i, spec, err));
    return measure_all_coverage(data, o, is_named, err);
}

/* A plan is often made before its data, so it warns only of data that a command can convert. */
static bool open_for_preview(lm_corpus *corpus, const char *path, lm_data_use use) {
    lm_error failure;
    lm_status status = lm_corpus_open(corpus, path, &failure);
    if (!status) return true;
    lm_error advice = failure;
    if (lm_advise_conversion(status, path, use, &advice) && strcmp(advice.message, failure.message) != 0)
        lm_log("warning: %s", advice.message);
    return false;
}

lm_status lm_data_preview(lm_train_data *data, lm_train_options *o, const lm_start *start, lm_error *err) {
    lm_data_use use = {.tokenizer = known_tokenizer(data, o, start)};
    if (!o->data_path || (!data->corpus.path && !open_for_preview(&data->corpus, o->data_path, use))) return LM_OK;
    use = (lm_data_use){true, known_tokenizer(data, o, start)};
    for (int i = 0; i < o->validation.count; i++)
        open_for_preview(&data->validation[i].corpus, o->validation.list[i].path, use);
    LM_TRY(measure_all_coverage(data, o, choose_layout(&data->corpus, o, start), err));
    lm_data_log_coverage(data, o->layout);
    return LM_OK;
}

lm_status lm_data_try_batch(lm_train_data *data, int64_t first_sequence, int64_t sequences, lm_error *err) {
    lm_global_batch global;
    lm_batch batch;
    LM_TRY(lm_loader_select(&data->loader, &global, first_sequence, sequences, err));
    for (int64_t index = 0; index < global.micro_batches; index++)
        LM_TRY(lm_loader_read(&data->loader, &batch, index, err));
    return LM_OK;
}

void lm_data_close(lm_train_data *data) {
    lm_tokenizer_files_free(&data->combined_tokenizer);
    for (int i = 0; i < LM_MAX_VAL_SETS; i++)
        lm_scoring_data_close(&data->validation[i]);
    lm_loader_close(&data->loader);
    lm_corpus_close(&data->corpus);
}
