/* From a formula's text to instructions, by recursive descent. It takes a microsecond or two, so nothing is cached. */
#include "kernels/formula.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/device.h"

enum { MOST_NAMES = 32, KNOWN = -1, NOT_LOADED = -2 };

/* The result of an instruction, or a number that is known now. */
typedef struct {
    int instruction;
    double number;
} value;

typedef struct {
    const char *text;
    int length;
    value value;
    int tensor;             /* -1 unless it names one */
    bool assigned, is_read; /* the latter since it was last assigned */
} binding;

typedef struct {
    const char *next, *mistake;
    lm_formula *out;
    int tensor_count, name_count;
    binding names[MOST_NAMES];
    const char *tensor_names[LM_FORMULA_TENSORS];
    value inputs[LM_FORMULA_INSTRUCTIONS][3]; /* until they get their registers */
} compiler;

double lm_operation_value(lm_operation operation, const double inputs[3]) {
    double a = inputs[0], b = inputs[1];
    switch (operation) {
    case LM_OP_SQRT: return sqrt(a);
    case LM_OP_ABS: return fabs(a);
    case LM_OP_SIGN: return (a > 0) - (a < 0);
    case LM_OP_TANH: return tanh(a);
    case LM_OP_ADD: return a + b;
    case LM_OP_SUBTRACT: return a - b;
    case LM_OP_MULTIPLY: return a * b;
    case LM_OP_DIVIDE: return a / b;
    case LM_OP_MIN: return fmin(a, b);
    case LM_OP_MAX: return fmax(a, b);
    case LM_OP_LESS: return a < b;
    case LM_OP_LESS_OR_EQUAL: return a <= b;
    case LM_OP_EQUAL: return a == b;
    default: return a != 0 ? b : inputs[2];
    }
}

static value known(double number) {
    return (value){KNOWN, number};
}

/* Skips the rest of the text, which ends every loop. */
__attribute__((format(printf, 2, 3))) static value mistake(compiler *c, const char *format, ...) {
    static _Thread_local char line[200];
    va_list arguments;
    va_start(arguments, format);
    if (!c->mistake) vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    c->mistake = line;
    c->next = "";
    return known(0);
}

static value append(compiler *c, lm_operation operation, int tensor, const value *inputs) {
    int index = c->out->instruction_count;
    if (index == LM_FORMULA_INSTRUCTIONS) return mistake(c, "it has more than %d operations; split it", index);
    c->out->instructions[c->out->instruction_count++] =
        (lm_instruction){.operation = (uint8_t)operation, .tensor = (uint8_t)tensor};
    for (int i = 0; i < lm_operation_inputs(operation); i++)
        c->inputs[index][i] = inputs[i];
    return (value){index, 0};
}

static bool is_known(value v, double number) {
    return v.instruction == KNOWN && v.number == number;
}

static value apply(compiler *c, lm_operation operation, const value inputs[3]) {
    bool all_known = true;
    for (int i = 0; i < 3; i++)
        all_known = all_known && (i >= lm_operation_inputs(operation) || inputs[i].instruction == KNOWN);
    if (all_known)
        return known(lm_operation_value(operation, (double[]){inputs[0].number, inputs[1].number, inputs[2].number}));
    if (operation == LM_OP_SELECT && inputs[0].instruction == KNOWN) return inputs[inputs[0].number != 0 ? 1 : 2];
    if (operation == LM_OP_MULTIPLY && is_known(inputs[0], 1)) return inputs[1];
    if ((operation == LM_OP_MULTIPLY || operation == LM_OP_DIVIDE) && is_known(inputs[1], 1)) return inputs[0];
    return append(c, operation, 0, inputs);
}

static const char *skip_spaces(compiler *c) {
    while (isspace((unsigned char)*c->next))
        c->next++;
    return c->next;
}

static bool take(compiler *c, const char *symbol) {
    bool found = strncmp(skip_spaces(c), symbol, strlen(symbol)) == 0;
    if (found) c->next += strlen(symbol);
    return found;
}

