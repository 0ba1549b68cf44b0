/* numpy.save writes a .npy file, in which build-nanogpt and others keep their tokens:
 *   6 bytes    "\x93NUMPY"
 *   2 bytes    the major and the minor version
 *   uint16     the length of the text, which is a uint32 from version 2 on
 *   text       a Python dict, such as {'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }
 *   the array's elements */
#pragma once

#include "common/base/files.h"
#include "common/formats/stored_tokens.h"

/* This goes by the first bytes, since Dolma's .npy files have no header. */
bool lm_numpy_is_array(const char *path);

typedef struct {
    lm_integer_type type;
    int64_t offset; /* The tokens start at this byte, and fill the rest of the file. */
    int64_t tokens;
} lm_numpy_array;

/* This refuses all but a whole, one-dimensional array of little-endian integers, whose text has at most 4 KiB. */
LM_CHECKED lm_status lm_numpy_read_header(lm_numpy_array *array, const lm_input *in, lm_error *err);
