/* A source is a model on disk: a model_<step> folder, a save_dir's newest whole checkpoint, or a Hugging Face folder.
 */
#pragma once

#include "common/formats/save_dir.h"
#include "common/model/llama.h"
#include "common/runtime/runtime.h"

#define LM_GENERATION_FILE "generation_config.json"

/* Zeroed, it is closed. Once open, it must not move. */
typedef struct {
    lm_path folder;
    bool is_checkpoint;
    bool states_form; /* Otherwise config.linear was read off the tensors. */
    lm_model_config config;
    lm_model model;               /* This has the stored parameters' names and shapes, and no memory. */
    lm_tokenizer_files tokenizer; /* This is absent if the folder has none. */

    lm_weight_files weights; /* These are a Hugging Face folder's. */
    lm_h5 unit_file;         /* This is the file of a checkpoint that was read last. */
    int unit;
} lm_model_source;

static inline lm_readers lm_readers_of(const lm_comm *comm) {
    return (lm_readers){comm, lm_agree, lm_comm_broadcast};
}

/* This collective call finds the folder that holds the model, and verifies it if it is a checkpoint. `needs` is as for
 * lm_save_dir_find, but a checkpoint that `path` itself names may lack the optimizer's files. */
LM_CHECKED lm_status lm_model_source_find(lm_path *folder, const char *path, lm_checkpoint_part needs,
                                          lm_readers readers, lm_error *err);

LM_CHECKED lm_status lm_model_source_open(lm_model_source *source, const char *folder, lm_error *err);
void lm_model_source_close(lm_model_source *source);

/* The hash tells weights apart wherever their folder lies. A Hugging Face folder is read whole for it. */
LM_CHECKED lm_status lm_model_source_hash(uint64_t *hash, lm_model_source *source, lm_error *err);
/* This logs a warning if both tokenizers are known and they differ. */
void lm_model_source_compare_tokenizer(const lm_model_source *source, const lm_tokenizer_files *tokenizer,
                                       const char *data_path);

/* This says whether the source's linear layers are these, in their tensors and in all that the source states. */
bool lm_model_source_has_linear(const lm_model_source *source, const lm_linear_config *linear);
/* This gives lm-train's flags for the source's linear layers. */
lm_path lm_model_source_flags(const lm_model_source *source);

/* These read the tensor of the parameter's name and shape, without gaps between rows, and its buffer. */
LM_CHECKED lm_status lm_model_source_read(lm_model_source *source, float *values, const lm_parameter *p, lm_error *err);
LM_CHECKED lm_status lm_model_source_read_buffer(lm_model_source *source, int32_t *values, const lm_parameter *owner,
                                                 lm_error *err);

/* This refuses linear layers that have no dense equivalent, with `remedy` at the end of the message. */
LM_CHECKED lm_status lm_model_source_check_mergeable(const lm_model_source *source, const char *remedy, lm_error *err);
/* After that check, this reads a parameter of the dense model, and merges a linear layer's parts for it. */
LM_CHECKED lm_status lm_model_source_read_merged(lm_model_source *source, float *dense, const lm_parameter *p,
                                                 lm_error *err);
