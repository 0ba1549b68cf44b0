#include "shard/scratch.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/base/memory.h"

lm_status lm_scratch_open(lm_scratch *scratch, const char *beside, lm_error *err) {
    *scratch = (lm_scratch){0};
    /* NFS and Lustre have no O_TMPFILE. */
    lm_path name = lm_temporary_path(beside);
    int descriptor = open(name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) return lm_write_failure(beside, err);
    scratch->out = (lm_output){.path = lm_format("%s", name.text), .descriptor = descriptor};
    scratch->in = (lm_input){scratch->out.path, descriptor};
    return unlink(name.text) == 0 ? LM_OK : lm_write_failure(name.text, err);
}

void lm_scratch_close(lm_scratch *scratch) {
    lm_output_close(&scratch->out);
    *scratch = (lm_scratch){0};
}
