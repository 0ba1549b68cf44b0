/* This library is preloaded after AddressSanitizer, and linked to start first. The sanitizer would otherwise start at
 * the first malloc, which may come from a library's constructor while it holds the locale's lock, and the process would
 * hang at its next use of that lock. */

void __asan_init(void);

__attribute__((constructor)) static void start_sanitizer(void) {
    __asan_init();
}
