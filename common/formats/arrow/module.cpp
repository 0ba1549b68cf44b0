/* This module reads the rows of Parquet and Arrow files through Apache Arrow's library. A row source walks one file,
 * and the functions at the end turn every exception into a status and one line. */
extern "C" {
#include "common/formats/arrow/module.h"
}

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/dictionary.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/column_reader.h>
#include <parquet/exception.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace {

using arrow::Type;
using std::shared_ptr;
using std::string;
using std::string_view;

constexpr int64_t READ_BUFFER_BYTES = 256 << 10, RESIDENT_BYTES = 4 << 20, MESSAGES_RESIDENT = 8;
constexpr int ROWS_AT_A_TIME = 64, LISTED_COLUMNS = 30, QUOTED_BYTES = 100;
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

void check(const arrow::Status &status) {
    if (!status.ok()) throw parquet::ParquetStatusException(status);
}

template <class T> T checked(arrow::Result<T> result) {
    check(result.status());
    return std::move(result).ValueUnsafe();
}

/* The library's default allocator keeps what is freed, and hides it from the sanitizers. */
arrow::MemoryPool *pool() {
    return arrow::system_memory_pool();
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

void check_range(int64_t start, int64_t count, int64_t limit) {
    if (start < 0 || count < 0 || start > limit - count)
        check(arrow::Status::Invalid("a value lies outside its buffer"));
}

/* This gives the value that a dictionary's index or an extension type stands for. */
cell resolved(cell value) {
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

const arrow::DataType &resolved(const arrow::DataType &stored) {
    for (const arrow::DataType *type = &stored;;) {
        if (type->id() == Type::EXTENSION)
            type = static_cast<const arrow::ExtensionType *>(type)->storage_type().get();
        else if (type->id() == Type::DICTIONARY)
            type = static_cast<const arrow::DictionaryType *>(type)->value_type().get();
        else
            return *type;
    }
}

bool holds_string(Type::type id) {
    return id == Type::STRING || id == Type::LARGE_STRING || id == Type::STRING_VIEW;
}

/* Older writers, such as Impala, store text as binary. */
bool holds_text(Type::type id) {
    return holds_string(id) || id == Type::BINARY || id == Type::LARGE_BINARY || id == Type::BINARY_VIEW;
}

bool holds_integer(Type::type id) {
    return arrow::is_integer(id) || id == Type::BOOL;
}

bool holds_list(Type::type id) {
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

string_view text_of(cell value) {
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

items items_of(cell list) {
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

void read_integers(int64_t *out, items from) {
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
void append_quoted(string &json, string_view text) {
    json += '"';
    for (char byte : text) {
        std::array<char, 8> escape{byte};
        if (byte == '"' || byte == '\\' || static_cast<uint8_t>(byte) < ' ')
            snprintf(escape.data(), escape.size(), "\\u%04x", byte);
        json += escape.data();
    }
    json += '"';
}

void append_real(string &json, double number) {
    std::array<char, 32> digits{};
    snprintf(digits.data(), digits.size(), "%.17g", number);
    json += std::isfinite(number) ? digits.data() : "null";
}

/* The library limits how deeply a schema is nested. */
void append_json(string &json, cell stored) { /* NOLINT(misc-no-recursion) */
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

string quoted(const string &name) {
    return '"' + name.substr(0, QUOTED_BYTES) + '"';
}

string list_columns(const arrow::Schema &schema) {
    string names;
    for (int i = 0; i < std::min(schema.num_fields(), LISTED_COLUMNS) && names.size() < sizeof(lm_error) / 2; i++)
        names += (i > 0 ? ", " : "") + quoted(schema.field(i)->name());
    return names.empty() ? "none" : schema.num_fields() > LISTED_COLUMNS ? names + ", ..." : names;
}

/* This returns the index of the wanted column, whose type it checks. */
int find_column(const arrow::Schema &schema, const lm_table_request &request) {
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

/* Without a buffered stream, the library would read a column's whole row group at once. */
class parquet_rows : public row_source {
  public:
    explicit parquet_rows(const lm_table_request &request) : kind(request.kind), rows(request.kind) {
        parquet::ReaderProperties reading(pool());
        reading.enable_buffered_stream();
        reading.set_buffer_size(READ_BUFFER_BYTES);
        reading.set_page_checksum_verification(true);
        parquet::ArrowReaderProperties converting(false);
        converting.set_pre_buffer(false);
        converting.set_batch_size(ROWS_AT_A_TIME);
        auto stored = checked(arrow::io::ReadableFile::Open(request.path, pool()));
        check_end(*stored);
        parquet::arrow::FileReaderBuilder builder;
        check(builder.Open(stored, reading));
        file = checked(builder.memory_pool(pool())->properties(converting)->Build());
        groups = file->num_row_groups();
        choose_leaves(request);
    }

    int64_t start_group(int64_t group, bool is_skipped) override {
        if (group >= groups) return -1;
        auto reader = file->parquet_reader()->RowGroup(static_cast<int>(group));
        int64_t row_count = reader->metadata()->num_rows();
        check_range(0, row_count, INT64_MAX / (groups + 1));
        if (is_skipped || row_count == 0) return row_count;
        if (kind == LM_ROWS_OF_TEXT) {
            column = nullptr;
            column = std::static_pointer_cast<parquet::ByteArrayReader>(reader->Column(leaves[0]));
            level_count = next_level = 0;
        } else {
            batches = checked(file->GetRecordBatchReader({static_cast<int>(group)}, leaves));
            rows.start(nullptr);
        }
        return row_count;
    }

    void read_row(lm_table_row &row) override {
        if (kind == LM_ROWS_OF_TEXT) return read_text(row);
        if (rows.is_used_up()) rows.start(checked(batches->Next()));
        if (rows.is_used_up()) refuse_short_group();
        rows.read(row);
    }

  private:
    static void check_end(arrow::io::ReadableFile &stored) {
        constexpr int64_t MAGIC_BYTES = 4;
        int64_t bytes = checked(stored.GetSize());
        if (bytes <= MAGIC_BYTES || checked(stored.ReadAt(bytes - MAGIC_BYTES, MAGIC_BYTES))->ToString() != "PAR1")
            throw refusal("byte " + std::to_string(bytes) + ": the Parquet file is truncated, and has no footer" +
                          COPY_AGAIN);
    }

    static void refuse_short_group() {
        check(arrow::Status::Invalid("a row group has fewer rows than it states"));
    }

    /* A nested column is stored as several leaves. */
    void choose_leaves(const lm_table_request &request) {
        shared_ptr<arrow::Schema> schema;
        check(file->GetSchema(&schema));
        const parquet::SchemaDescriptor &stored = *file->parquet_reader()->metadata()->schema();
        const parquet::schema::Node *wanted =
            kind == LM_ROWS_AS_JSON ? nullptr : stored.group_node()->field(find_column(*schema, request)).get();
        for (int i = 0; i < stored.num_columns(); i++)
            if (!wanted || stored.GetColumnRoot(i) == wanted) leaves.push_back(i);
        if (kind != LM_ROWS_OF_TEXT) return;
        if (leaves.size() != 1 || stored.Column(leaves[0])->physical_type() != parquet::Type::BYTE_ARRAY)
            check(arrow::Status::Invalid("the column is not stored as its schema states"));
        defined_level = stored.Column(leaves[0])->max_definition_level();
    }

    /* The column reader hands out strings where they lie in its page, whichever Arrow type they were written from. */
    void read_text(lm_table_row &row) {
        if (next_level == level_count) {
            int64_t value_count = 0;
            level_count = column->ReadBatch(ROWS_AT_A_TIME, levels.data(), nullptr, strings.data(), &value_count);
            next_level = next_string = 0;
            int64_t defined = std::count(levels.begin(), levels.begin() + level_count, defined_level);
            if (level_count == 0 || value_count != defined) refuse_short_group();
        }
        row.is_null = levels[next_level++] != defined_level;
        if (row.is_null) return;
        row.text = strings[next_string].ptr;
        row.count = strings[next_string++].len;
    }

    lm_row_kind kind;
    std::unique_ptr<parquet::arrow::FileReader> file;
    std::vector<int> leaves;

    shared_ptr<parquet::ByteArrayReader> column;
    std::array<int16_t, ROWS_AT_A_TIME> levels{}; /* They stay 0 for a column that cannot be null. */
    std::array<parquet::ByteArray, ROWS_AT_A_TIME> strings;
    int16_t defined_level = 0;
    int64_t level_count = 0, next_level = 0, next_string = 0;

    std::unique_ptr<arrow::RecordBatchReader> batches;
    batch_rows rows;
};

/* An Arrow file is mapped, so that only the pages of the wanted column are read, however large a record batch is. */
class mapped_file {
  public:
    explicit mapped_file(const char *path)
        : file(checked(arrow::io::ReadableFile::Open(path, pool()))), bytes(checked(file->GetSize())) {
        map(0);
    }
    mapped_file(const mapped_file &) = delete;
    mapped_file &operator=(const mapped_file &) = delete;
    ~mapped_file() {
        munmap(address, bytes);
    }

    shared_ptr<arrow::Buffer> content() const {
        return std::make_shared<arrow::Buffer>(static_cast<const uint8_t *>(address), bytes);
    }

    /* Mapping the file over itself keeps every pointer valid, and gives back the pages and their page tables. */
    void release_pages() {
        map(MAP_FIXED);
    }

  private:
    void map(int flags) {
        void *mapped = mmap(address, bytes, PROT_READ, MAP_PRIVATE | flags, file->file_descriptor(), 0);
        if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map the file");
        address = mapped;
    }

    shared_ptr<arrow::io::ReadableFile> file;
    int64_t bytes;
    void *address = nullptr;
};

/* The library takes a stream that stops between two messages for whole. This notes whether it asked for more bytes than
 * there were, which it does not if it meets the end-of-stream marker. */
class stream_input : public arrow::io::InputStream {
  public:
    stream_input(const lm_table_request &from, shared_ptr<arrow::Buffer> mapped)
        : request(from), content(std::move(mapped)) {}

    arrow::Status Close() override {
        return arrow::Status::OK();
    }
    bool closed() const override {
        return false;
    }
    arrow::Result<int64_t> Tell() const override {
        return position;
    }

    arrow::Result<int64_t> Read(int64_t bytes, void *out) override {
        if (!content) return advance(request.read(request.context, out, bytes), bytes);
        shared_ptr<arrow::Buffer> part = slice(bytes);
        memcpy(out, part->data(), part->size());
        return part->size();
    }

    arrow::Result<shared_ptr<arrow::Buffer>> Read(int64_t bytes) override {
        if (content) return slice(bytes);
        ARROW_ASSIGN_OR_RAISE(shared_ptr<arrow::Buffer> buffer, arrow::AllocateBuffer(bytes, pool()));
        return arrow::SliceBuffer(buffer, 0, *Read(bytes, buffer->mutable_data()));
    }

    /* This judges the result of reading a message. */
    void check_message(const arrow::Status &status, bool is_end) {
        if (ran_out) throw cut("truncated");
        check(status);
        uint8_t next = 0;
        if (is_end && *Read(1, &next) > 0) throw cut("followed by something else");
    }

  private:
    int64_t advance(int64_t got, int64_t asked) {
        ran_out |= got < asked;
        position += got;
        return got;
    }

    shared_ptr<arrow::Buffer> slice(int64_t bytes) {
        int64_t start = position;
        return arrow::SliceBuffer(content, start,
                                  advance(std::clamp<int64_t>(bytes, 0, content->size() - start), bytes));
    }

    stream_cut cut(const string &how) const {
        return stream_cut{"byte " + std::to_string(position) + ": the Arrow stream is " + how + COPY_AGAIN};
    }

    const lm_table_request &request;
    shared_ptr<arrow::Buffer> content; /* It is null for a stream that comes from request.read. */
    int64_t position = 0;
    bool ran_out = false;
};

class empty_pool : public arrow::MemoryPool {
  public:
    arrow::Status Allocate(int64_t bytes, int64_t alignment, uint8_t **out) override {
        return bytes == 0 ? pool()->Allocate(0, alignment, out) : arrow::Status::OutOfMemory("the pool is empty");
    }
    arrow::Status Reallocate(int64_t, int64_t bytes, int64_t alignment, uint8_t **out) override {
        return Allocate(bytes, alignment, out);
    }
    void Free(uint8_t *buffer, int64_t bytes, int64_t alignment) override {
        pool()->Free(buffer, bytes, alignment);
    }
    int64_t bytes_allocated() const override {
        return 0;
    }
    int64_t total_bytes_allocated() const override {
        return 0;
    }
    int64_t num_allocations() const override {
        return 0;
    }
    string backend_name() const override {
        return "empty";
    }
};

class arrow_rows : public row_source {
  public:
    arrow_rows(const lm_table_request &request, lm_table_format format) : rows(request.kind) {
        options.memory_pool = pool();
        options.use_threads = false;
        if (!request.read) mapped = std::make_unique<mapped_file>(request.path);
        if (format == LM_ARROW_FILE)
            open_file(request);
        else
            open_stream(request);
    }

    int64_t start_group(int64_t group, bool) override {
        rows.start(nullptr);
        if (mapped && group % MESSAGES_RESIDENT == 0) mapped->release_pages();
        shared_ptr<arrow::RecordBatch> batch;
        if (stream) {
            arrow::Status status = stream->ReadNext(&batch);
            input->check_message(status, !batch);
        } else if (group < groups) {
            batch = read_from_file(static_cast<int>(group));
        }
        rows.start(batch);
        return batch ? batch->num_rows() : -1;
    }

    void read_row(lm_table_row &row) override {
        if (mapped && touched_bytes > RESIDENT_BYTES) {
            mapped->release_pages();
            touched_bytes = 0;
        }
        rows.read(row);
        touched_bytes += (row.ids ? row.count : 1) * static_cast<int64_t>(sizeof(int64_t)) + row.count;
    }

  private:
    void choose_column(const arrow::Schema &schema, const lm_table_request &request) {
        if (request.kind != LM_ROWS_AS_JSON) options.included_fields = {find_column(schema, request)};
    }

    void open_file(const lm_table_request &request) {
        string_view content(*mapped->content()), magic = "ARROW1";
        if (content.substr(content.size() - magic.size()) != magic)
            throw refusal("byte " + std::to_string(content.size()) +
                          ": the Arrow file is truncated, and has no footer" + COPY_AGAIN);
        auto stored = std::make_shared<arrow::io::BufferReader>(mapped->content());
        choose_column(*checked(arrow::ipc::RecordBatchFileReader::Open(stored, options))->schema(), request);
        file = checked(arrow::ipc::RecordBatchFileReader::Open(stored, options));
        groups = file->num_record_batches();
        if (options.included_fields.empty()) return;
        arrow::ipc::IpcReadOptions without_copies = options;
        without_copies.included_fields.clear();
        without_copies.memory_pool = &no_memory;
        in_place = arrow::ipc::RecordBatchFileReader::Open(stored, without_copies).ValueOr(nullptr);
    }

    /* Asked for one column of a file, the library copies it. Asked for all, it points into the mapping and reads none,
     * unless they are compressed. It then needs memory, which `in_place` is denied. */
    shared_ptr<arrow::RecordBatch> read_from_file(int index) {
        if (in_place) {
            auto whole = in_place->ReadRecordBatch(index);
            if (whole.ok()) return checked((*whole)->SelectColumns(options.included_fields));
            in_place = nullptr;
        }
        return checked(file->ReadRecordBatch(index));
    }

    /* This replays the schema's message, which was read to choose the column, and goes on with the stream. */
    struct replayed_messages : arrow::ipc::MessageReader {
        arrow::Result<std::unique_ptr<arrow::ipc::Message>> ReadNextMessage() override {
            if (first) return std::move(first);
            return rest->ReadNextMessage();
        }
        std::unique_ptr<arrow::ipc::Message> first;
        std::unique_ptr<arrow::ipc::MessageReader> rest;
    };

    static std::unique_ptr<arrow::ipc::Message> next_message(arrow::ipc::MessageReader &messages, stream_input &from) {
        auto message = messages.ReadNextMessage();
        from.check_message(message.status(), message.ok() && !*message);
        return checked(std::move(message));
    }

    void open_stream(const lm_table_request &request) {
        input = std::make_unique<stream_input>(request, mapped ? mapped->content() : nullptr);
        auto messages = std::make_unique<replayed_messages>();
        messages->rest = arrow::ipc::MessageReader::Open(input.get());
        messages->first = next_message(*messages->rest, *input);
        if (!messages->first || messages->first->type() != arrow::ipc::MessageType::SCHEMA)
            check(arrow::Status::Invalid("the stream starts with no schema"));
        arrow::ipc::DictionaryMemo dictionaries;
        choose_column(*checked(arrow::ipc::ReadSchema(*messages->first, &dictionaries)), request);
        stream = checked(arrow::ipc::RecordBatchStreamReader::Open(std::move(messages), options));
        if (mapped) count_batches(request);
    }

    /* A stream has no footer, so this steps through its messages, without touching their bodies. */
    void count_batches(const lm_table_request &request) {
        stream_input from(request, mapped->content());
        auto messages = arrow::ipc::MessageReader::Open(&from);
        try {
            for (int64_t count = 1; auto message = next_message(*messages, from); count++) {
                groups += message->type() == arrow::ipc::MessageType::RECORD_BATCH;
                if (count % MESSAGES_RESIDENT == 0) mapped->release_pages();
            }
        } catch (const stream_cut &) {
            if (!request.allows_cut) throw;
        }
    }

    std::unique_ptr<mapped_file> mapped;
    int64_t touched_bytes = 0;
    arrow::ipc::IpcReadOptions options;
    empty_pool no_memory;
    shared_ptr<arrow::ipc::RecordBatchFileReader> file, in_place;
    std::unique_ptr<stream_input> input;
    shared_ptr<arrow::ipc::RecordBatchStreamReader> stream;
    batch_rows rows;
};

} // namespace

struct lm_arrow_reader {
    lm_table_request request;
    lm_table_format format;
    std::unique_ptr<row_source> source;
    int64_t first_group = 0, end_group = INT64_MAX;
    int64_t group = -1, group_rows = 0, rows_left = 0; /* These describe the current group. */
    int64_t rows_before = 0;                           /* This many rows of the file were read or skipped. */
};

namespace {

/* The library's messages may have several lines, and may quote a damaged file. */
lm_status report(lm_error *err, lm_status status, const char *path, const char *start, const char *cause = "",
                 const char *remedy = "") noexcept {
    constexpr size_t CAUSE_BYTES = 200;
    snprintf(err->message, sizeof err->message, "%s: %s%.*s%s", path, start,
             static_cast<int>(std::min(strcspn(cause, "\n"), CAUSE_BYTES)), cause, remedy);
    for (char *at = err->message; *at; at++)
        if (static_cast<uint8_t>(*at) < ' ') *at = '?';
    return status;
}

/* This must be called while an exception is being handled. What the machine caused is a failure, so a job tries again.
 */
lm_status report_exception(lm_error *err, const char *path, lm_table_format format) noexcept {
    const char *damaged = format == LM_PARQUET ? "the Parquet data is damaged (" : "the Arrow data is damaged (";
    const char *remedy = "); download or copy the file again";
    const char *no_memory = "there is no memory for a page or a record batch; allow the job more, or check the file";
    try {
        throw;
    } catch (const refusal &refused) {
        return report(err, LM_BAD_INPUT, path, refused.what());
    } catch (const parquet::ParquetStatusException &failure) {
        const arrow::Status &status = failure.status();
        const char *cause = status.message().c_str();
        if (status.IsOutOfMemory()) return report(err, LM_FAILED, path, no_memory);
        if (status.detail() && strcmp(status.detail()->type_id(), "arrow::ErrnoDetail") == 0)
            return report(err, LM_FAILED, path, "", failure.what());
        if (status.IsNotImplemented())
            return report(err, LM_BAD_INPUT, path, "this build of Apache Arrow cannot read the file (", cause,
                          "); copy it again, or build lmsuite with a newer Arrow");
        return report(err, LM_BAD_INPUT, path, damaged, cause, remedy);
    } catch (const std::bad_alloc &) {
        return report(err, LM_FAILED, path, no_memory);
    } catch (const std::system_error &failure) {
        return report(err, LM_FAILED, path, failure.what());
    } catch (const std::exception &failure) {
        return report(err, LM_BAD_INPUT, path, damaged, failure.what(), remedy);
    } catch (...) {
        return report(err, LM_BAD_INPUT, path, damaged, "the library gives no cause", remedy);
    }
}

lm_status open_reader(lm_arrow_reader **reader, int64_t *groups, lm_table_format format,
                      const lm_table_request *request, lm_error *err) noexcept {
    try {
        std::unique_ptr<lm_arrow_reader> made(new lm_arrow_reader{*request, format});
        if (format == LM_PARQUET)
            made->source = std::make_unique<parquet_rows>(made->request);
        else
            made->source = std::make_unique<arrow_rows>(made->request, format);
        *groups = made->source->groups;
        *reader = made.release();
        return LM_OK;
    } catch (const missing_column &) {
        return request->is_optional ? LM_OK : report_exception(err, request->path, format);
    } catch (...) {
        return report_exception(err, request->path, format);
    }
}

/* A selection that reaches the last group reads on to the end, where a stream may turn out to be cut. */
void select_groups(lm_arrow_reader *reader, int64_t first_group, int64_t end_group) noexcept {
    reader->first_group = first_group;
    reader->end_group = end_group < reader->source->groups ? end_group : INT64_MAX;
}

void read_next_row(lm_table_row &row, lm_arrow_reader &reader) {
    while (reader.rows_left == 0) {
        bool is_skipped = ++reader.group < reader.first_group;
        reader.group_rows = reader.group < reader.end_group ? reader.source->start_group(reader.group, is_skipped) : -1;
        row.is_end = reader.group_rows < 0;
        row.groups_read = static_cast<double>(reader.group);
        if (row.is_end) return;
        (is_skipped ? reader.rows_before : reader.rows_left) += reader.group_rows;
    }
    reader.source->read_row(row);
    row.number = ++reader.rows_before;
    row.groups_read = static_cast<double>(reader.group + 1) -
                      static_cast<double>(--reader.rows_left) / static_cast<double>(reader.group_rows);
}

lm_status next_row(lm_table_row *row, lm_arrow_reader *reader, lm_error *err) noexcept {
    *row = {};
    try {
        read_next_row(*row, *reader);
        return LM_OK;
    } catch (const stream_cut &cut) {
        row->is_cut = true;
        return report(err, LM_BAD_INPUT, reader->request.path, cut.what());
    } catch (...) {
        return report_exception(err, reader->request.path, reader->format);
    }
}

void close_reader(lm_arrow_reader *reader) noexcept {
    delete reader;
}

} // namespace

extern "C" __attribute__((visibility("default"))) const lm_arrow_module lm_arrow_module_table = {
    LM_ARROW_MODULE_VERSION, open_reader, select_groups, next_row, close_reader};
