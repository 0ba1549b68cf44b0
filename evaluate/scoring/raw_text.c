#include "evaluate/scoring/raw_text.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "common/documents/source.h"
#include "common/formats/megatron_index.h"

/* A path that names nothing counts as token data, which needs no tokenizer to say so. */
static bool file_is_raw_text(const char *path) {
    struct stat file;
    if (lm_ends_with(path, ".bin") || lm_ends_with(path, ".h5") || stat(path, &file) != 0) return false;
    if (!S_ISREG(file.st_mode)) return true;
    return !lm_has_token_header(path) && !lm_megatron_is_index(path);
}

bool lm_is_raw_text(const char *path) {
    glob_t matches;
    if (strcmp(path, "-") == 0) return true;
    if (!lm_match_pattern(&matches, path)) return file_is_raw_text(path);
    bool is_text = file_is_raw_text(matches.gl_pathv[0]);
    globfree(&matches);
    return is_text;
}

typedef struct {
    const lm_eval_spec *spec;
    lm_encoder *encoder;
    int32_t end_id;
    lm_ids ids;
    lm_documents_in_memory in_memory;
    int64_t capacities[LM_OFFSET_KINDS];
    int64_t targets;         /* Any spec finds this many in the documents, if it has whole sequences. */
    int64_t spare_documents; /* This many were read after there were enough targets. */
} collection;

static void add_offsets(collection *c, int64_t entry, int64_t tokens, int64_t text_bytes) {
    for (int kind = 0; kind < LM_OFFSET_KINDS; kind++) {
        int64_t *offsets = lm_grow(c->in_memory.offsets[kind], &c->capacities[kind], entry + 1, sizeof *offsets);
        offsets[entry] = entry == 0 ? 0 : offsets[entry - 1] + (kind == LM_TOKEN_OFFSETS ? tokens : text_bytes);
        c->in_memory.offsets[kind] = offsets;
    }
}

static lm_status add_document(void *context, lm_span text, lm_error *err) {
    collection *c = context;
    const lm_eval_spec *spec = c->spec;
    int64_t first = c->ids.count;
    LM_TRY(lm_encode_document(&c->ids, c->encoder, text, c->end_id, err));
    int64_t tokens = c->ids.count - first;
    add_offsets(c, ++c->in_memory.documents, tokens, text.bytes);

    bool cuts_documents_short = !spec->stride && spec->layout != LM_LAYOUT_PACK && spec->layout != LM_LAYOUT_STREAM;
    c->targets += (cuts_documents_short ? lm_min(tokens, spec->max_length) : tokens) - 1;
    /* A last sequence may take max_length more, and the papers' loop a batch more. */
    if (c->targets - spec->max_length < spec->max_tokens) return LM_OK;
    return c->spare_documents++ < spec->legacy_rows ? LM_OK : LM_STOPPED;
}

static lm_status collect(collection *c, const char *path, const lm_reading *reading, const lm_loading *loading,
                         lm_error *err) {
    glob_t matches;
    bool is_pattern = lm_match_pattern(&matches, path);
    c->encoder = lm_encoder_new(loading->tokenizer, LM_SPECIALS_PARSED);
    add_offsets(c, 0, 0, 0);
    lm_status status = lm_read_documents(is_pattern ? (const char *const *)matches.gl_pathv : &path,
                                         is_pattern ? (int)matches.gl_pathc : 1, reading, add_document, c, err);
    lm_encoder_free(c->encoder);
    if (is_pattern) globfree(&matches);
    return status;
}

lm_status lm_raw_text_read(lm_corpus *corpus, const char *path, const lm_reading *reading, const lm_eval_spec *spec,
                           const lm_loading *loading, lm_error *err) {
    const lm_comm *comm = loading->device.comm;
    collection c = {spec, .end_id = loading->tokenizer_files.special[LM_TOKEN_EOS].id};
    if (c.end_id < 0)
        return lm_refuse(err, "%s: the tokenizer names no token to end a document with; name one with --eos_token",
                         lm_source_name(path));
    lm_watchdog_enter("the reading of text", -1);
    lm_watchdog_allow_slow_work();
    lm_status status = lm_agree(comm, comm->rank == 0 ? collect(&c, path, reading, loading, err) : LM_OK, err);
    if (status) {
        free(c.ids.data);
        for (int kind = 0; kind < LM_OFFSET_KINDS; kind++)
            free(c.in_memory.offsets[kind]);
        return status;
    }
    lm_comm_broadcast(comm, &c.in_memory.documents, sizeof c.in_memory.documents, 0);
    for (int kind = 0; kind < LM_OFFSET_KINDS; kind++)
        c.in_memory.offsets[kind] =
            lm_broadcast_array(comm, c.in_memory.offsets[kind], c.in_memory.documents + 1, sizeof(int64_t));
    c.in_memory.ids = lm_broadcast_array(comm, c.ids.data, c.in_memory.offsets[LM_TOKEN_OFFSETS][c.in_memory.documents],
                                         sizeof(int32_t));
    bool has_stopped = c.spare_documents > spec->legacy_rows;
    lm_path name = lm_path_of("%s%s", has_stopped ? "the start of " : "", lm_source_name(path));
    lm_corpus_of_memory(corpus, name.text, c.in_memory, &loading->tokenizer_files);
    return LM_OK;
}
