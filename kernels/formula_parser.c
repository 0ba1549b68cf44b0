/* This recursive-descent parser turns a formula's text into its tree. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/formula.h"

enum { MOST_NAMES = 32, NOT_LOADED = -1 };

/* A binding is a name in the text. The operands are the first bindings, in their order, and temporaries follow. */
typedef struct {
    const char *text;
    int length;
    int node; /* This node has the name's present value. */
    bool is_tensor;
    bool assigned, is_read; /* `is_read` counts only reads since the last assignment. */
} binding;

typedef struct {
    const char *next, *mistake;
    lm_formula_tree *tree;
    int name_count, literal_count;
    binding names[MOST_NAMES];
} parser;

/* This records a mistake and skips the rest of the text, which ends every loop of the parser. */
__attribute__((format(printf, 2, 3))) static int mistake(parser *p, const char *format, ...) {
    static _Thread_local char line[200];
    va_list arguments;
    va_start(arguments, format);
    if (!p->mistake) vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    p->mistake = line;
    p->next = "";
    return 0;
}

static int append(parser *p, lm_instruction node) {
    if (p->tree->node_count == LM_FORMULA_NODES)
        return mistake(p, "it has more than %d terms; split it", LM_FORMULA_NODES);
    p->tree->nodes[p->tree->node_count] = node;
    return p->tree->node_count++;
}

static int add_node(parser *p, lm_operation operation, const int inputs[3]) {
    return append(p, (lm_instruction){operation, .inputs = {inputs[0], inputs[1], inputs[2]}});
}

static int add_literal(parser *p, double number) {
    if (p->literal_count == LM_FORMULA_LITERALS)
        return mistake(p, "it has more than %d literals; split it", LM_FORMULA_LITERALS);
    p->tree->literals[p->literal_count] = number;
    return append(p, (lm_instruction){LM_OP_LOAD, .tensor = LM_FORMULA_OPERANDS + p->literal_count++});
}

static const char *skip_spaces(parser *p) {
    while (isspace((unsigned char)*p->next))
        p->next++;
    return p->next;
}

static bool take(parser *p, const char *symbol) {
    bool found = strncmp(skip_spaces(p), symbol, strlen(symbol)) == 0;
    if (found) p->next += strlen(symbol);
    return found;
}

static void missing(parser *p, const char *what) {
    if (*skip_spaces(p))
        mistake(p, "%s is missing before \"%.20s\"", what, p->next);
    else
        mistake(p, "%s is missing at the end", what);
}

static void expect(parser *p, char symbol) {
    if (*skip_spaces(p) == symbol)
        p->next++;
    else
        missing(p, (char[]){'\'', symbol, '\'', 0});
}

static binding take_name(parser *p) {
    binding name = {.text = skip_spaces(p)};
    while (isalnum((unsigned char)*p->next) || *p->next == '_')
        p->next++, name.length++;
    if (name.length == 0) missing(p, "a name");
    return name;
}

static bool is_spelt(binding name, const char *text, size_t length) {
    return (size_t)name.length == length && strncmp(name.text, text, length) == 0;
}

static binding *find(parser *p, binding name) {
    for (binding *b = p->names; b < p->names + p->name_count; b++)
        if (is_spelt(name, b->text, b->length)) return b;
    return NULL;
}

static binding *add_name(parser *p, binding name) {
    if (p->name_count == MOST_NAMES)
        mistake(p, "it has more than %d names; split it", MOST_NAMES);
    else
        p->names[p->name_count++] = name;
    return &p->names[p->name_count - 1];
}

/* NOLINTBEGIN(misc-no-recursion): as deep as the program's own text nests */
static int expression(parser *p);

static int call(parser *p, binding name) {
    static const char *const functions[] = {
        [LM_OP_SQRT] = "sqrt", [LM_OP_ABS] = "abs", [LM_OP_SIGN] = "sign", [LM_OP_TANH] = "tanh", [LM_OP_EXP] = "exp",
        [LM_OP_LOG] = "log",   [LM_OP_POW] = "pow", [LM_OP_MIN] = "min",   [LM_OP_MAX] = "max"};
    for (lm_operation operation = LM_OP_SQRT; operation <= LM_OP_MAX; operation++) {
        if (!functions[operation] || !is_spelt(name, functions[operation], strlen(functions[operation]))) continue;
        int inputs[3] = {0};
        for (int i = 0; i < lm_operation_inputs(operation); i++) {
            inputs[i] = expression(p);
            expect(p, i + 1 < lm_operation_inputs(operation) ? ',' : ')');
        }
        return add_node(p, operation, inputs);
    }
    return mistake(p, "%.*s is not a function; there are sqrt, abs, sign, tanh, exp, log, pow, min and max",
                   name.length, name.text);
}

