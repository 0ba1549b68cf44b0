#include "sweep/words.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/spelling.h"

void lm_words_add(json_t *words, const char *word) {
    json_array_append_new(words, json_string_nocheck(word));
}

void lm_words_add_all(json_t *words, const json_t *more) {
    for (size_t i = 0; i < json_array_size(more); i++)
        json_array_append(words, json_array_get(more, i));
}

void lm_words_add_option(json_t *words, const char *name, const char *value) {
    bool looks_like_option = value[0] == '-';
    char *word = lm_format("--%s%s%s", name, looks_like_option ? "=" : "", looks_like_option ? value : "");
    lm_words_add(words, word);
    if (!looks_like_option) lm_words_add(words, value);
    free(word);
}

char **lm_words_argv(const char *program, const json_t *words) {
    char **argv = (char **)lm_alloc((int64_t)json_array_size(words) + 2, sizeof *argv);
    argv[0] = (char *)program;
    for (size_t i = 0; i < json_array_size(words); i++)
        argv[i + 1] = (char *)lm_words_at(words, i);
    return argv;
}

/* This copies the word that *text starts with, and moves past it. It returns false if a quote stays open. */
static bool take_word(char *word, const char **text) {
    const char *c = *text;
    char quote = 0;
    for (; *c && (quote || !isspace((unsigned char)*c)); c++) {
        if (*c == quote)
            quote = 0;
        else if (!quote && (*c == '\'' || *c == '"'))
            quote = *c;
        else if (*c == '\\' && c[1] && (!quote || (quote == '"' && strchr("\"\\", c[1]))))
            *word++ = *++c;
        else
            *word++ = *c;
    }
    *word = '\0';
    *text = c;
    return !quote;
}

lm_status lm_words_split(json_t *words, const char *text, lm_error *err) {
    char *word = lm_format("%s", text);
    bool is_closed = true;
    for (const char *rest = text; *(rest += strspn(rest, " \t\n\v\f\r"));) {
        is_closed = take_word(word, &rest);
        lm_words_add(words, word);
    }
    free(word);
    return is_closed ? LM_OK : lm_refuse(err, "%s: a quote is not closed; close it, or put \\ before it", text);
}

lm_path lm_words_option_name(const char *word) {
    size_t dashes = strspn(word, "-");
    lm_path name = lm_path_of("%.*s", dashes ? (int)strcspn(word + dashes, "=") : 0, word + dashes);
    for (char *c = name.text; (c = strchr(c, '-'));)
        *c = '_';
    return name;
}

bool lm_words_give(const json_t *words, const char *names) {
    for (size_t i = 0; i < json_array_size(words); i++) {
        lm_path name = lm_words_option_name(lm_words_at(words, i));
        if (name.text[0] && lm_is_listed(names, name.text)) return true;
    }
    return false;
}
