/* The library inflates Parquet's gzip pages with zlib, which takes three times as long as ISA-L does for a .json.gz. So
 * it is asked for the pages as they are stored, and ISA-L inflates them before the library decodes them. */
#pragma once

#include <isa-l/igzip_lib.h>
#include <parquet/column_page.h>
#include <parquet/column_reader.h>
#include <parquet/file_reader.h>
#include <parquet/parquet_version.h>

#include "common/formats/arrow/rows.hpp"

namespace lm_arrow {

class gzip_pages : public parquet::PageReader {
  public:
    /* Old writers misstate a column's length, or whether a page is compressed, which only the library corrects. */
    static bool can_read(const parquet::FileMetaData &file, const parquet::ColumnChunkMetaData &column) {
        using version = parquet::ApplicationVersion;
        return column.compression() == parquet::Compression::GZIP && !column.crypto_metadata() &&
               !file.writer_version().VersionLt(version::PARQUET_816_FIXED_VERSION()) &&
               !file.writer_version().VersionLt(version::PARQUET_CPP_10353_FIXED_VERSION());
    }

    gzip_pages(const shared_ptr<arrow::io::RandomAccessFile> &file, const parquet::ColumnChunkMetaData &column,
               [[maybe_unused]] const parquet::ColumnDescriptor &type, parquet::ReaderProperties &reading)
        : inflated(checked(arrow::AllocateResizableBuffer(0, reading.memory_pool()))) {
        int64_t start = column.data_page_offset(), bytes = column.total_compressed_size();
        if (column.has_dictionary_page() && column.dictionary_page_offset() > 0)
            start = std::min(start, column.dictionary_page_offset());
        check_range(start, bytes, checked(file->GetSize()));
        auto stream = reading.GetStream(file, start, bytes);
#if PARQUET_VERSION_MAJOR >= 25
        stored = Open(stream, column.num_values(), parquet::Compression::UNCOMPRESSED, reading, type);
#else
        stored = Open(stream, column.num_values(), parquet::Compression::UNCOMPRESSED, reading);
#endif
    }

    shared_ptr<parquet::Page> NextPage() override {
        shared_ptr<parquet::Page> page = stored->NextPage();
        if (!page) return page;
        if (page->type() == parquet::PageType::DICTIONARY_PAGE) {
            const auto &words = static_cast<const parquet::DictionaryPage &>(*page);
            return std::make_shared<parquet::DictionaryPage>(inflate(words, 0), words.num_values(), words.encoding());
        }
        if (page->type() == parquet::PageType::DATA_PAGE) {
            const auto &v1 = static_cast<const parquet::DataPageV1 &>(*page);
            return std::make_shared<parquet::DataPageV1>(inflate_data(v1, 0), v1.num_values(), v1.encoding(),
                                                         v1.definition_level_encoding(), v1.repetition_level_encoding(),
                                                         v1.uncompressed_size());
        }
        const auto &v2 = static_cast<const parquet::DataPageV2 &>(*page);
        if (!v2.is_compressed()) return page;
        int32_t definitions = v2.definition_levels_byte_length(), repetitions = v2.repetition_levels_byte_length();
        check_range(definitions, repetitions, v2.size());
        return std::make_shared<parquet::DataPageV2>(inflate_data(v2, definitions + repetitions), v2.num_values(),
                                                     v2.num_nulls(), v2.num_rows(), v2.encoding(), definitions,
                                                     repetitions, v2.uncompressed_size());
    }

    void set_max_page_header_size(uint32_t bytes) override {
        stored->set_max_page_header_size(bytes);
    }

  private:
    static void require(bool is_sound) {
        if (!is_sound) check(arrow::Status::Invalid("a gzip page cannot be inflated"));
    }

    shared_ptr<arrow::Buffer> inflate_data(const parquet::DataPage &page, int64_t level_bytes) {
        shared_ptr<arrow::Buffer> content = inflate(page, level_bytes);
        require(content->size() == page.uncompressed_size());
        return content;
    }

    /* The levels are not compressed. The rest may be several members, in gzip's wrapper or zlib's. The buffer grows as
     * it fills, since a dictionary's page does not tell its size. */
    shared_ptr<arrow::Buffer> inflate(const parquet::Page &page, int64_t level_bytes) {
        constexpr int64_t LEAST_BYTES = 1 << 20;
        constexpr uint8_t GZIP_MAGIC = 0x1f;
        check(inflated->Resize(std::max({inflated->size(), LEAST_BYTES, level_bytes}), false));
        std::copy_n(page.data(), level_bytes, inflated->mutable_data());
        int64_t bytes = level_bytes;
        for (const uint8_t *in = page.data() + level_bytes, *end = page.data() + page.size(); in < end;) {
            isal_inflate_init(&state);
            state.crc_flag = *in == GZIP_MAGIC ? ISAL_GZIP : ISAL_ZLIB;
            state.next_in = const_cast<uint8_t *>(in);
            state.avail_in = static_cast<uint32_t>(end - in);
            do {
                if (bytes == inflated->size()) check(inflated->Resize(2 * bytes, false));
                state.next_out = inflated->mutable_data() + bytes;
                state.avail_out = static_cast<uint32_t>(inflated->size() - bytes);
                require(isal_inflate(&state) == ISAL_DECOMP_OK);
                bytes = inflated->size() - state.avail_out;
                require(bytes <= INT32_MAX && (state.block_state == ISAL_BLOCK_FINISH || state.avail_out == 0));
            } while (state.block_state != ISAL_BLOCK_FINISH);
            in = end - state.avail_in;
        }
        return arrow::SliceBuffer(inflated, 0, bytes);
    }

    std::unique_ptr<parquet::PageReader> stored;
    shared_ptr<arrow::ResizableBuffer> inflated; /* Each page overwrites the one before, as in the library. */
    inflate_state state;
};

} // namespace lm_arrow
