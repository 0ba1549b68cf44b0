/* This is what both formats share: the errors, the choice of a column, and the way from Arrow's arrays to rows. */
#pragma once

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/record_batch.h>
#include <parquet/exception.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>

extern "C" {
#include "common/formats/arrow/module.h"
}

namespace lm_arrow {

using arrow::Type;
using std::shared_ptr;
using std::string;
using std::string_view;

constexpr int LISTED_COLUMNS = 30, QUOTED_BYTES = 100;
constexpr char COPY_AGAIN[] = "; download or copy the file again";

/* A refusal has its cause and its remedy, without the file's name. */
struct refusal : std::runtime_error {
    using runtime_error::runtime_error;
};

struct missing_column : refusal {
    using refusal::refusal;
};

struct stream_cut : refusal {
    using refusal::refusal;
};

inline void check(const arrow::Status &status) {
    if (!status.ok()) throw parquet::ParquetStatusException(status);
}

template <class T> T checked(arrow::Result<T> result) {
    check(result.status());
    return std::move(result).ValueUnsafe();
}

/* A cell is one value of an array. The library's quick validation passes offsets and indices that point anywhere, and
 * its full one would read a whole record batch at once and refuse invalid UTF-8. So each is checked as it is used. */
struct cell {
    const arrow::Array *array;
    int64_t index;

