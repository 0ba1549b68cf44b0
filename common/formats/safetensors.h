/* A safetensors file has a 64-bit length, a JSON header of that length (at most 100 MB), and the tensors' bytes. */
#pragma once

#include "common/base/json.h"
#include "common/base/output.h"
#include "kernels/dtype.h"

typedef struct {
    const char *name;
    int ndim; /* 1 or 2 */
    int64_t dims[2];
} lm_safetensor;

/* A zeroed file is closed. */
typedef struct {
    lm_input file;
    json_t *header; /* It maps a name to its entry. */
    json_t *mark;   /* This is the `lmsuite` of the metadata, or NULL. */
    int64_t data_start;
} lm_safetensors;

LM_CHECKED lm_status lm_safetensors_open(lm_safetensors *in, const char *path, lm_error *err);
/* This reads F32, BF16 or F16 as fp32. It refuses another shape. */
LM_CHECKED lm_status lm_safetensors_read(const lm_safetensors *in, float *values, lm_safetensor tensor, lm_error *err);
/* This refuses what lm_safetensors_read would refuse, without reading the values. */
LM_CHECKED lm_status lm_safetensors_check(const lm_safetensors *in, lm_safetensor tensor, lm_error *err);
/* This reads an I64 tensor, and refuses any other type. */
LM_CHECKED lm_status lm_safetensors_read_integers(const lm_safetensors *in, int64_t *values, lm_safetensor tensor,
                                                  lm_error *err);
/* This returns the first dimension of a tensor, unchecked, or 0 if there is none. */
int64_t lm_safetensors_first_dim(const lm_safetensors *in, const char *name);
/* This returns BF16 or F16 if the tensor is stored so, and otherwise F32. */
lm_dtype lm_safetensors_narrow_type(const lm_safetensors *in, const char *name);
void lm_safetensors_close(lm_safetensors *in);

/* This writes the header for tensors of one type. Each tensor is then appended, in this order. `mark` may be NULL. */
LM_CHECKED lm_status lm_safetensors_begin(lm_output *out, const lm_safetensor *tensors, int64_t count, lm_dtype dtype,
                                          const char *mark, lm_error *err);
/* This refuses a value that is not finite in `dtype`. */
LM_CHECKED lm_status lm_safetensors_append(lm_output *out, const float *values, lm_safetensor tensor, lm_dtype dtype,
                                           lm_error *err);
