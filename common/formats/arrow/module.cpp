/* These are the module's C functions. They walk the groups of a row source, and turn every exception into a status and
 * one line. The sources are headers, so that the library's own are compiled only once. */
#include "common/formats/arrow/arrow_rows.hpp"
#include "common/formats/arrow/parquet_rows.hpp"

using namespace lm_arrow;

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