static void missing(compiler *c, const char *what) {
    if (*skip_spaces(c))
        mistake(c, "%s is missing before \"%.20s\"", what, c->next);
    else
        mistake(c, "%s is missing at the end", what);
}

static void expect(compiler *c, char symbol) {
    if (*skip_spaces(c) == symbol)
        c->next++;
    else
        missing(c, (char[]){'\'', symbol, '\'', 0});
}

static binding take_name(compiler *c) {
    binding name = {.text = skip_spaces(c), .tensor = -1};
    while (isalnum((unsigned char)*c->next) || *c->next == '_')
        c->next++, name.length++;
    if (name.length == 0) missing(c, "a name");
    return name;
}

static bool is_spelt(binding name, const char *text, size_t length) {
    return (size_t)name.length == length && strncmp(name.text, text, length) == 0;
}

static binding *find(compiler *c, binding name) {
    for (binding *b = c->names; b < c->names + c->name_count; b++)
        if (is_spelt(name, b->text, b->length)) return b;
    return NULL;
}

static binding *add_name(compiler *c, binding name) {
    if (c->name_count == MOST_NAMES)
        mistake(c, "it has more than %d names; split it", MOST_NAMES);
    else
        c->names[c->name_count++] = name;
    return &c->names[c->name_count - 1];
}

/* NOLINTBEGIN(misc-no-recursion): as deep as the program's own text nests */
static value expression(compiler *c);

static value call(compiler *c, binding name) {
    static const char *const functions[] = {[LM_OP_SQRT] = "sqrt", [LM_OP_ABS] = "abs", [LM_OP_SIGN] = "sign",
                                            [LM_OP_TANH] = "tanh", [LM_OP_MIN] = "min", [LM_OP_MAX] = "max"};
    for (lm_operation operation = LM_OP_SQRT; operation <= LM_OP_MAX; operation++) {
        if (!functions[operation] || !is_spelt(name, functions[operation], strlen(functions[operation]))) continue;
        value inputs[3] = {0};
        for (int i = 0; i < lm_operation_inputs(operation); i++) {
            inputs[i] = expression(c);
            expect(c, i + 1 < lm_operation_inputs(operation) ? ',' : ')');
        }
        return apply(c, operation, inputs);
    }
    return mistake(c, "%.*s is not a function; there are sqrt, abs, sign, tanh, min and max", name.length, name.text);
}

static value factor(compiler *c) {
    if (take(c, "-")) return apply(c, LM_OP_MULTIPLY, (value[3]){known(-1), factor(c)});
    if (take(c, "(")) {
        value inner = expression(c);
        expect(c, ')');
        return inner;
    }
    if (isdigit((unsigned char)c->next[*c->next == '.'])) {
        char *end;
        value number = known(strtod(c->next, &end));
        c->next = end;
        return number;
    }
    binding name = take_name(c);
    if (take(c, "(")) return call(c, name);
    binding *b = find(c, name);
    if (!b) return mistake(c, "%.*s is read, but is neither given nor assigned", name.length, name.text);
    b->is_read = true;
    if (b->value.instruction == NOT_LOADED) b->value = append(c, LM_OP_LOAD, b->tensor, (value[3]){0});
    return b->value;
}

static value term(compiler *c) {
    value left = factor(c);
    for (bool times; (times = take(c, "*")) || take(c, "/");)
        left = apply(c, times ? LM_OP_MULTIPLY : LM_OP_DIVIDE, (value[3]){left, factor(c)});
    return left;
}

static value sum(compiler *c) {
    value left = term(c);
    for (bool plus; (plus = take(c, "+")) || take(c, "-");)
        left = apply(c, plus ? LM_OP_ADD : LM_OP_SUBTRACT, (value[3]){left, term(c)});
    return left;
}