    template <class T> const T &as() const {
        return static_cast<const T &>(*array);
    }
    bool is_null() const {
        return array->IsNull(index);
    }
};

inline void check_range(int64_t start, int64_t count, int64_t limit) {
    if (start < 0 || count < 0 || start > limit - count)
        check(arrow::Status::Invalid("a value lies outside its buffer"));
}

/* This gives the value that a dictionary's index or an extension type stands for. */
inline cell resolved(cell value) {
    while (!value.is_null()) {
        if (value.array->type_id() == Type::EXTENSION) {
            value.array = value.as<arrow::ExtensionArray>().storage().get();
        } else if (value.array->type_id() == Type::DICTIONARY) {
            const auto &encoded = value.as<arrow::DictionaryArray>();
            value = {encoded.dictionary().get(), encoded.GetValueIndex(value.index)};
            check_range(value.index, 1, value.array->length());
        } else {
            break;
        }
    }
    return value;
}

inline const arrow::DataType &resolved(const arrow::DataType &stored) {
    for (const arrow::DataType *type = &stored;;) {
        if (type->id() == Type::EXTENSION)
            type = static_cast<const arrow::ExtensionType *>(type)->storage_type().get();
        else if (type->id() == Type::DICTIONARY)
            type = static_cast<const arrow::DictionaryType *>(type)->value_type().get();
        else
            return *type;
    }
}

inline bool holds_string(Type::type id) {
    return id == Type::STRING || id == Type::LARGE_STRING || id == Type::STRING_VIEW;
}

/* Older writers, such as Impala, store text as binary. */
inline bool holds_text(Type::type id) {
    return holds_string(id) || id == Type::BINARY || id == Type::LARGE_BINARY || id == Type::BINARY_VIEW;
}

inline bool holds_integer(Type::type id) {
    return arrow::is_integer(id) || id == Type::BOOL;
}

inline bool holds_list(Type::type id) {
    return id == Type::LIST || id == Type::LARGE_LIST || id == Type::FIXED_SIZE_LIST || id == Type::LIST_VIEW ||
           id == Type::LARGE_LIST_VIEW;
}

template <class Strings> string_view text_between_offsets(cell value) {
    const auto &strings = value.as<Strings>();
    int64_t start = strings.value_offset(value.index), end = strings.value_offset(value.index + 1);
    check_range(start, 0, std::max<int64_t>(end, -1));
    check_range(start, end - start, strings.value_data() ? strings.value_data()->size() : 0);
    return strings.GetView(value.index);
}

inline string_view text_of(cell value) {
    Type::type id = value.array->type_id();
    if (id == Type::STRING || id == Type::BINARY) return text_between_offsets<arrow::BinaryArray>(value);
    if (id == Type::LARGE_STRING || id == Type::LARGE_BINARY)
        return text_between_offsets<arrow::LargeBinaryArray>(value);
    const auto &strings = value.as<arrow::BinaryViewArray>();
    const auto &view = strings.raw_values()[value.index];
    check_range(0, view.size(), INT32_MAX);
    if (!view.is_inline()) {
        const auto &buffers = strings.data()->buffers; /* The first two hold the nulls and the views. */
        check_range(view.ref.buffer_index, 1, static_cast<int64_t>(buffers.size()) - 2);
        check_range(view.ref.offset, view.size(), buffers[view.ref.buffer_index + 2]->size());
    }
    return strings.GetView(value.index);
}

struct items {
    const arrow::Array *array;
    int64_t start, count;
};

template <class Lists> items items_in(cell value) {
    const auto &lists = value.as<Lists>();
    items found = {lists.values().get(), lists.value_offset(value.index), lists.value_length(value.index)};
    check_range(found.start, found.count, found.array->length());
    return found;
}

inline items items_of(cell list) {
    switch (list.array->type_id()) {
    case Type::LIST: return items_in<arrow::ListArray>(list);
    case Type::LARGE_LIST: return items_in<arrow::LargeListArray>(list);
    case Type::LIST_VIEW: return items_in<arrow::ListViewArray>(list);
    case Type::LARGE_LIST_VIEW: return items_in<arrow::LargeListViewArray>(list);
    default: return items_in<arrow::FixedSizeListArray>(list);
    }
}

template <class Integer> void widen(int64_t *out, items from) {
    std::copy_n(from.array->data()->GetValues<Integer>(1) + from.start, from.count, out);
}

inline void read_integers(int64_t *out, items from) {
    switch (from.array->type_id()) {
    case Type::BOOL:
        for (int64_t i = 0; i < from.count; i++)
            out[i] = static_cast<const arrow::BooleanArray *>(from.array)->Value(from.start + i);
        return;
    case Type::INT8: return widen<int8_t>(out, from);
    case Type::UINT8: return widen<uint8_t>(out, from);
    case Type::INT16: return widen<int16_t>(out, from);
    case Type::UINT16: return widen<uint16_t>(out, from);
    case Type::INT32: return widen<int32_t>(out, from);
    case Type::UINT32: return widen<uint32_t>(out, from);
    default: return widen<int64_t>(out, from);
    }
}

/* Other bytes pass unchanged, so the reader of the JSON finds invalid UTF-8. */
inline void append_quoted(string &json, string_view text) {
    json += '"';
    for (char byte : text) {
        std::array<char, 8> escape{byte};
        if (byte == '"' || byte == '\\' || static_cast<uint8_t>(byte) < ' ')
            snprintf(escape.data(), escape.size(), "\\u%04x", byte);
        json += escape.data();
    }
    json += '"';
}

inline void append_real(string &json, double number) {
    std::array<char, 32> digits{};
    snprintf(digits.data(), digits.size(), "%.17g", number);
    json += std::isfinite(number) ? digits.data() : "null";
}

/* The library limits how deeply a schema is nested. */
inline void append_json(string &json, cell stored) { /* NOLINT(misc-no-recursion) */
    cell value = resolved(stored);
    Type::type id = value.is_null() ? Type::NA : value.array->type_id();
    if (holds_string(id)) {
        append_quoted(json, text_of(value));
    } else if (arrow::is_integer(id)) {
        int64_t number = 0;
        read_integers(&number, {value.array, value.index, 1});
        json += std::to_string(number);
    } else if (id == Type::DOUBLE || id == Type::FLOAT) {
        append_real(json, id == Type::DOUBLE ? value.as<arrow::DoubleArray>().Value(value.index)
                                             : value.as<arrow::FloatArray>().Value(value.index));
    } else if (id == Type::BOOL) {
        json += value.as<arrow::BooleanArray>().Value(value.index) ? "true" : "false";
    } else if (holds_list(id)) {
        items list = items_of(value);
        json += '[';
        for (int64_t i = 0; i < list.count; i++)
            append_json(json += i > 0 ? "," : "", {list.array, list.start + i});
        json += ']';
    } else if (id == Type::STRUCT) {
        const auto &members = value.as<arrow::StructArray>();
        json += '{';
        for (int i = 0; i < members.num_fields(); i++) {
            cell member = {members.field(i).get(), value.index};
            if (member.is_null()) continue; /* A table has a null where a JSON record had no such key. */
            append_quoted(json += json.back() == '{' ? "" : ",", members.type()->field(i)->name());
            append_json(json += ':', member);
        }
        json += '}';
    } else {
        json += "null";
    }
}

inline string quoted(const string &name) {
    return '"' + name.substr(0, QUOTED_BYTES) + '"';
}

inline string list_columns(const arrow::Schema &schema) {
    string names;
    for (int i = 0; i < std::min(schema.num_fields(), LISTED_COLUMNS) && names.size() < sizeof(lm_error) / 2; i++)
        names += (i > 0 ? ", " : "") + quoted(schema.field(i)->name());
    return names.empty() ? "none" : schema.num_fields() > LISTED_COLUMNS ? names + ", ..." : names;
}

/* This returns the index of the wanted column, whose type it checks. */
inline int find_column(const arrow::Schema &schema, const lm_table_request &request) {
    std::vector<int> found = schema.GetAllFieldIndices(request.column);
    string remedy = " (the columns are " + list_columns(schema) + "); " + request.remedy;
    if (found.empty()) throw missing_column("there is no column " + quoted(request.column) + remedy);
    int index = *std::max_element(found.begin(), found.end());
    const arrow::DataType &type = resolved(*schema.field(index)->type());
    bool wants_text = request.kind == LM_ROWS_OF_TEXT;
    if (wants_text ? holds_text(type.id()) : holds_list(type.id()) && holds_integer(type.field(0)->type()->id()))
        return index;
    throw refusal("the column " + quoted(request.column) + " holds " + type.ToString().substr(0, QUOTED_BYTES) +
                  (wants_text ? ", not strings" : ", not lists of integers") + remedy);
}

/* A row source gives the rows of one group after another. A group is a row group or a record batch. */
class row_source {
  public:
    row_source() = default;
    row_source(const row_source &) = delete;
    row_source &operator=(const row_source &) = delete;
    virtual ~row_source() = default;

