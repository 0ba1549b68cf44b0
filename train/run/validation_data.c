#include "train/run/validation_data.h"

#include "common/base/log.h"
#include "common/data/overlap.h"
#include "common/formats/run_record.h"
#include "train/run/settings.h"
#include "train/run/tokenizer_choice.h"

/* A run that already scores itself on this data keeps doing so, as one from before this check must. Without its
 * settings nothing shows that the data is new to it. */
static lm_status began_with_both(bool *began, const lm_run *run, lm_error *err) {
    *began = false;
    if (run->start != LM_START_RESUMED || !lm_settings_same_data(run, run->saved.settings)) return LM_OK;
    json_t *earlier;
    LM_TRY(lm_settings_load_earlier(&earlier, run, err));
    json_t *hash = lm_json_hash(run->validation.corpus.hash);
    *began = !earlier || json_equal(json_object_get(earlier, LM_VAL_DATA_HASH_KEY), hash);
    json_decref(hash);
    json_decref(earlier);
    return LM_OK;
}

static lm_status check_held_out(lm_run *run, lm_error *err) {
    const lm_train_options *o = &run->options;
    lm_overlap overlap;
    bool began;
    LM_TRY(lm_find_overlap(&overlap, &run->corpus, &run->validation.corpus, err));
    if (overlap == LM_NO_OVERLAP) return LM_OK;
    LM_TRY(began_with_both(&began, run, err));
    const char *relation = overlap == LM_SAME_DOCUMENTS ? "is the same data as" : "shares a source file with";
    if (!began)
        return lm_refuse(err,
                         "--val_data_path %s: %s --data_path %s, so the model would be scored on what it trains on; "
                         "make both in one lm-shard command with --val_output, or give --allow_val_overlap",
                         o->val_data_path, relation, o->data_path);
    lm_log("warning: --val_data_path %s %s --data_path %s, so its loss is too low", o->val_data_path, relation,
           o->data_path);
    return LM_OK;
}

lm_status lm_run_open_validation_data(lm_run *run, lm_loader_spec spec, lm_error *err) {
    const lm_train_options *o = &run->options;
    LM_TRY(lm_scoring_data_open(&run->validation, o->val_data_path, spec, o->eval_max_tokens, err));
    const lm_tokenizer_files *data_tokenizer =
        run->corpus.tokenizer.json ? &run->corpus.tokenizer : &run->named_tokenizer;
    LM_TRY(lm_check_same_tokenizer(&run->validation.corpus.tokenizer, o->val_data_path, data_tokenizer, o->data_path,
                                   err));
    return run->comm->rank == 0 && !o->allow_val_overlap ? check_held_out(run, err) : LM_OK;
}