static int factor(parser *p) {
    if (take(p, "-")) {
        int minus_one = add_literal(p, -1);
        return add_node(p, LM_OP_MULTIPLY, (int[3]){minus_one, factor(p)});
    }
    if (take(p, "(")) {
        int inner = expression(p);
        expect(p, ')');
        return inner;
    }
    if (isdigit((unsigned char)p->next[*p->next == '.'])) {
        char *end;
        double number = strtod(p->next, &end);
        p->next = end;
        return add_literal(p, number);
    }
    binding name = take_name(p);
    if (take(p, "(")) return call(p, name);
    binding *b = find(p, name);
    if (!b) return mistake(p, "%.*s is read, but is neither given nor assigned", name.length, name.text);
    b->is_read = true;
    if (b->node == NOT_LOADED) b->node = append(p, (lm_instruction){LM_OP_LOAD, .tensor = b - p->names});
    return b->node;
}

static int term(parser *p) {
    int left = factor(p);
    for (bool times; (times = take(p, "*")) || take(p, "/");)
        left = add_node(p, times ? LM_OP_MULTIPLY : LM_OP_DIVIDE, (int[3]){left, factor(p)});
    return left;
}

static int sum(parser *p) {
    int left = term(p);
    for (bool plus; (plus = take(p, "+")) || take(p, "-");)
        left = add_node(p, plus ? LM_OP_ADD : LM_OP_SUBTRACT, (int[3]){left, term(p)});
    return left;
}

static int comparison(parser *p) {
    int left = sum(p);
    if (take(p, "==")) return add_node(p, LM_OP_EQUAL, (int[3]){left, sum(p)});
    if (take(p, "<=")) return add_node(p, LM_OP_LESS_OR_EQUAL, (int[3]){left, sum(p)});
    if (take(p, ">=")) return add_node(p, LM_OP_LESS_OR_EQUAL, (int[3]){sum(p), left});
    if (take(p, "<")) return add_node(p, LM_OP_LESS, (int[3]){left, sum(p)});
    if (take(p, ">")) return add_node(p, LM_OP_LESS, (int[3]){sum(p), left});
    return left;
}

static int expression(parser *p) {
    int condition = comparison(p);
    if (!take(p, "?")) return condition;
    int if_true = expression(p);
    expect(p, ':');
    return add_node(p, LM_OP_SELECT, (int[3]){condition, if_true, expression(p)});
}
/* NOLINTEND(misc-no-recursion) */

static void statement(parser *p) {
    binding name = take_name(p);
    expect(p, '=');
    int result = expression(p);
    binding *b = find(p, name);
    if (!b) b = add_name(p, name);
    b->node = result;
    b->assigned = true;
    b->is_read = false;
}

static void append_stores(parser *p) {
    for (const binding *b = p->names; b < p->names + p->name_count; b++)
        if (b->assigned && b->is_tensor)
            append(p, (lm_instruction){LM_OP_STORE, .inputs = {b->node}, .tensor = b - p->names});
        else if (b->assigned && !b->is_read)
            mistake(p, "%.*s is assigned, but is neither a given tensor nor read", b->length, b->text);
}

const char *lm_formula_parse(lm_formula_tree *tree, const char *text, const lm_operand_name *names) {
    parser p = {.next = text, .tree = tree};
    int tensors = 0;
    tree->node_count = 0;
    for (const lm_operand_name *operand = names; operand->name; operand++) {
        add_name(&p, (binding){operand->name, (int)strlen(operand->name), NOT_LOADED, operand->is_tensor});
        tensors += operand->is_tensor;
    }
    assert(p.name_count <= LM_FORMULA_OPERANDS);
    if (tensors > LM_FORMULA_TENSORS) mistake(&p, "it has more than %d tensors; split it", LM_FORMULA_TENSORS);
    do
        statement(&p);
    while (take(&p, ";") && *skip_spaces(&p));
    if (*skip_spaces(&p)) missing(&p, "an operator or ';'");
    append_stores(&p);
    if (p.mistake) tree->node_count = 0;
    return p.mistake;
}
