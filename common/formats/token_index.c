#include "common/formats/token_index.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/formats/tokenizer_in_index.h"

const lm_h5_format lm_token_index_format = {"lmsuite token index", 2};

lm_token_paths lm_token_paths_of(const char *path) {
    int length = (int)strlen(path);
    if (lm_ends_with(path, ".h5"))
        return (lm_token_paths){lm_path_of("%.*s.bin", length - 3, path), lm_path_of("%s", path)};
    if (lm_ends_with(path, ".bin")) length -= 4;
    return (lm_token_paths){lm_path_of("%s", path), lm_path_of("%.*s.h5", length, path)};
}

lm_status lm_token_index_get(lm_token_index *index, lm_h5 *h5, lm_error *err) {
    int64_t token_bytes;
    LM_TRY(lm_document_table_get(&index->table, h5, err));
    LM_TRY(lm_h5_get_int(h5, "/", "token_bytes", &token_bytes, err));
    if (token_bytes != 2 && token_bytes != 4)
        return lm_refuse(err, "%s: 'token_bytes' is %" PRId64 ", not 2 or 4; copy or make the file again", h5->path,
                         token_bytes);
    index->file = (lm_token_file){.tokens = index->table.tokens, .token_bytes = (int)token_bytes};
    LM_TRY(lm_block_checksums_locate(&index->file.block_checksums_position, h5, LM_TOKEN_BLOCKS_ARRAY,
                                     lm_token_file_blocks(&index->file), err));
    LM_TRY(lm_h5_get_hash(h5, "/", "checksum", &index->file.checksum, err));
    return lm_h5_get_hash(h5, "/", "fingerprint", &index->file.fingerprint, err);
}

lm_status lm_token_index_put(lm_h5 *h5, const lm_token_output *tokens, lm_document_writer *documents,
                             const lm_tokenizer_files *tokenizer, lm_error *err) {
    const lm_token_file *file = &tokens->file;
    LM_TRY(lm_h5_put_int(h5, "/", "token_bytes", file->token_bytes, err));
    LM_TRY(lm_h5_put_hash(h5, "/", "checksum", file->checksum, err));
    LM_TRY(lm_h5_put_hash(h5, "/", "fingerprint", file->fingerprint, err));
    LM_TRY(lm_tokenizer_files_put(tokenizer, h5, err));
    LM_TRY(lm_block_writer_put(tokens->blocks, h5, LM_TOKEN_BLOCKS_ARRAY, err));
    return lm_document_writer_put(documents, h5, err);
}

lm_status lm_token_origin_put(lm_h5 *h5, const lm_token_origin *origin, lm_error *err) {
    LM_TRY(lm_h5_put_int(h5, "/", "input_bytes", origin->input_bytes, err));
    LM_TRY(lm_h5_put_int(h5, "/", "replaced", origin->replaced, err));
    LM_TRY(lm_h5_put_int(h5, "/", "skipped_records", origin->skipped_records, err));
    LM_TRY(lm_h5_put_int(h5, "/", "skipped_bytes", origin->skipped_bytes, err));
    LM_TRY(lm_h5_put_int(h5, "/", "cut_short", origin->cut_short, err));
    LM_TRY(lm_h5_put_hash(h5, "/", "input_checksum", origin->input_checksum, err));
    LM_TRY(lm_h5_put_text(h5, "/", "input_path", origin->input_path.text, err));
    return lm_h5_put_hash(h5, "/", "settings", origin->settings, err);
}

lm_status lm_token_origin_get(lm_token_origin *origin, lm_h5 *h5, lm_error *err) {
    LM_TRY(lm_h5_get_int(h5, "/", "input_bytes", &origin->input_bytes, err));
    LM_TRY(lm_h5_get_int(h5, "/", "replaced", &origin->replaced, err));
    LM_TRY(lm_h5_get_int(h5, "/", "skipped_records", &origin->skipped_records, err));
    LM_TRY(lm_h5_get_int(h5, "/", "skipped_bytes", &origin->skipped_bytes, err));
    LM_TRY(lm_h5_get_int(h5, "/", "cut_short", &origin->cut_short, err));
    LM_TRY(lm_h5_get_hash(h5, "/", "input_checksum", &origin->input_checksum, err));
    char *input_path = NULL;
    if (h5->version > 1) LM_TRY(lm_h5_get_text(h5, "/", "input_path", &input_path, err));
    origin->input_path = lm_path_of("%s", input_path ? input_path : "");
    free(input_path);
    return lm_h5_get_hash(h5, "/", "settings", &origin->settings, err);
}
