/* Gives each input a name of its own in the output folder, whatever their order and however their paths are spelt.
 *   x.json.gz                          x
 *   en/x.json inside a given folder    en-x
 *   a/x.json and b/x.json              a-x and b-x, with as many folders as it takes
 *   x.json and x.txt                   x.json and x.txt */
#pragma once

#include "common/documents/inputs.h"

/* Sets names[i], without ".bin", for each input. The caller frees them in any case. */
LM_CHECKED lm_status lm_name_outputs(char **names, const lm_inputs *inputs, const char *stdin_name, lm_error *err);