static value comparison(compiler *c) {
    value left = sum(c);
    if (take(c, "==")) return apply(c, LM_OP_EQUAL, (value[3]){left, sum(c)});
    if (take(c, "<=")) return apply(c, LM_OP_LESS_OR_EQUAL, (value[3]){left, sum(c)});
    if (take(c, ">=")) return apply(c, LM_OP_LESS_OR_EQUAL, (value[3]){sum(c), left});
    if (take(c, "<")) return apply(c, LM_OP_LESS, (value[3]){left, sum(c)});
    if (take(c, ">")) return apply(c, LM_OP_LESS, (value[3]){sum(c), left});
    return left;
}

static value expression(compiler *c) {
    value condition = comparison(c);
    if (!take(c, "?")) return condition;
    value if_true = expression(c);
    expect(c, ':');
    return apply(c, LM_OP_SELECT, (value[3]){condition, if_true, expression(c)});
}
/* NOLINTEND(misc-no-recursion) */

static void statement(compiler *c) {
    binding name = take_name(c);
    expect(c, '=');
    value result = expression(c);
    binding *b = find(c, name);
    if (!b) b = add_name(c, name);
    b->value = result;
    b->assigned = true;
    b->is_read = false;
}

static void bind_operand(compiler *c, const lm_operand *operand) {
    binding name = {operand->name, (int)strlen(operand->name), known(operand->number), -1};
    if (operand->is_tensor && c->tensor_count == LM_FORMULA_TENSORS) {
        mistake(c, "it has more than %d tensors; split it", LM_FORMULA_TENSORS);
    } else if (operand->is_tensor) {
        name.value.instruction = NOT_LOADED;
        name.tensor = c->tensor_count++;
        c->out->tensors[name.tensor] = operand->tensor;
        c->tensor_names[name.tensor] = operand->name;
    }
    add_name(c, name);
}

static void wrong_shape(compiler *c, int tensor) {
    lm_tensor t = c->out->tensors[tensor];
    mistake(c, "%s is [%" PRId64 ", %" PRId64 "], but the result is [%" PRId64 ", %" PRId64 "]",
            c->tensor_names[tensor], t.rows, t.cols, c->out->rows, c->out->cols);
}

static void append_stores(compiler *c) {
    lm_formula *f = c->out;
    bool first = true;
    for (const binding *b = c->names; b < c->names + c->name_count; b++) {
        if (b->assigned && b->tensor < 0 && !b->is_read)
            mistake(c, "%.*s is assigned, but is neither a given tensor nor read", b->length, b->text);
        if (!b->assigned || b->tensor < 0 || !f->tensors[b->tensor].data) continue;
        lm_tensor t = f->tensors[b->tensor];
        if (!first && (t.rows != f->rows || t.cols != f->cols)) wrong_shape(c, b->tensor);
        f->rows = t.rows, f->cols = t.cols, first = false;
        append(c, LM_OP_STORE, b->tensor, (value[3]){b->value});
    }
}

static uint8_t constant_input(compiler *c, double number) {
    int index = 0;
    while (index < c->out->constant_count && lm_f32_bits(c->out->constants[index]) != lm_f32_bits((float)number))
        index++;
    if (index == LM_FORMULA_CONSTANTS) mistake(c, "it has more than %d numbers; split it", index);
    if (index < LM_FORMULA_CONSTANTS && index == c->out->constant_count)
        c->out->constants[c->out->constant_count++] = (float)number;
    return (uint8_t)(LM_FORMULA_REGISTERS + index);
}

static void check_tensor(compiler *c, int tensor) {
    lm_tensor t = c->out->tensors[tensor];
    if (!t.data) mistake(c, "%s is read, but is absent", c->tensor_names[tensor]);
    if (t.dtype > LM_F16) mistake(c, "%s is not fp32, bf16 or fp16", c->tensor_names[tensor]);
    if ((t.rows != c->out->rows && t.rows != 1) || (t.cols != c->out->cols && t.cols != 1)) wrong_shape(c, tensor);
}

