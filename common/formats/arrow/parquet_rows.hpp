/* This reads the rows of a Parquet file, with one page of the wanted column in memory. */
#pragma once

#include <arrow/io/file.h>
#include <parquet/arrow/reader.h>
#include <parquet/column_reader.h>

#include "common/formats/arrow/pools.hpp"
#include "common/formats/arrow/rows.hpp"

#ifdef LM_HAVE_ISAL
#include "common/formats/arrow/gzip_pages.hpp"
#endif

namespace lm_arrow {

constexpr int READ_BUFFER_BYTES = 256 << 10, ROWS_AT_A_TIME = 64;

/* Without a buffered stream, the library would read a column's whole row group at once. */
class parquet_rows : public row_source {
  public:
    explicit parquet_rows(const lm_table_request &request) : kind(request.kind), rows(request.kind) {
        reading.enable_buffered_stream();
        reading.set_buffer_size(READ_BUFFER_BYTES);
        reading.set_page_checksum_verification(true);
        parquet::ArrowReaderProperties converting(false);
        converting.set_pre_buffer(false);
        converting.set_batch_size(ROWS_AT_A_TIME);
        stored = checked(arrow::io::ReadableFile::Open(request.path, &memory));
        check_end();
        parquet::arrow::FileReaderBuilder builder;
        check(builder.Open(stored, reading));
        file = checked(builder.memory_pool(&memory)->properties(converting)->Build());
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
            column = std::static_pointer_cast<parquet::ByteArrayReader>(open_column(*reader));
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
    void check_end() {
        constexpr int64_t MAGIC_BYTES = 4;
        int64_t bytes = checked(stored->GetSize());
        if (bytes <= MAGIC_BYTES || checked(stored->ReadAt(bytes - MAGIC_BYTES, MAGIC_BYTES))->ToString() != "PAR1")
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
        const parquet::SchemaDescriptor &tree = *file->parquet_reader()->metadata()->schema();
        const parquet::schema::Node *wanted =
            kind == LM_ROWS_AS_JSON ? nullptr : tree.group_node()->field(find_column(*schema, request)).get();
        for (int i = 0; i < tree.num_columns(); i++)
            if (!wanted || tree.GetColumnRoot(i) == wanted) leaves.push_back(i);
        if (kind != LM_ROWS_OF_TEXT) return;
        if (leaves.size() != 1 || tree.Column(leaves[0])->physical_type() != parquet::Type::BYTE_ARRAY)
            check(arrow::Status::Invalid("the column is not stored as its schema states"));
        defined_level = tree.Column(leaves[0])->max_definition_level();
    }

    shared_ptr<parquet::ColumnReader> open_column(parquet::RowGroupReader &group) {
#ifdef LM_HAVE_ISAL
        auto chunk = group.metadata()->ColumnChunk(leaves[0]);
        const parquet::ColumnDescriptor *type = group.metadata()->schema()->Column(leaves[0]);
        if (gzip_pages::can_read(*file->parquet_reader()->metadata(), *chunk))
            return parquet::ColumnReader::Make(type, std::make_unique<gzip_pages>(stored, *chunk, *type, reading),
                                               &memory);
#endif
        return group.Column(leaves[0]);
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

    reusing_pool memory;
    parquet::ReaderProperties reading{&memory};
    lm_row_kind kind;
    shared_ptr<arrow::io::ReadableFile> stored;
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

} // namespace lm_arrow
