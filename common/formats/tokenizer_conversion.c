#include "common/formats/tokenizer_conversion.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "common/base/spelling.h"
#include "common/formats/sentencepiece_model.h"
#include "common/formats/tokenizer_json.h"

static const char VOCAB_FILE[] = "vocab.json", MERGES_FILE[] = "merges.txt", T5_FILE[] = "spiece.model";

enum { MAX_MERGES = (1 << 22) - 1, T5_UNKNOWN_ID = 2 };

typedef struct {
    const char *path;
    lm_tokenizer_folder *folder;
    const lm_tokenizer_class *known; /* It is NULL for TokenizersBackend, which has no steps of its own. */
    json_t *root;
    json_t *config; /* This is a copy of tokenizer_config.json, which the conversion completes. */
} conversion;

lm_path lm_tokenizer_file_in(const char *folder) {
    static const char *const names[] = {LM_TOKENIZER_FILE, "tokenizer.model", T5_FILE, VOCAB_FILE};
    for (int i = 0; i < LM_COUNT_OF(names); i++) {
        lm_path path = lm_path_join(folder, names[i]);
        if (lm_input_may_exist(path.text)) return path;
    }
    return (lm_path){""};
}

/* A tokenizer.json may have been given any name. */
static bool is_tokenizer_json(const char *path) {
    char *text;
    int64_t bytes;
    json_t *root = NULL;
    lm_error unused;
    if (lm_read_text(&text, &bytes, path, LM_MAX_TOKENIZER_BYTES, &unused)) return false;
    bool is_one = strstr(text, "\"vocab\"") && !lm_tokenizer_json_parse(&root, text, bytes, path, &unused) &&
                  json_is_object(json_object_get(root, "model"));
    json_decref(root);
    free(text);
    return is_one;
}

bool lm_tokenizer_needs_conversion(const char *path) {
    lm_path name = lm_path_name(path);
    bool is_named_so =
        lm_ends_with(path, ".model") || strcmp(name.text, VOCAB_FILE) == 0 || strcmp(name.text, MERGES_FILE) == 0;
    return is_named_so && !is_tokenizer_json(path);
}

static bool is_class(const conversion *c, const char *names) {
    return c->known && lm_is_listed(names, c->known->name);
}

static lm_status refuse_class(const conversion *c, const char *name, lm_error *err) {
    return lm_refuse(
        err,
        "%s: cannot be read as the files beside it ask, for %.60s; correct tokenizer_class in " LM_TOKENIZER_CONFIG_FILE
        ", or save a " LM_TOKENIZER_FILE " with transformers",
        c->path, name);
}

static json_t *string_of(lm_span text) {
    return json_stringn((const char *)text.data, (size_t)text.bytes);
}

/* vocab.json and merges.txt */

static lm_status read_vocab(json_t **vocab, const char *path, lm_error *err) {
    char *text;
    int64_t bytes;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_MAX_TOKENIZER_BYTES / 4, err));
    lm_status status = lm_tokenizer_check_not_pointer((lm_span){(uint8_t *)text, bytes}, path, err);
    if (!status) status = lm_json_parse(vocab, text, bytes, 0, path, err);
    free(text);
    LM_TRY(status);
    const char *token;
    json_t *id;
    json_object_foreach(*vocab, token, id) {
        if (lm_tokenizer_json_id(id) < 0)
            return lm_refuse(err, "%s: '%.60s' has no valid id; the file must map each token to its id", path, token);
    }
    /* U+0120 is how byte-level BPE spells a space. */
    if (json_object_get(*vocab, "\xc4\xa0")) return LM_OK;
    return lm_refuse(
        err, "%s: is not a byte-level vocabulary like GPT-2's; save a " LM_TOKENIZER_FILE " with transformers", path);
}

/* The line, which is overwritten, must be two tokens that make a third. */
static json_t *merge_of(char *line, const json_t *vocab) {
    char *space = strchr(line, ' ');
    if (!space || strchr(space + 1, ' ')) return NULL;
    *space = '\0';
    json_t *merge =
        json_object_get(vocab, line) && json_object_get(vocab, space + 1) ? json_pack("[ss]", line, space + 1) : NULL;
    memmove(space, space + 1, strlen(space + 1) + 1);
    if (json_object_get(vocab, line)) return merge;
    json_decref(merge);
    return NULL;
}