    /* This is called for each group in order, and returns its number of rows, or -1 after the last group. */
    virtual int64_t start_group(int64_t group, bool is_skipped) = 0;
    virtual void read_row(lm_table_row &row) = 0;

    int64_t groups = 0;
};

/* This gives the rows of record batches that hold the wanted column alone, or all columns for JSON. */
class batch_rows {
  public:
    explicit batch_rows(lm_row_kind row_kind) : kind(row_kind) {}

    void start(const shared_ptr<arrow::RecordBatch> &batch) {
        index = 0;
        values = nullptr;
        if (!batch) return;
        check(batch->Validate());
        values = kind == LM_ROWS_AS_JSON ? checked(batch->ToStructArray()) : batch->column(0);
    }

    bool is_used_up() const {
        return !values || index == values->length();
    }

    void read(lm_table_row &row) {
        cell value = resolved({values.get(), index++});
        row.is_null = value.is_null();
        if (row.is_null) return;
        if (kind == LM_ROWS_OF_IDS) return read_ids(row, items_of(value));
        json.clear();
        if (kind == LM_ROWS_AS_JSON) append_json(json, value);
        string_view text = kind == LM_ROWS_AS_JSON ? string_view(json) : text_of(value);
        row.text = reinterpret_cast<const uint8_t *>(text.data());
        row.count = static_cast<int64_t>(text.size());
    }

  private:
    void read_ids(lm_table_row &row, items list) {
        for (int64_t i = 0; list.array->data()->MayHaveNulls() && i < list.count; i++)
            row.is_null |= list.array->IsNull(list.start + i);
        if (row.is_null || list.count == 0) return;
        ids.resize(list.count);
        read_integers(ids.data(), list);
        row.ids = ids.data();
        row.count = list.count;
    }

    lm_row_kind kind;
    shared_ptr<arrow::Array> values;
    int64_t index = 0;
    std::vector<int64_t> ids;
    string json;
};

} // namespace lm_arrow
