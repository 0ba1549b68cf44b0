/* This file compiles a formula's tree and one call's operands into instructions. It folds constants, so the
 * instructions depend on the numbers' values. */
#include "kernels/formula.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "kernels/device.h"

enum { KNOWN = -1 };

/* A value is either the result of an instruction or a number that is known at compile time. */
typedef struct {
    int instruction;
    double number;
} value;

typedef struct {
    const char *mistake;
    lm_formula *out;
    const char *tensor_names[LM_FORMULA_TENSORS];
    value inputs[LM_FORMULA_INSTRUCTIONS][3]; /* These become register numbers in assign_registers. */
} compiler;

double lm_operation_value(lm_operation operation, const double inputs[3]) {
    double a = inputs[0], b = inputs[1];
    switch (operation) {
    case LM_OP_SQRT: return sqrt(a);
    case LM_OP_ABS: return fabs(a);
    case LM_OP_SIGN: return (a > 0) - (a < 0);
    case LM_OP_TANH: return tanh(a);
    case LM_OP_EXP: return exp(a);
    case LM_OP_LOG: return log(a);
    case LM_OP_ADD: return a + b;
    case LM_OP_SUBTRACT: return a - b;
    case LM_OP_MULTIPLY: return a * b;
    case LM_OP_DIVIDE: return a / b;
    case LM_OP_POW: return pow(a, b);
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

__attribute__((format(printf, 2, 3))) static value mistake(compiler *c, const char *format, ...) {
    static _Thread_local char line[200];
    va_list arguments;
    va_start(arguments, format);
    if (!c->mistake) vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    c->mistake = line;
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
    if (operation == LM_OP_POW && is_known(inputs[1], 2))
        return append(c, LM_OP_MULTIPLY, 0, (value[3]){inputs[0], inputs[0]});
    return append(c, operation, 0, inputs);
}

static void wrong_shape(compiler *c, int tensor) {
    lm_tensor t = c->out->tensors[tensor];
    mistake(c, "%s is [%" PRId64 ", %" PRId64 "], but the result is [%" PRId64 ", %" PRId64 "]",
            c->tensor_names[tensor], t.rows, t.cols, c->out->rows, c->out->cols);
}

/* The first tensor that is stored gives the formula its shape. */
static void append_store(compiler *c, int tensor, value result) {
    lm_formula *f = c->out;
    lm_tensor t = f->tensors[tensor];
    if (!t.data) return;
    bool is_first = f->instruction_count == 0 || f->instructions[f->instruction_count - 1].operation != LM_OP_STORE;
    if (!is_first && (t.rows != f->rows || t.cols != f->cols)) wrong_shape(c, tensor);
    f->rows = t.rows, f->cols = t.cols;
    append(c, LM_OP_STORE, tensor, (value[3]){result});
}

static void append_nodes(compiler *c, const lm_formula_tree *tree, const lm_operand_name *names,
                         const lm_operand *operands) {
    int tensor_of[LM_FORMULA_OPERANDS] = {0};
    for (int i = 0, count = 0; names[i].name; i++) {
        if (!names[i].is_tensor) continue;
        c->out->tensors[count] = operands[i].tensor;
        c->tensor_names[count] = names[i].name;
        tensor_of[i] = count++;
    }
    value values[LM_FORMULA_NODES];
    values[0] = known(0); /* A node's unused inputs name node 0. */
    for (int i = 0; i < tree->node_count; i++) {
        lm_instruction node = tree->nodes[i];
        const value inputs[3] = {values[node.inputs[0]], values[node.inputs[1]], values[node.inputs[2]]};
        if (node.operation == LM_OP_STORE)
            append_store(c, tensor_of[node.tensor], inputs[0]);
        else if (node.operation != LM_OP_LOAD)
            values[i] = apply(c, node.operation, inputs);
        else if (node.tensor >= LM_FORMULA_OPERANDS)
            values[i] = known(tree->literals[node.tensor - LM_FORMULA_OPERANDS]);
        else if (names[node.tensor].is_tensor)
            values[i] = append(c, LM_OP_LOAD, tensor_of[node.tensor], inputs);
        else
            values[i] = known(operands[node.tensor].number);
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

/* This finds the last instruction that needs each value, or 0 if no store depends on the value. */
static void find_last_uses(int *last_use, const compiler *c) {
    for (int i = c->out->instruction_count - 1; i >= 0; i--) {
        lm_operation operation = c->out->instructions[i].operation;
        if (operation != LM_OP_STORE && last_use[i] == 0) continue;
        for (int k = 0; k < lm_operation_inputs(operation); k++)
            if (c->inputs[i][k].instruction != KNOWN && last_use[c->inputs[i][k].instruction] == 0)
                last_use[c->inputs[i][k].instruction] = i;
    }
}

/* This drops dead code and puts the loads first, so that a device can wait for all of them at once. A register is free
 * again at the last use of its value. */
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

lm_formula lm_copy_formula(lm_tensor to, lm_tensor from, lm_rounding rounding) {
    lm_formula copy = {.rows = to.rows,
                       .cols = to.cols,
                       .tensors = {to, from},
                       .roundings = {rounding},
                       .instructions = {{LM_OP_LOAD, .tensor = 1}, {LM_OP_STORE, .tensor = 0}},
                       .instruction_count = 2,
                       .register_count = 1};
    join_rows(&copy);
    return copy;
}

const char *lm_formula_bind(lm_formula *formula, const lm_formula_tree *tree, const lm_operand_name *names,
                            const lm_operand *operands) {
    compiler c; /* Zeroing all of this would be a large part of a call's time. */
    c.mistake = NULL;
    c.out = formula;
    *formula = (lm_formula){0};
    append_nodes(&c, tree, names, operands);
    if (!c.mistake) assign_registers(&c);
    if (!c.mistake) join_rows(formula);
    return c.mistake;
}

/* This returns NULL on success, or else a message that lasts until this thread's next mistake. */
static const char *compile(lm_formula *formula, const lm_formula_site *site, const char *text,
                           const lm_operand *operands) {
    static _Thread_local char line[400];
    bool is_parsed = site->literal && site->tree->node_count > 0;
    const char *wrong = is_parsed ? NULL : lm_formula_parse(site->tree, text, site->names);
    if (!wrong) wrong = lm_formula_bind(formula, site->tree, site->names, operands);
    if (!wrong) return NULL;
    const char *slash = strrchr(site->file, '/');
    snprintf(line, sizeof line, "%s:%d: the formula is wrong: %s; correct it and build again",
             slash ? slash + 1 : site->file, site->line, wrong);
    return line;
}

void lm_compute(lm_device *device, const lm_formula_site *site, const char *text, const lm_operand *operands) {
    lm_formula formula;
    if (device->failure) return;
    device->failure = compile(&formula, site, text, operands);
    if (!device->failure && formula.rows * formula.cols > 0) device->compute(device, &formula, 1);
}

void lm_formula_list_add(lm_formula_list *list, const lm_formula_site *site, const char *text,
                         const lm_operand *operands) {
    if (list->count == LM_LISTED_FORMULAS) lm_formula_list_run(list);
    lm_formula *formula = &list->formulas[list->count];
    if (list->device->failure) return;
    list->device->failure = compile(formula, site, text, operands);
    if (!list->device->failure && formula->rows * formula->cols > 0) list->count++;
}

void lm_formula_list_run(lm_formula_list *list) {
    if (list->count > 0) list->device->compute(list->device, list->formulas, list->count);
    list->count = 0;
}

/* The linker defines these two, unless the program has no formula. */
extern const lm_formula_site *const first_site[] __asm__("__start_lm_formula_sites") __attribute__((weak));
extern const lm_formula_site *const sites_end[] __asm__("__stop_lm_formula_sites") __attribute__((weak));

/* Each site is also compiled, for single elements and for numbers that fold to nothing special, to find whether it
 * exceeds a limit. */
const char *lm_formulas_check(void) {
    for (const lm_formula_site *const *site = first_site; site != sites_end; site++) {
        lm_formula formula;
        lm_operand operands[LM_FORMULA_OPERANDS];
        for (int i = 0; (*site)->names[i].name; i++)
            operands[i] = (*site)->names[i].is_tensor ? lm_tensor_operand((lm_tensor){&formula, LM_F32, 1, 1, 1})
                                                      : lm_number_operand(1 / (M_PI + i));
        const char *wrong = (*site)->literal ? compile(&formula, *site, (*site)->literal, operands) : NULL;
        if (wrong) return wrong;
    }
    return NULL;
}
