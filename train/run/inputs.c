#include "train/run/inputs.h"

#include "train/run/start.h"

static lm_status check_same_tokenizer(const lm_tokenizer_files *a, const char *a_path, const lm_tokenizer_files *b,
                                      const char *b_path, lm_error *err) {
    if (!lm_tokenizers_differ(a, b)) return LM_OK;
    return lm_refuse(err, "%s: its tokenizer is not that of %s; use one tokenizer for both", a_path, b_path);
}

static lm_status choose_tokenizer(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    const lm_tokenizer_files *own = &run->corpus.tokenizer, *named = &run->named_tokenizer;
    if (o->tokenizer_path) LM_TRY(lm_tokenizer_files_load(&run->named_tokenizer, o->tokenizer_path, NULL, err));
    LM_TRY(check_same_tokenizer(named, o->tokenizer_path, own, o->data_path, err));
    if (run->start == LM_START_RESUMED)
        LM_TRY(check_same_tokenizer(named, o->tokenizer_path, &run->source.tokenizer, run->source.folder.text, err));
    run->tokenizer = own->json && !named->settings ? own : named->json ? named : &run->source.tokenizer;
    /* Of equal tokenizers, one from a folder may have a chat template, which the data's lacks. */
    const lm_tokenizer_files *inherited = &run->source.tokenizer;
    if (named->settings && !lm_tokenizers_differ(inherited, named))
        lm_tokenizer_files_add_settings(&run->named_tokenizer, inherited);
    if (inherited->settings && !run->tokenizer->settings && !lm_tokenizers_differ(inherited, run->tokenizer))
        run->tokenizer = inherited;
    return LM_OK;
}

lm_status lm_run_choose_model(lm_run *run, lm_model_config *config, lm_error *err) {
    LM_TRY(choose_tokenizer(run, err));
    return lm_start_choose_config(config, run, err);
}

lm_status lm_run_open_data(lm_run *run, int64_t vocab_size, lm_error *err) {
    lm_train_options *o = &run->options;
    lm_loader_spec spec = {.layout = o->layout,
                           .max_length = o->max_length,
                           .shuffle = o->shuffle,
                           .seed = (uint64_t)o->seed,
                           .vocab_size = vocab_size,
                           .capacity = lm_min(o->batch_size, lm_ceil_div(o->total_batch_size, run->ranks->count)) *
                                       o->max_length,
                           .max_rows = o->total_batch_size,
                           .rank = run->ranks->rank,
                           .ranks = run->ranks->count};
    LM_TRY(lm_loader_open(&run->loader, &run->corpus, spec, err));
    o->layout = spec.layout = run->loader.spec.layout;
    if (!o->val_data_path) return LM_OK;
    LM_TRY(lm_scoring_data_open(&run->validation, o->val_data_path, spec, o->eval_max_tokens, err));
    const lm_tokenizer_files *data_tokenizer =
        run->corpus.tokenizer.json ? &run->corpus.tokenizer : &run->named_tokenizer;
    return check_same_tokenizer(&run->validation.corpus.tokenizer, o->val_data_path, data_tokenizer, o->data_path, err);
}

lm_status lm_run_try_first_batch(lm_run *run, lm_error *err) {
    lm_global_batch global;
    lm_batch batch;
    LM_TRY(lm_loader_select(&run->loader, &global, run->counts.rows_seen, run->options.total_batch_size, err));
    for (int64_t index = 0; index < global.micro_batches; index++)
        LM_TRY(lm_loader_read(&run->loader, &batch, index, err));
    return LM_OK;
}