static lm_status read_merges(json_t *merges, const json_t *vocab, const char *path, lm_error *err) {
    char *text;
    int64_t bytes, number = 1;
    if (!lm_input_may_exist(path))
        return lm_refuse(err, "%s: is missing, and %s needs it; copy both files", path, VOCAB_FILE);
    LM_TRY(lm_read_text(&text, &bytes, path, LM_MAX_TOKENIZER_BYTES / 4, err));
    lm_status status = lm_tokenizer_check_not_pointer((lm_span){(uint8_t *)text, bytes}, path, err);
    if (bytes == 0) status = lm_refuse(err, "%s: is empty; copy it again", path);
    for (char *line = text, *next; !status && line < text + bytes; line = next, number++) {
        char *end = line + strcspn(line, "\r\n");
        next = end + 1 + (end[0] == '\r' && end[1] == '\n');
        while (end > line && strchr(" \t", end[-1]))
            end--;
        *end = '\0';
        if (!*line || strstr(line, "#version") == line) continue;
        if (json_array_size(merges) == MAX_MERGES)
            status = lm_refuse(err, "%s: has more than %d merges; use a smaller vocabulary", path, MAX_MERGES);
        else if (json_array_append_new(merges, merge_of(line, vocab)))
            status = lm_refuse(
                err, "%s: line %" PRId64 ": does not join two tokens of %s into a third; copy both files again", path,
                number, VOCAB_FILE);
    }
    free(text);
    return status;
}

static lm_status convert_vocab_and_merges(conversion *c, lm_error *err) {
    lm_path name = lm_tokenizer_class_asked_for(c->folder, false);
    const char *type = json_string_value(json_object_get(c->folder->model, "model_type"));
    c->known = lm_tokenizer_class_named(name.text[0] || type ? name.text : "GPT2Tokenizer");
    if (!is_class(c, "GPT2Tokenizer GPTNeoXTokenizer Qwen2Tokenizer RobertaTokenizer"))
        return refuse_class(c, name.text[0] ? name.text : lm_path_of("model_type %s", type).text, err);
    json_t *vocab = NULL, *merges = json_array();
    lm_status status = read_vocab(&vocab, lm_path_join(c->folder->path, VOCAB_FILE).text, err);
    if (!status) status = read_merges(merges, vocab, lm_path_join(c->folder->path, MERGES_FILE).text, err);
    json_object_set_new(c->root, "model", json_pack("{ss so? so}", "type", "BPE", "vocab", vocab, "merges", merges));
    if (!status && !name.text[0])
        lm_log("%s: no file beside it names a tokenizer_class, so it is read as GPT-2's", c->path);
    return status;
}

/* SentencePiece */

static lm_status list_pieces(json_t *pieces, const lm_sentencepiece_model *model, const char *path, lm_error *err) {
    for (int64_t id = 0; id < model->count; id++) {
        lm_span text = model->pieces[id].text;
        if (memchr(text.data, 0, (size_t)text.bytes) ||
            json_array_append_new(pieces, json_pack("[of]", string_of(text), (double)model->pieces[id].score)))
            return lm_refuse(err, "%s: piece %" PRId64 " is not UTF-8 without NUL; copy the file again", path, id);
    }
    return LM_OK;
}

/* Without a class, a token of added_tokens_decoder renames the piece that has its id, as Mistral's control tokens do.
 */
static void rename_pieces(json_t *vocab, const json_t *pieces, json_t *decoder) {
    const char *id;
    json_t *token;
    json_object_foreach(decoder, id, token) {
        const char *name = json_string_value(lm_token_content(token));
        const char *piece = json_string_value(json_array_get(json_array_get(pieces, strtoul(id, NULL, 10)), 0));
        if (!name || !piece || json_object_get(vocab, name)) continue;
        json_object_set(vocab, name, json_object_get(vocab, piece));
        json_object_del(vocab, piece);
    }
}

