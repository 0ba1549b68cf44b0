/* A hub name, then a NUL, then the value of HF_HUB_CACHE below a folder that is not there. */
#include "common/formats/hub_cache.h"
#include "tests/fuzz/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = lm_alloc((int64_t)size + 2, 1);
    memcpy(text, data, size);
    setenv("HF_HUB_CACHE", lm_path_of("/dev/null/%s", text + strlen(text) + 1).text, 1);
    lm_path path;
    lm_error err = {0};
    /* A name goes into a command unquoted, and into a path inside the cache. */
    if (lm_hub_is_name(text)) assert(!strpbrk(text, " \t\n'\"\\$`;&|<>()*?~") && !strstr(text, "..") && *text != '-');
    if (fuzz_accepted(lm_hub_resolve(&path, text, (lm_hub_use)(size % 3), &err), &err))
        assert(strcmp(path.text, lm_path_of("%s", text).text) == 0);
    free(text);
    return 0;
}
