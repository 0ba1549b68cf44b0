/* write_token_file NAME.bin 2|4 [END_TOKEN] < TEXT: a document for each line, in the byte tokenizer's ids. */
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/byte_tokenizer.h"
#include "common/formats/token_writer.h"

static lm_status add_lines(lm_token_writer *writer, int32_t end_id, lm_error *err) {
    int32_t *ids = NULL;
    int64_t count = 0, capacity = 0;
    lm_status status = LM_OK;
    for (int byte; !status && (byte = getchar()) != EOF;) {
        ids = lm_grow(ids, &capacity, count + 1, sizeof *ids);
        ids[count++] = byte == '\n' ? end_id : byte;
        if (byte != '\n') continue;
        status = lm_token_writer_add(writer, ids, count, count - 1, err);
        count = 0;
    }
    free(ids);
    return status;
}

int main(int argc, char **argv) {
    lm_error err;
    if (argc < 3) return lm_report(lm_refuse(&err, "usage: write_token_file NAME.bin 2|4 [END_TOKEN] < TEXT"), &err);
    lm_tokenizer_files tokenizer = {0};
    lm_token_writer *writer = NULL;
    lm_status status = lm_tokenizer_files_load(&tokenizer, LM_BYTE_TOKENIZER, argv[3], &err);
    if (!status) status = lm_token_writer_open(&writer, argv[1], argv[2][0] == '4' ? 4 : 2, &tokenizer, &err);
    if (!status) status = add_lines(writer, tokenizer.special[LM_TOKEN_EOS].id, &err);
    if (!status) status = lm_token_writer_publish(writer, NULL, &err);
    lm_token_writer_close(writer);
    lm_tokenizer_files_free(&tokenizer);
    return lm_report(status, &err);
}
