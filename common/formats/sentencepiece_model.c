#include "common/formats/sentencepiece_model.h"

#include <inttypes.h>
#include <math.h>

enum { VARINT = 0, FIXED64 = 1, LENGTH_DELIMITED = 2, FIXED32 = 5 };

/* A key joins a field's number to its wire type, so a known number with another type is skipped as unknown. */
#define KEY(number, wire_type) ((number) << 3 | (wire_type))

typedef struct {
    uint64_t key;
    uint64_t number; /* A varint has its value here, and every other field has it in `bytes`. */
    lm_span bytes;
} field;

static bool take_varint(uint64_t *value, lm_span *rest) {
    *value = 0;
    for (int at = 0; at < 10 && at < rest->bytes; at++) {
        *value |= (uint64_t)(rest->data[at] & 0x7f) << 7 * at;
        if (rest->data[at] & 0x80) continue;
        *rest = lm_span_part(*rest, at + 1, rest->bytes);
        return true;
    }
    return false;
}

/* A malformed field stays in *message, so a message was whole if nothing is left once this returns false. */
static bool take_field(field *f, lm_span *message) {
    lm_span rest = *message;
    *f = (field){0};
    if (!take_varint(&f->key, &rest) || f->key >> 3 == 0) return false;
    int type = (int)(f->key & 7);
    uint64_t length = type == FIXED64 ? 8 : type == FIXED32 ? 4 : 0;
    bool has_length = type == VARINT             ? take_varint(&f->number, &rest)
                      : type == LENGTH_DELIMITED ? take_varint(&length, &rest)
                                                 : length > 0;
    if (!has_length || length > (uint64_t)rest.bytes) return false;
    f->bytes = lm_span_part(rest, 0, (int64_t)length);
    *message = lm_span_part(rest, (int64_t)length, rest.bytes);
    return true;
}

static float load_float(const uint8_t *at) {
    uint32_t bits = at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static bool read_piece(lm_sentencepiece_model *model, lm_span message) {
    lm_sentencepiece piece = {0};
    for (field f; take_field(&f, &message);) {
        if (f.key == KEY(1, LENGTH_DELIMITED)) piece.text = f.bytes;
        if (f.key == KEY(2, FIXED32)) piece.score = load_float(f.bytes.data);
        if (f.key == KEY(3, VARINT)) piece.type = (int32_t)f.number;
    }
    model->pieces = lm_grow(model->pieces, &model->capacity, model->count + 1, sizeof piece);
    model->pieces[model->count++] = piece;
    return message.bytes == 0 && piece.text.bytes > 0 && isfinite(piece.score);
}

static bool read_trainer_spec(lm_sentencepiece_model *model, lm_span message) {
    enum { FIRST_ID = 40, FIRST_TEXT = 45 };
    lm_sentencepiece_role *roles[] = {&model->unk, &model->bos, &model->eos};
    for (field f; take_field(&f, &message);) {
        if (f.key == KEY(3, VARINT)) model->type = (int32_t)f.number;
        if (f.key == KEY(35, VARINT)) model->byte_fallback = f.number != 0;
        for (unsigned i = 0; i < LM_COUNT_OF(roles); i++) {
            if (f.key == KEY(FIRST_ID + i, VARINT)) roles[i]->id = (int32_t)f.number;
            if (f.key == KEY(FIRST_TEXT + i, LENGTH_DELIMITED) && f.bytes.bytes > 0) roles[i]->text = f.bytes;
        }
    }
    return message.bytes == 0;
}

static bool read_normalizer_spec(lm_sentencepiece_model *model, lm_span message) {
    for (field f; take_field(&f, &message);) {
        if (f.key == KEY(2, LENGTH_DELIMITED)) model->character_map = f.bytes;
        if (f.key == KEY(3, VARINT)) model->add_dummy_prefix = f.number != 0;
    }
    return message.bytes == 0;
}

static lm_status check_limits(const lm_sentencepiece_model *model, const char *path, lm_error *err) {
    if (model->count > LM_MAX_PIECES)
        return lm_refuse(err, "%s: has more than %d pieces; use a smaller vocabulary", path, LM_MAX_PIECES);
    if (model->pieces[model->count - 1].text.bytes > LM_MAX_PIECE_BYTES)
        return lm_refuse(err, "%s: piece %" PRId64 " has more than %d bytes; train with shorter pieces", path,
                         model->count - 1, LM_MAX_PIECE_BYTES);
    return LM_OK;
}

lm_status lm_sentencepiece_model_parse(lm_sentencepiece_model *model, lm_span file, const char *path, lm_error *err) {
    *model = (lm_sentencepiece_model){.type = LM_SENTENCEPIECE_UNIGRAM,
                                      .add_dummy_prefix = true,
                                      .unk = {0, lm_span_of("<unk>")},
                                      .bos = {1, lm_span_of("<s>")},
                                      .eos = {2, lm_span_of("</s>")}};
    bool is_sound = true, has_normalizer = false;
    for (field f; is_sound && take_field(&f, &file);) {
        if (f.key == KEY(1, LENGTH_DELIMITED)) {
            is_sound = read_piece(model, f.bytes);
            LM_TRY(check_limits(model, path, err));
        }
        if (f.key == KEY(2, LENGTH_DELIMITED)) is_sound = read_trainer_spec(model, f.bytes);
        if (f.key == KEY(3, LENGTH_DELIMITED)) is_sound = has_normalizer = read_normalizer_spec(model, f.bytes);
    }
    /* The normalizer follows the pieces, so a file that was cut between two fields lacks it. */
    if (!is_sound || file.bytes > 0 || !has_normalizer || model->count == 0)
        return lm_refuse(err, "%s: is not a whole SentencePiece model; copy it again, or name a tokenizer.json", path);
    if (model->type != LM_SENTENCEPIECE_UNIGRAM && model->type != LM_SENTENCEPIECE_BPE)
        return lm_refuse(err, "%s: is a SentencePiece model of words or characters; use one of type unigram or bpe",
                         path);
    return LM_OK;
}
