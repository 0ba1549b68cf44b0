#include "tokenize/ownership.h"

#include <stdlib.h>
#include <sys/xattr.h>

#include "common/formats/file_hash.h"

static const char ATTRIBUTE[] = "user.lmsuite.input";

/* False if either cannot be read. */
static bool contents_differ(const char *a, const char *b) {
    lm_input first = {0}, second = {0};
    lm_error ignored;
    uint64_t sums[2];
    bool differ = !lm_input_open(&first, a, &ignored) && !lm_input_open(&second, b, &ignored) &&
                  (first.bytes != second.bytes ||
                   (!lm_file_checksum(&sums[0], &first, 0, first.bytes, &ignored) &&
                    !lm_file_checksum(&sums[1], &second, 0, second.bytes, &ignored) && sums[0] != sums[1]));
    lm_input_close(&first);
    lm_input_close(&second);
    return differ;
}

lm_status lm_check_ownership(const lm_planned_file *file, lm_error *err) {
    const char *input = file->input->path;
    lm_path owner = {0};
    if (file->input->bytes < 0 || getxattr(file->bin, ATTRIBUTE, owner.text, sizeof owner.text - 1) <= 0) return LM_OK;
    if (lm_same_file(owner.text, input) || !contents_differ(owner.text, input)) return LM_OK;
    return lm_refuse(err,
                     "%s: was made from %s, and %s would overwrite it; give both in one command, or choose another "
                     "--output, or give --force",
                     file->bin, owner.text, input);
}

void lm_claim_ownership(const lm_planned_file *file) {
    char *owner = file->input->bytes < 0 ? NULL : realpath(file->input->path, NULL);
    if (owner) setxattr(file->bin, ATTRIBUTE, owner, strlen(owner), 0);
    free(owner);
}
