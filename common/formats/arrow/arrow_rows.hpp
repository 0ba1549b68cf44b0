/* This reads the rows of Arrow's two IPC formats: the file, which ends in a footer, and the stream. */
#pragma once

#include <arrow/io/file.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/dictionary.h>
#include <arrow/ipc/reader.h>
#include <sys/mman.h>

#include <system_error>

#include "common/formats/arrow/pools.hpp"
#include "common/formats/arrow/rows.hpp"

namespace lm_arrow {

/* The mapped pages are given back after this many bytes of rows, and after this many messages. */
constexpr int RESIDENT_BYTES = 4 << 20, MESSAGES_RESIDENT = 8;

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

class arrow_rows : public row_source {
  public:
    arrow_rows(const lm_table_request &request, lm_table_format format) : rows(request.kind) {
        options.memory_pool = pool();
        options.use_threads = false;
        options.ensure_alignment = arrow::ipc::Alignment::kDataTypeSpecificAlignment;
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

} // namespace lm_arrow