/* The instruction that is the last to need each value, or 0 if no store depends on it. */
static void find_last_uses(int *last_use, const compiler *c) {
    for (int i = c->out->instruction_count - 1; i >= 0; i--) {
        lm_operation operation = c->out->instructions[i].operation;
        if (operation != LM_OP_STORE && last_use[i] == 0) continue;
        for (int k = 0; k < lm_operation_inputs(operation); k++)
            if (c->inputs[i][k].instruction != KNOWN && last_use[c->inputs[i][k].instruction] == 0)
                last_use[c->inputs[i][k].instruction] = i;
    }
}

/* Drops what no store needs, and puts the loads first, so that a device can wait for all of them at once. A register
 * is free again at the last use of its value. */
static void assign_registers(compiler *c) {
    lm_formula *f = c->out;
    int last_use[LM_FORMULA_INSTRUCTIONS] = {0}, busy_until[LM_FORMULA_REGISTERS] = {0}, count = f->instruction_count;
    uint8_t register_of[LM_FORMULA_INSTRUCTIONS] = {0};
    lm_instruction parsed[LM_FORMULA_INSTRUCTIONS];
    memcpy(parsed, f->instructions, sizeof parsed);
    find_last_uses(last_use, c);
    f->instruction_count = 0;
    for (int step = -count; step < count && !c->mistake; step++) {
        int i = step < 0 ? step + count : step;
        lm_instruction next = parsed[i];
        if ((next.operation == LM_OP_LOAD) != (step < 0) || (next.operation != LM_OP_STORE && last_use[i] == 0))
            continue;
        if (next.operation <= LM_OP_STORE) check_tensor(c, next.tensor);
        for (int k = 0; k < lm_operation_inputs(next.operation); k++) {
            value input = c->inputs[i][k];
            next.inputs[k] =
                input.instruction == KNOWN ? constant_input(c, input.number) : register_of[input.instruction];
        }
        if (next.operation != LM_OP_STORE) {
            int now = step < 0 ? 0 : i;
            while (next.result < LM_FORMULA_REGISTERS - 1 && busy_until[next.result] > now)
                next.result++;
            if (busy_until[next.result] > now)
                mistake(c, "it holds more than %d values at once; split it", LM_FORMULA_REGISTERS);
            busy_until[next.result] = last_use[i];
            register_of[i] = next.result;
            f->register_count = (int)lm_max(f->register_count, next.result + 1);
        }
        f->instructions[f->instruction_count++] = next;
    }
}

static void join_rows(lm_formula *f) {
    int64_t elements = f->rows * f->cols;
    for (const lm_instruction *i = f->instructions; i < f->instructions + f->instruction_count; i++) {
        lm_tensor t = f->tensors[i->tensor];
        bool is_dense = t.rows * t.cols == elements && t.stride == t.cols;
        if (i->operation <= LM_OP_STORE && !is_dense && t.rows * t.cols != 1) return;
    }
    for (lm_tensor *t = f->tensors; t < f->tensors + LM_FORMULA_TENSORS; t++)
        if (t->rows * t->cols == elements) *t = (lm_tensor){t->data, t->dtype, 1, elements, elements};
    f->rows = 1, f->cols = elements;
}

const char *lm_formula_compile(lm_formula *formula, const char *text, const lm_operand *operands) {
    *formula = (lm_formula){0};
    compiler c = {.next = text, .out = formula};
    for (const lm_operand *operand = operands; operand->name; operand++)
        bind_operand(&c, operand);
    do
        statement(&c);
    while (take(&c, ";") && *skip_spaces(&c));
    if (*skip_spaces(&c)) missing(&c, "an operator or ';'");
    append_stores(&c);
    if (!c.mistake) assign_registers(&c);
    if (!c.mistake) join_rows(formula);
    return c.mistake;
}

void lm_compute(lm_device *device, const char *text, const lm_operand *operands) {
    lm_formula formula;
    if (device->failure) return;
    const char *wrong = lm_formula_compile(&formula, text, operands);
    if (wrong) {
        fprintf(stderr, "the formula \"%s\" is wrong: %s\n", text, wrong);
        abort();
    }
    if (formula.rows * formula.cols > 0) device->compute(device, &formula);
}
