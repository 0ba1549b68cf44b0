/* This module presents the weights of a Hugging Face folder as one set of tensors: model.safetensors, or else the parts
 * that model.safetensors.index.json lists. One part is open at a time. */
#pragma once

#include "common/formats/safetensors.h"

#define LM_WEIGHTS_FILE "model.safetensors"
#define LM_WEIGHTS_INDEX "model.safetensors.index.json"

enum { LM_MAX_STORED_TENSORS = 1 << 16, LM_MAX_STORED_NAME = 200 };

/* A zeroed value is closed. */
typedef struct {
    lm_path path;         /* This is the path of the one file, or of the index. */
    json_t *tensors;      /* It maps a usual name to {"part": file name, "name": as stored, "first_dim": unchecked}. */
    lm_dtype narrow_type; /* This is the 16-bit type that every tensor has, or else fp32. */
    lm_safetensors part;
} lm_weight_files;

bool lm_weight_files_exist(const char *folder);

/* Tensors are asked for by LlamaForCausalLM's names. They may be stored under Argonne's, or inside the wrappers that
 * trainers put around a model. */
LM_CHECKED lm_status lm_weight_files_open(lm_weight_files *files, const char *folder, lm_error *err);
void lm_weight_files_close(lm_weight_files *files);

/* The hash is the sum of the parts' checksums, so their names and their order do not change it. */
LM_CHECKED lm_status lm_weight_files_hash(uint64_t *hash, lm_weight_files *files, lm_error *err);

/* This returns the name under which the tensor is stored, or NULL if there is no such tensor. */
const char *lm_weight_files_stored_name(const lm_weight_files *files, const char *name);
/* This returns the tensor's first dimension, unchecked, or 0 if there is no such tensor. */
int64_t lm_weight_files_first_dim(const lm_weight_files *files, const char *name);

/* These three act as their namesakes in safetensors.h do, on the part that has the tensor. */
LM_CHECKED lm_status lm_weight_files_check(lm_weight_files *files, lm_safetensor tensor, lm_error *err);
LM_CHECKED lm_status lm_weight_files_read(lm_weight_files *files, float *values, lm_safetensor tensor, lm_error *err);
LM_CHECKED lm_status lm_weight_files_read_integers(lm_weight_files *files, int64_t *values, lm_safetensor tensor,
                                                   lm_error *err);
