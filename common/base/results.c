#include "common/base/results.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/files.h"

void lm_print_text(const uint8_t *text, int64_t bytes) {
    if (!isatty(STDOUT_FILENO)) {
        fwrite(text, 1, (size_t)bytes, stdout);
        return;
    }
    for (int64_t i = 0; i < bytes; i++) {
        bool is_c0 = (text[i] < ' ' && text[i] != '\n' && text[i] != '\t') || text[i] == 0x7f;
        bool is_c1 = text[i] == 0xc2 && i + 1 < bytes && (text[i + 1] & 0xe0) == 0x80;
        putchar(is_c0 || is_c1 ? '?' : text[i]);
        i += is_c1;
    }
}

void lm_print_line(const char *format, ...) {
    char line[2 * sizeof(lm_path)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    lm_print_text((const uint8_t *)line, (int64_t)strlen(line));
    putchar('\n');
}
