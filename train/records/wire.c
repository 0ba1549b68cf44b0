#include "train/records/wire.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };

static void put(lm_wire *wire, const void *data, int64_t bytes) {
    if (bytes == 0) return;
    wire->data = lm_grow(wire->data, &wire->capacity, wire->bytes + bytes, 1);
    memcpy(wire->data + wire->bytes, data, (size_t)bytes);
    wire->bytes += bytes;
}

static void put_varint(lm_wire *wire, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        put(wire, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    put(wire, &(uint8_t){(uint8_t)value}, 1);
}

uint64_t lm_wire_read_varint(const uint8_t *data, int64_t bytes) {
    uint64_t value = 0;
    for (int i = 0; i < bytes && i < 10; i++) {
        value |= (uint64_t)(data[i] & 0x7f) << 7 * i;
        if (data[i] < 0x80) break;
    }
    return value;
}

static void put_field(lm_wire *message, int field, int type, const void *data, int64_t bytes) {
    put_varint(message, (uint64_t)(field << 3 | type));
    if (type == DELIMITED) put_varint(message, (uint64_t)bytes);
    put(message, data, bytes);
}

void lm_wire_integer(lm_wire *message, int field, uint64_t value) {
    put_field(message, field, VARINT, NULL, 0);
    put_varint(message, value);
}

void lm_wire_float(lm_wire *message, int field, float value) {
    put_field(message, field, FIXED32, &value, sizeof value);
}

void lm_wire_double(lm_wire *message, int field, double value) {
    put_field(message, field, FIXED64, &value, sizeof value);
}

void lm_wire_string(lm_wire *message, int field, const char *text) {
    put_field(message, field, DELIMITED, text, (int64_t)strlen(text));
}

void lm_wire_nest(lm_wire *message, int field, lm_wire *inner) {
    put_field(message, field, DELIMITED, inner->data, inner->bytes);
    lm_wire_free(inner);
}

void lm_wire_free(lm_wire *wire) {
    free(wire->data);
    *wire = (lm_wire){0};
}

/* CRC-32C, rotated and offset as TFRecord wants it. An update has some 200 bytes, so a bit at a time will do. */
static uint32_t checksum(const void *data, int64_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (int64_t i = 0; i < bytes; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8u;
}

static void put_checked(lm_wire *records, const void *data, int64_t bytes) {
    put(records, data, bytes);
    put(records, &(uint32_t){checksum(data, bytes)}, sizeof(uint32_t));
}

void lm_wire_frame(lm_wire *records, lm_wire *inner) {
    put_checked(records, &inner->bytes, sizeof inner->bytes);
    put_checked(records, inner->data, inner->bytes);
    lm_wire_free(inner);
}

bool lm_wire_is_sound(const uint8_t *message, int64_t bytes) {
    uint32_t stored;
    memcpy(&stored, message + bytes, sizeof stored);
    return stored == checksum(message, bytes);
}

bool lm_wire_read_head(uint64_t *length, const uint8_t head[LM_RECORD_HEAD_BYTES]) {
    memcpy(length, head, sizeof *length);
    return *length <= UINT32_MAX && lm_wire_is_sound(head, sizeof *length);
}
