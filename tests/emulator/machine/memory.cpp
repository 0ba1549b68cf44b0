#include "tests/emulator/machine/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>

#include "tests/emulator/machine/report.h"

namespace emulator {

constexpr size_t ARENA_BYTES = (size_t)1 << 42; /* Each kind of memory has this many addresses. */
constexpr size_t GAP_BYTES = 16 << 20;
constexpr size_t ALIGNMENT = 256;
constexpr size_t NAN_FILE_BYTES = 4 << 20;
constexpr size_t LAZY_BYTES = 1 << 20;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;
constexpr int ZEROS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

using allocation_table = std::map<const char *, allocation>;

static char *arenas; /* Device memory comes first, and then pinned memory. */
static size_t device_used, pinned_used;
static int64_t device_bytes;
static bool device_mapped;
static struct sigaction earlier_handler;

static char *page_down(char *address) {
    return address - (uintptr_t)address % (size_t)getpagesize();
}

static char *page_up(char *address) {
    return page_down(address + getpagesize() - 1);
}

static char *map(void *at, size_t bytes, int protection, int flags, int file = -1) {
    void *result = mmap(at, bytes, protection, flags | (at ? MAP_FIXED : 0), file, 0);
    if (result == MAP_FAILED) fail("cannot map %zu bytes: %s", bytes, strerror(errno));
    return static_cast<char *>(result);
}

static int make_nan_file() {
    int file = memfd_create("emulated-nan", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, NAN_FILE_BYTES)) fail("cannot make a file in memory: %s", strerror(errno));
    char *view = map(nullptr, NAN_FILE_BYTES, READ_WRITE, MAP_SHARED, file);
    memset(view, 0xff, NAN_FILE_BYTES);
    munmap(view, NAN_FILE_BYTES);
    return file;
}

static void map_nan(char *begin, size_t bytes) {
    static int file = make_nan_file();
    for (size_t done = 0; done < bytes; done += NAN_FILE_BYTES)
        map(begin + done, std::min(NAN_FILE_BYTES, bytes - done), READ_WRITE, MAP_PRIVATE | MAP_NORESERVE, file);
}

/* The access is then made again, under the handler that prints a stack. */
static void explain_segmentation_fault(int signal, siginfo_t *fault, void *) {
    if (space_of(fault->si_addr) == space::device && !device_mapped)
        say("host code touched device memory");
    else if (space_of(fault->si_addr) != space::pageable)
        say("an access outside every live allocation");
    sigaction(signal, &earlier_handler, nullptr);
}

static void reserve_arenas() {
    arenas = map(nullptr, 2 * ARENA_BYTES, PROT_NONE, ZEROS);
    /* An index that has wrapped round then stays in the arena. */
    device_used = pinned_used = ARENA_BYTES / 64;
    struct sigaction handler = {};
    handler.sa_sigaction = explain_segmentation_fault;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &handler, &earlier_handler);
}

static size_t mapped_bytes(const allocation &a) {
    return page_up(a.begin + a.bytes) - page_down(a.begin);
}

static void protect(const allocation &a) {
    if (a.kind == space::device &&
        mprotect(page_down(a.begin), mapped_bytes(a), device_mapped ? READ_WRITE : PROT_NONE))
        fail("cannot protect device memory: %s", strerror(errno));
}

void *allocate(space kind, size_t bytes) {
    if (!arenas) reserve_arenas();
    size_t &used = kind == space::device ? device_used : pinned_used;
    char *pages = arenas + (kind == space::device ? 0 : ARENA_BYTES) + used;
    allocation a = {kind, pages + ALIGNMENT, bytes};
    used += mapped_bytes(a) + GAP_BYTES;
    if (used > ARENA_BYTES) fail("out of addresses: too many allocations");

    map_nan(pages, mapped_bytes(a));
    __asan_poison_memory_region(pages, ALIGNMENT);
    __asan_poison_memory_region(a.begin + bytes, mapped_bytes(a) - ALIGNMENT - bytes);
    protect(a);
    if (kind == space::device) device_bytes += (int64_t)device_bytes_for(bytes);
    lasting<allocation_table>()[a.begin] = a;
    return a.begin;
}

void release(const allocation &which) {
    const char *begin = which.begin;
    map(page_down(which.begin), mapped_bytes(which), PROT_NONE, ZEROS);
    if (which.kind == space::device) device_bytes -= (int64_t)device_bytes_for(which.bytes);
    lasting<allocation_table>().erase(begin);
}

size_t device_bytes_for(size_t bytes) {
    constexpr size_t CARD_PAGE = 2 << 20;
    return bytes > CARD_PAGE / 2 ? (bytes + CARD_PAGE - 1) / CARD_PAGE * CARD_PAGE : bytes;
}

int64_t device_bytes_held() {
    return device_bytes;
}

const allocation *allocation_at(const void *address) {
    const allocation_table &table = lasting<allocation_table>();
    auto after = table.upper_bound(static_cast<const char *>(address));
    if (after == table.begin()) return nullptr;
    const allocation &a = std::prev(after)->second;
    return address < a.begin + a.bytes ? &a : nullptr;
}

space space_of(const void *address) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)arenas;
    if (!arenas || offset >= 2 * ARENA_BYTES) return space::pageable;
    return offset < ARENA_BYTES ? space::device : space::pinned;
}

bool is_allocated(const void *begin, size_t bytes) {
    const allocation *a = allocation_at(begin);
    return a && bytes <= (size_t)(a->begin + a->bytes - static_cast<const char *>(begin));
}

void fill(void *begin, int value, size_t bytes) {
    char *from = static_cast<char *>(begin), *first = page_up(from), *last = page_down(from + bytes);
    value &= 0xff;
    if (bytes < LAZY_BYTES || (value != 0 && value != 0xff)) {
        memset(from, value, bytes);
        return;
    }
    memset(from, value, first - from);
    memset(last, value, from + bytes - last);
    if (value)
        map_nan(first, last - first);
    else
        map(first, last - first, READ_WRITE, ZEROS);
}

void require_device_memory(const std::string &what, const void *begin, size_t bytes) {
    if (space_of(begin) != space::device) fail("%s is a host pointer", what.c_str());
    if (!is_allocated(begin, bytes)) fail("%s is not inside one live allocation", what.c_str());
}

void set_device_memory_mapped(bool mapped) {
    if (mapped == device_mapped) return;
    device_mapped = mapped;
    for (const auto &entry : lasting<allocation_table>())
        protect(entry.second);
}

} // namespace emulator