/* The model stores no merges. Every cut of a piece into two pieces is one, in the order of the pieces' ids. */
static lm_status add_bpe(conversion *c, const json_t *pieces, const lm_sentencepiece_model *model, lm_error *err) {
    json_t *vocab = json_object(), *merges = json_array(), *piece;
    bool names_unknown = !is_class(c, "LlamaTokenizer");
    json_object_set_new(c->root, "model",
                        json_pack("{ss so? sb sb so so}", "type", "BPE", "unk_token",
                                  names_unknown ? string_of(model->unk.text) : NULL, "fuse_unk", true, "byte_fallback",
                                  c->known || model->byte_fallback, "vocab", vocab, "merges", merges));
    size_t id;
    json_array_foreach(pieces, id, piece) {
        json_object_set_new(vocab, json_string_value(json_array_get(piece, 0)), json_integer((json_int_t)id));
    }
    if (json_object_size(vocab) < json_array_size(pieces))
        return lm_refuse(err, "%s: has a piece twice; copy the file again", c->path);
    int64_t bytes = 0;
    json_array_foreach(pieces, id, piece) {
        const char *text = json_string_value(json_array_get(piece, 0));
        char left[LM_MAX_PIECE_BYTES + 1] = "";
        for (int cut = 1; text[cut]; cut++) {
            left[cut - 1] = text[cut - 1];
            if (!json_object_get(vocab, left) || !json_object_get(vocab, text + cut)) continue;
            json_array_append_new(merges, json_pack("[ss]", left, text + cut));
            bytes += (int64_t)strlen(text);
        }
        if (json_array_size(merges) > MAX_MERGES || bytes > LM_MAX_TOKENIZER_BYTES / 4)
            return lm_refuse(err, "%s: its pieces make too many merges; use a smaller vocabulary", c->path);
    }
    if (!c->known) rename_pieces(vocab, pieces, json_object_get(c->config, "added_tokens_decoder"));
    return LM_OK;
}

static json_t *special_token(json_t *text, bool is_special) {
    return json_pack("{si sO sb sb sb sb sb}", "id", 0, "content", text, "single_word", false, "lstrip", false,
                     "rstrip", false, "normalized", false, "special", is_special);
}

/* T5's sentinels follow the pieces, with <extra_id_0> last. They are added tokens, as are the control and user-defined
 * pieces, unless tokenizer_config.json has a list of its own. special_tokens_map.json's list never counts. */
static void add_special_pieces(conversion *c, json_t *pieces, const lm_sentencepiece_model *model) {
    json_t *tokens = json_array();
    for (int i = is_class(c, "T5Tokenizer") ? lm_tokenizer_sentinel_count(c->config) : 0; i-- > 0;)
        json_array_append_new(pieces, json_pack("[of]", json_sprintf("<extra_id_%d>", i), 0.0));
    for (int64_t id = 0; id < (int64_t)json_array_size(pieces); id++) {
        int type = id < model->count ? model->pieces[id].type : LM_PIECE_CONTROL;
        json_t *text = json_array_get(json_array_get(pieces, (size_t)id), 0);
        if (type == LM_PIECE_CONTROL || type == LM_PIECE_USER_DEFINED)
            json_array_append_new(tokens, special_token(text, type == LM_PIECE_CONTROL));
    }
    if (!json_is_array(lm_tokenizer_special_list(c->config))) {
        json_object_set(c->root, "added_tokens", tokens);
        c->folder->ignores_listed_specials = true;
    }
    json_decref(tokens);
}

static json_t *precompiled(lm_span map) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=";
    char *base64 = lm_alloc(map.bytes / 3 + 2, 4), *out = base64;
    for (int64_t at = 0; at < map.bytes; at += 3) {
        uint32_t bits = 0;
        for (int i = 0; i < 3; i++)
            bits = bits << 8 | (at + i < map.bytes ? map.data[at + i] : 0);
        for (int i = 0; i < 4; i++)
            *out++ = DIGITS[at + i <= map.bytes ? bits >> (18 - 6 * i) & 63 : 64];
    }
    json_t *step = json_pack("{ss ss}", "type", "Precompiled", "precompiled_charsmap", base64);
    free(base64);
    return step;
}

static json_t *replace(const char *from, const char *to) {
    return json_pack("{ss s{ss} ss}", "type", "Replace", "pattern", "String", from, "content", to);
}

static void add_classless_steps(conversion *c, const lm_sentencepiece_model *model) {
    json_t *normalizers = json_pack("[o]", replace(" ", LM_SPACE_MARK));
    json_t *decoders = json_pack("[o]", replace(LM_SPACE_MARK, " "));
    if (model->character_map.bytes > 0) json_array_insert_new(normalizers, 0, precompiled(model->character_map));
    if (model->byte_fallback) {
        json_array_append_new(decoders, json_pack("{ss}", "type", "ByteFallback"));
        json_array_append_new(decoders, json_pack("{ss}", "type", "Fuse"));
    }
    json_object_update_new(c->root, json_pack("{s{ss so} s{ss so}}", "normalizer", "type", "Sequence", "normalizers",
                                              normalizers, "decoder", "type", "Sequence", "decoders", decoders));
    c->folder->default_tokens =
        json_pack("{so* so* so*}", "bos_token", model->bos.id < 0 ? NULL : string_of(model->bos.text), "eos_token",
                  model->eos.id < 0 ? NULL : string_of(model->eos.text), "unk_token",
                  model->unk.id < 0 ? NULL : string_of(model->unk.text));
    if (model->add_dummy_prefix)
        lm_log("warning: %s: as in transformers, and unlike in SentencePiece, no space is put before a text; for that, "
               "give tokenizer_class LlamaTokenizer or T5Tokenizer in " LM_TOKENIZER_CONFIG_FILE
               ", with no config.json that overrides it",
               c->path);
}

