/* A folder without a tokenizer.json. The input is a byte that picks its settings, and then a SentencePiece model, or
 * else vocab.json, a NUL and merges.txt. */
#include <stdio.h>

#include "common/base/output.h"
#include "tests/fuzz/fuzzing.h"

static const char *const SETTINGS[] = {
    "{\"tokenizer_class\": \"GPT2Tokenizer\", \"add_bos_token\": true}",
    "{\"tokenizer_class\": \"RobertaTokenizer\"}",
    "{\"tokenizer_class\": \"LlamaTokenizer\", \"add_eos_token\": true}",
    "{\"tokenizer_class\": \"T5Tokenizer\", \"extra_ids\": 2}",
    "{\"add_bos_token\": true, \"added_tokens_decoder\": {\"3\": {\"content\": \"[INST]\"}}}",
};
enum { FIRST_FOR_SENTENCEPIECE = 2 };
static char folder[] = "/tmp/lmsuite-fuzz-XXXXXX";

static void remove_folder(void) {
    lm_remove_tree(folder);
}

static lm_path put(const char *name, lm_span content) {
    lm_path path = lm_path_join(folder, name);
    remove(path.text); /* ext4 flushes a file that is truncated and written again. */
    FILE *file = fopen(path.text, "wb");
    bool written =
        file && fwrite(content.data, 1, (size_t)content.bytes, file) == (size_t)content.bytes && fclose(file) == 0;
    assert(written);
    return path;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_folder;
    if (!has_folder) has_folder = fuzz_file("", 0) && mkdtemp(folder) && atexit(remove_folder) == 0;
    assert(has_folder);
    if (size == 0) return 0;
    int choice = data[0] % LM_COUNT_OF(SETTINGS);
    lm_span rest = {data + 1, (int64_t)size - 1};
    put("tokenizer_config.json", lm_span_of(SETTINGS[choice]));
    const char *name = "tokenizer.model";
    if (choice < FIRST_FOR_SENTENCEPIECE) {
        int64_t end = (int64_t)strnlen((const char *)rest.data, (size_t)rest.bytes);
        put("merges.txt", lm_span_part(rest, end + (end < rest.bytes), rest.bytes));
        rest.bytes = end;
        name = "vocab.json";
    }
    fuzz_tokenizer_at(put(name, rest).text, size % 2, lm_span_of("ab abab <s>"));
    return 0;
}
