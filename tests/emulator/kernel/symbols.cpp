#include "tests/emulator/kernel/symbols.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string_view>

#include "tests/emulator/machine/report.h"

/* The linker defines these. */
#pragma GCC visibility push(hidden)
extern "C" char __ehdr_start[], _end[];
#pragma GCC visibility pop

namespace emulator {

#ifdef __x86_64__
constexpr int NO_OP_BYTES = 1;
#else
constexpr int NO_OP_BYTES = 4;
#endif

struct shared_variable {
    std::string_view owner; /* This is the function's mangled name after _Z, then E and the variable's own. */
    region extent;
};

struct symbol_table {
    std::map<const char *, std::string_view> functions;
    std::set<const char *> no_op_runs;
    std::vector<shared_variable> shared;
    std::map<const void *, kernel_facts> kernels;
};

static const char *map_file(const char *path) {
    int file = open(*path ? path : "/proc/self/exe", O_RDONLY | O_CLOEXEC);
    void *view = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    if (view == MAP_FAILED) fail("cannot read the symbols of '%s'", path);
    close(file);
    return static_cast<const char *>(view);
}

static void add_symbol(symbol_table &table, const Elf64_Sym &symbol, std::string_view name, char *address) {
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF)
        table.functions[address] = name;
    else if (name.rfind("_ZZ", 0) == 0 && name.find("B6shared") != name.npos)
        table.shared.push_back({name.substr(3), {address, symbol.st_size}});
}

static symbol_table *read_symbols() {
    Dl_info info;
    link_map *self;
    if (!dladdr1(__ehdr_start, &info, reinterpret_cast<void **>(&self), RTLD_DL_LINKMAP)) fail("%s", dlerror());
    const char *file = map_file(self->l_name);
    char *base = __ehdr_start - ((uintptr_t)__ehdr_start - self->l_addr);
    const auto *header = reinterpret_cast<const Elf64_Ehdr *>(file);
    const auto *sections = reinterpret_cast<const Elf64_Shdr *>(file + header->e_shoff);

    auto *table = new symbol_table();
    for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++)
        if (s->sh_type == SHT_SYMTAB) {
            const auto *symbols = reinterpret_cast<const Elf64_Sym *>(file + s->sh_offset);
            for (const Elf64_Sym *y = symbols; y < symbols + s->sh_size / sizeof *y; y++)
                add_symbol(*table, *y, file + sections[s->sh_link].sh_offset + y->st_name, base + y->st_value);
        } else if (!strcmp(file + sections[header->e_shstrndx].sh_offset + s->sh_name,
                           "__patchable_function_entries")) {
            const auto *runs = reinterpret_cast<const char *const *>(base + s->sh_addr);
            table->no_op_runs.insert(runs, runs + s->sh_size / sizeof *runs);
        }
    if (table->functions.empty()) fail("the binary is stripped");
    return table;
}

/* "void f<float, 8>(matrix<float>)" gives "f<float, 8>". */
static std::string short_name(std::string_view mangled) {
    char *whole = abi::__cxa_demangle(mangled.data(), nullptr, nullptr, nullptr);
    std::string name = whole ? whole : mangled.data();
    free(whole);
    if (name.rfind("void ", 0) == 0) name.erase(0, strlen("void "));
    int depth = 0;
    for (size_t i = name.size(); i-- > 0;) {
        depth += (name[i] == ')') - (name[i] == '(');
        if (name[i] == '(' && depth == 0) return name.substr(0, i);
    }
    return name;
}

static bool owns(std::string_view function, const shared_variable &variable) {
    if (function.size() <= 2) return false;
    function.remove_prefix(2);
    return variable.owner.rfind(function, 0) == 0 && variable.owner.substr(function.size(), 1) == "E";
}

static bool owner_was_inlined(const symbol_table &table, const shared_variable &variable) {
    for (const auto &function : table.functions)
        if (owns(function.second, variable)) return false;
    return true;
}

/* A kernel's run of no-ops is the one that begins after the start of the function before it. */
static unsigned thread_bound_of(const symbol_table &table, const char *kernel) {
    auto run = table.no_op_runs.lower_bound(kernel);
    if (run == table.no_op_runs.begin()) return 0;
    const char *start = *--run;
    return table.functions.upper_bound(start)->first == kernel ? (kernel - start) / NO_OP_BYTES : 0;
}

const kernel_facts *facts_of(const void *kernel) {
    static symbol_table &table = *read_symbols();
    if (auto known = table.kernels.find(kernel); known != table.kernels.end()) return &known->second;
    auto function = table.functions.find(static_cast<const char *>(kernel));
    if (function == table.functions.end()) return nullptr;

    kernel_facts facts = {short_name(function->second), thread_bound_of(table, function->first), 0, {}};
    for (const shared_variable &variable : table.shared) {
        bool own = owns(function->second, variable);
        if (own) facts.static_shared_bytes += variable.extent.bytes;
        if (own || owner_was_inlined(table, variable)) facts.shared.push_back(variable.extent);
    }
    return &(table.kernels[kernel] = facts);
}

region own_image() {
    return {__ehdr_start, (uintptr_t)_end - (uintptr_t)__ehdr_start};
}

} // namespace emulator