static lm_status convert_pieces(conversion *c, json_t *pieces, const lm_sentencepiece_model *model, lm_error *err) {
    lm_path name = lm_tokenizer_class_asked_for(c->folder, true);
    bool is_unigram = model->type == LM_SENTENCEPIECE_UNIGRAM;
    bool is_like_t5 = is_unigram && model->unk.id == T5_UNKNOWN_ID && strcmp(lm_path_name(c->path).text, T5_FILE) == 0;
    c->known = lm_tokenizer_class_named(!name.text[0] && is_like_t5 ? "T5Tokenizer" : name.text);
    if (name.text[0] && !is_class(c, "LlamaTokenizer CodeLlamaTokenizer T5Tokenizer"))
        return refuse_class(c, name.text, err);
    LM_TRY(list_pieces(pieces, model, c->path, err));
    add_special_pieces(c, pieces, model);
    if (!c->known) add_classless_steps(c, model);
    bool is_t5 = is_class(c, "T5Tokenizer");
    if (!is_t5 && (c->known || !is_unigram)) return add_bpe(c, pieces, model, err);
    if (is_t5 && model->character_map.bytes > 0)
        json_object_set_new(c->root, "normalizer", precompiled(model->character_map));
    json_object_set_new(c->root, "model",
                        json_pack("{ss si sb sO}", "type", "Unigram", "unk_id", is_t5 ? T5_UNKNOWN_ID : model->unk.id,
                                  "byte_fallback", !is_t5 && model->byte_fallback, "vocab", pieces));
    return LM_OK;
}

static lm_status convert_sentencepiece(conversion *c, lm_error *err) {
    lm_input in;
    LM_TRY(lm_input_open(&in, c->path, err));
    bool fits = in.bytes <= LM_MAX_SENTENCEPIECE_BYTES;
    uint8_t *data = lm_alloc(fits ? in.bytes + 1 : 1, 1);
    lm_span file = {data, in.bytes};
    lm_sentencepiece_model model = {0};
    json_t *pieces = json_array();
    lm_status status = fits
                           ? lm_input_read(&in, data, 0, in.bytes, err)
                           : lm_refuse(err, "%s: larger than the limit of %s for a SentencePiece model; check the path",
                                       c->path, lm_bytes_text(LM_MAX_SENTENCEPIECE_BYTES).text);
    if (!status) status = lm_tokenizer_check_not_pointer(file, c->path, err);
    if (!status) status = lm_sentencepiece_model_parse(&model, file, c->path, err);
    if (!status) status = convert_pieces(c, pieces, &model, err);
    json_decref(pieces);
    free(model.pieces);
    free(data);
    lm_input_close(&in);
    return status;
}

/* What both kinds share */

/* This gives the text of the token that has this role, or NULL. */
static const char *token_in_role(const conversion *c, const char *key) {
    bool reads_map = !json_object_get(c->config, "added_tokens_decoder");
    json_t *in_map = reads_map ? json_object_get(c->folder->special_tokens, key) : NULL;
    const char *text = json_string_value(lm_token_content(in_map ? in_map : json_object_get(c->config, key)));
    return text && lm_tokenizer_json_find(c->root, text) >= 0 ? text : NULL;
}

static void add_to_template(json_t *processor, const char *text, int32_t id, bool is_first) {
    json_t *single = json_object_get(processor, "single");
    json_array_insert_new(single, is_first ? 0 : json_array_size(single),
                          json_pack("{s{ss si}}", "SpecialToken", "id", text, "type_id", 0));
    json_object_set_new(json_object_get(processor, "special_tokens"), text,
                        json_pack("{ss s[i] s[s]}", "id", text, "ids", id, "tokens", text));
}

