/* A model on disk: a model_<step> folder, a save_dir (its newest whole checkpoint) or a Hugging Face folder. */
#pragma once

#include "common/formats/save_dir.h"
#include "common/formats/weight_files.h"
#include "common/model/parameters.h"
#include "common/runtime/runtime.h"

#define LM_GENERATION_FILE "generation_config.json"

/* Zeroed means closed. */
typedef struct {
    lm_path folder;
    bool is_checkpoint;
    lm_model_config config;       /* layers that it does not state are read off the tensors, with NaN for the scale */
    lm_parameters parameters;     /* as stored */
    lm_tokenizer_files tokenizer; /* absent if the folder has none */

    lm_weight_files weights; /* of a Hugging Face folder */
    lm_h5 unit_file;         /* of a checkpoint: the one read last */
    int unit;
} lm_model_source;

static inline lm_readers lm_readers_of(const lm_comm *comm) {
    return (lm_readers){comm, lm_agree, lm_comm_broadcast};
}

/* Collective. The folder that holds the model, verified if it is a checkpoint. `needs` is as for lm_save_dir_find, but
 * a checkpoint that `path` itself names may lack the optimizer's files. */
LM_CHECKED lm_status lm_model_source_find(lm_path *folder, const char *path, lm_checkpoint_part needs,
                                          lm_readers readers, lm_error *err);

/* Takes the folder that was found. */
LM_CHECKED lm_status lm_model_source_open(lm_model_source *source, const char *folder, lm_error *err);
void lm_model_source_close(lm_model_source *source);

/* The hash tells weights apart wherever their folder lies. A Hugging Face folder is read whole for it. */
LM_CHECKED lm_status lm_model_source_hash(uint64_t *hash, lm_model_source *source, lm_error *err);

/* Whether its tensors are those of these layers, in form, shapes and (where it states one) fp32 scale. */
bool lm_model_source_has_layers(const lm_model_source *source, const lm_linear_config *layers);

/* The tensor of the parameter's name and shape, without gaps between rows. */
LM_CHECKED lm_status lm_model_source_read(lm_model_source *source, float *values, const lm_parameter *parameter,
                                          lm_error *err);
/* The same for a parameter of the dense model: a projection's parts are merged, W + scale B A + S. */
LM_CHECKED lm_status lm_model_source_read_merged(lm_model_source *source, float *values, const lm_parameter *parameter,
                                                 lm_error *err);
/* Where the sparse values lie. Refuses places that do not rise or are out of range. */
LM_CHECKED lm_status lm_model_source_read_support(lm_model_source *source, int32_t *places, const lm_parameter *values,
                                                  lm_error *err);

lm_safetensor lm_parameter_safetensor(const lm_parameter *parameter);

/* Logs a warning if both tokenizers are known and they differ. */
void lm_model_source_compare_tokenizer(const lm_model_source *source, const lm_tokenizer_files *tokenizer,
                                       const char *data_path);
