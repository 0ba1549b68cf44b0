/* The wire format of a SentencePiece model. */
#include <math.h>

#include "common/formats/sentencepiece_model.h"
#include "tests/fuzz/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lm_sentencepiece_model model;
    lm_error err = {0};
    if (fuzz_accepted(lm_sentencepiece_model_parse(&model, (lm_span){data, (int64_t)size}, "input", &err), &err))
        for (int64_t id = 0; id < model.count; id++) {
            lm_span text = model.pieces[id].text;
            assert(text.bytes > 0 && text.bytes <= LM_MAX_PIECE_BYTES && isfinite(model.pieces[id].score));
            assert(text.data >= data && text.data + text.bytes <= data + size);
        }
    free(model.pieces);
    return 0;
}
