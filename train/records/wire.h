/* The two encodings under an event file: protocol buffers' fields, and TFRecord's frames. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Zeroed means empty. */
typedef struct {
    uint8_t *data;
    int64_t bytes, capacity;
} lm_wire;

void lm_wire_integer(lm_wire *message, int field, uint64_t value);
void lm_wire_float(lm_wire *message, int field, float value);
void lm_wire_double(lm_wire *message, int field, double value);
void lm_wire_string(lm_wire *message, int field, const char *text);
/* Both leave `inner` empty. */
void lm_wire_nest(lm_wire *message, int field, lm_wire *inner);
void lm_wire_frame(lm_wire *records, lm_wire *inner);
void lm_wire_free(lm_wire *wire);

/* A record is a length of 8 bytes, its checksum of 4, the message, and its checksum of 4. */
enum { LM_RECORD_HEAD_BYTES = 12, LM_RECORD_TAIL_BYTES = 4 };

/* Whether a record starts here, by the checksum of its length. */
bool lm_wire_read_head(uint64_t *length, const uint8_t head[LM_RECORD_HEAD_BYTES]);
/* Whether the checksum after the message is right. */
bool lm_wire_is_sound(const uint8_t *message, int64_t bytes);
uint64_t lm_wire_read_varint(const uint8_t *data, int64_t bytes);