/* Without a tokenizer.json, add_bos_token and add_eos_token decide what surrounds a text. */
static json_t *post_processor(const conversion *c) {
    const json_t *adds_bos = json_object_get(c->config, "add_bos_token");
    bool has_bos = adds_bos ? json_is_true(adds_bos) : is_class(c, "CodeLlamaTokenizer");
    const char *first = has_bos ? token_in_role(c, "bos_token") : NULL;
    const char *last = lm_json_is_on(c->config, "add_eos_token") ? token_in_role(c, "eos_token") : NULL;
    if (is_class(c, "T5Tokenizer RobertaTokenizer")) {
        first = is_class(c, "T5Tokenizer") ? NULL : token_in_role(c, "cls_token");
        last = token_in_role(c, is_class(c, "T5Tokenizer") ? "eos_token" : "sep_token");
    }
    json_t *processor = json_pack("{ss s[{s{ss si}}] s{}}", "type", "TemplateProcessing", "single", "Sequence", "id",
                                  "A", "type_id", 0, "special_tokens");
    if (first) add_to_template(processor, first, lm_tokenizer_json_find(c->root, first), true);
    if (last) add_to_template(processor, last, lm_tokenizer_json_find(c->root, last), false);
    json_t *pair = json_deep_copy(json_object_get(processor, "single")), *second = json_deep_copy(pair);
    json_object_set_new(json_object_get(json_array_get(second, first != NULL), "Sequence"), "id", json_string("B"));
    if (first && last && is_class(c, "RobertaTokenizer")) json_array_set(second, 0, json_array_get(second, 2));
    json_array_extend(pair, second);
    json_decref(second);
    json_object_set_new(processor, "pair", pair);
    return processor;
}

static lm_status add_steps_and_tokens(conversion *c, lm_error *err) {
    if (c->known) {
        json_object_update_new(c->root, c->known->steps(c->root, c->config));
        c->folder->default_tokens = json_loads(c->known->default_tokens, 0, NULL);
    }
    json_object_update_missing(c->config, c->folder->default_tokens);
    lm_tokenizer_json_settle_added(c->root);
    lm_tokenizer_folder completed = *c->folder;
    completed.config = c->config;
    json_t *changes = json_object();
    lm_status status = lm_tokenizer_change_tokens(changes, &completed, c->root, true, err);
    json_object_update_new(c->root, changes);
    json_object_set_new(c->root, "post_processor", post_processor(c));
    lm_json_restore_integers(json_object_get(c->root, "added_tokens"));
    return status;
}

/* Equal segmentations are decided by the scores' last bits, and the library reads some numbers of 17 digits one bit
 * off. T5Tokenizer has the exact scores. Times 2^23 they are whole numbers, which every reader gets right, and all sums
 * compare as before. TokenizersBackend reads its scores back from their shortest digits, so those are written for it.
 */
static void append_pieces(lm_text *out, const json_t *pieces, bool are_exact) {
    size_t id;
    json_t *piece;
    json_array_foreach(pieces, id, piece) {
        double score = ldexp(json_real_value(json_array_get(piece, 1)), are_exact ? 23 : 0);
        char number[32], *text = json_dumps(json_array_get(piece, 0), JSON_ENCODE_ANY);
        for (int digits = 15; digits <= 17; digits++) {
            snprintf(number, sizeof number, "%.*g", digits, score);
            if (strtod(number, NULL) == score) break;
        }
        char *entry = lm_format("%s[%s,%s%s]", id ? "," : "", text, number, strpbrk(number, ".e") ? "" : ".0");
        lm_text_append_span(out, lm_span_of(entry));
        free(entry);
        free(text);
    }
}

/* The model is the file's last member, and a Unigram's pieces are the model's last. */
static char *text_of(conversion *c) {
    json_t *model = json_object_get(c->root, "model"), *pieces = json_incref(json_object_get(model, "vocab"));
    if (json_is_array(pieces)) json_object_set_new(model, "vocab", json_array());
    char *text = json_dumps(c->root, JSON_COMPACT);
    if (json_is_array(pieces)) {
        lm_text out = {0};
        lm_text_append(&out, text, (int64_t)(strlen(text) - strlen("]}}")));
        append_pieces(&out, pieces, c->known != NULL);
        lm_text_append(&out, "]}}", sizeof "]}}");
        free(text);
        text = (char *)out.data;
    }
    json_decref(pieces);
    return text;
}

lm_status lm_tokenizer_convert(char **json, lm_tokenizer_folder *folder, const char *path, lm_error *err) {
    conversion c = {path, folder, .config = folder->config ? json_copy(folder->config) : json_object()};
    folder->is_converted = true;
    c.root = json_pack("{ss sn sn s[] sn sn sn sn sn}", "version", "1.0", "truncation", "padding", "added_tokens",
                       "normalizer", "pre_tokenizer", "post_processor", "decoder", "model");
    lm_status status =
        lm_ends_with(path, ".model") ? convert_sentencepiece(&c, err) : convert_vocab_and_merges(&c, err);
    if (!status) status = add_steps_and_tokens(&c, err);
    *json = status ? NULL : text_of(&c);
    json_decref(c.root);
    json_decref(c.config);
    return status;
}
