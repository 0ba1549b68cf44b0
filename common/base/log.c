#include "common/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { BAR_CELLS = 16, LINE_BYTES = 4096, HIDDEN_BYTES = 64 };
static const double TERMINAL_INTERVAL = 0.1, JOB_LOG_INTERVAL = 10;
static const char ERASE_LINE[] = "\r\033[K";

static struct {
    const char *program;
    bool silent;
    bool bar_on_screen;
    double next_progress;
    char hidden[HIDDEN_BYTES];
} state = {.program = "lmsuite"};

void lm_log_start(const char *program, bool silent) {
    state.program = program;
    state.silent = silent;
}

void lm_log_speak_up(void) {
    state.silent = false;
}

bool lm_log_is_silent(void) {
    return state.silent;
}

void lm_log_hide(const char *text) {
    snprintf(state.hidden, sizeof state.hidden, "%s", text);
}

static void format_line(char line[LINE_BYTES], const char *format, va_list arguments) {
    vsnprintf(line, LINE_BYTES, format, arguments);
    size_t hidden = strlen(state.hidden);
    for (char *at = line; hidden > 0 && (at = strstr(at, state.hidden));)
        memmove(at, at + hidden, strlen(at + hidden) + 1);
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\x7f') *c = '?';
}

static void print_line(const char *line) {
    fprintf(stderr, "%s%s: %s\n", state.bar_on_screen ? ERASE_LINE : "", state.program, line);
    state.bar_on_screen = false;
}

void lm_log(const char *format, ...) {
    if (state.silent) return;
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    format_line(line, format, arguments);
    va_end(arguments);
    flockfile(stderr); /* Another thread may be drawing the bar. */
    print_line(line);
    funlockfile(stderr);
}

static void draw_bar(double fraction, const char *line) {
    char cells[BAR_CELLS + 1] = {0};
    for (int i = 0; i < BAR_CELLS; i++)
        cells[i] = i + 1 <= fraction * BAR_CELLS ? '#' : '.';
    /* A line that wraps cannot be erased, so it is cut to the window. */
    struct winsize window = {0};
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    int line_width = columns - BAR_CELLS - 4;
    state.bar_on_screen = fraction < 1;
    fprintf(stderr, "%s[%s] %.*s%s", ERASE_LINE, cells, line_width > 0 ? line_width : 0, line,
            state.bar_on_screen ? "" : "\n");
}

void lm_progress(double fraction, const char *format, ...) {
    double now = lm_now();
    if (state.silent || (fraction < 1 && now < state.next_progress)) return;
    bool terminal = isatty(STDERR_FILENO);
    state.next_progress = fraction >= 1 ? 0 : now + (terminal ? TERMINAL_INTERVAL : JOB_LOG_INTERVAL);

    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    format_line(line, format, arguments);
    va_end(arguments);
    flockfile(stderr);
    if (terminal)
        draw_bar(fraction, line);
    else
        print_line(line);
    funlockfile(stderr);
}

double lm_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

lm_short_text lm_count_text(double count) {
    static const char *const units[] = {"", "K", "M", "B", "T"};
    int unit = 0;
    for (; count >= 999.5 && unit < 4; unit++)
        count /= 1000;
    int decimals = unit == 0 || count >= 99.95 ? 0 : count >= 9.995 ? 1 : 2;
    lm_short_text out;
    snprintf(out.text, sizeof out.text, "%.*f%s", decimals, count, units[unit]);
    return out;
}

lm_short_text lm_bytes_text(double bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < 4; unit++)
        bytes /= 1024;
    lm_short_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return out;
}

lm_short_text lm_duration_text(double seconds) {
    lm_short_text out;
    int whole = seconds < 2e9 ? (int)(seconds + 0.5) : 2000000000;
    if (seconds < 9.95)
        snprintf(out.text, sizeof out.text, "%.1fs", seconds);
    else if (whole < 60)
        snprintf(out.text, sizeof out.text, "%ds", whole);
    else if (whole < 3600)
        snprintf(out.text, sizeof out.text, "%dm%02ds", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%dh%02dm", whole / 3600, whole / 60 % 60);
    return out;
}
