#include "common/base/quantities.h"

#include <stdio.h>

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
