#include "ptx/module.h"

#include <bit>
#include <cstring>

#include "errors.h"
#include "machine/memory.h"

namespace {

void skip_past(Lexer& lexer, std::string_view token) {
    while (!lexer.accept(token)) lexer.peek() == "{" ? lexer.skip_block() : void(lexer.next());
}

// The bytes of what follows a variable's `=`. Nested braces are only read through, since compilers write flat lists.
std::string initial_bytes(Lexer& lexer, const Declaration& declared) {
    std::string bytes;
    for (int depth = 0; lexer.peek() != ";";) {
        if (lexer.at_number()) {
            Value value = lexer.number();
            if (value.kind == Value::float64 && declared.element_bytes == 4)
                value.bits = std::bit_cast<uint32_t>(float(std::bit_cast<double>(value.bits)));
            bytes.append(reinterpret_cast<const char*>(&value.bits), declared.element_bytes);
            continue;
        }
        auto token = lexer.next();
        depth += (token == "{") - (token == "}");
        if (depth > 1 || (token != "{" && token != "}" && token != ","))
            lacks("initializers that are nested or hold addresses, as that of ", declared.name);
    }
    return bytes;
}

}  // namespace

void Module::make_index() {
    text_ = read_();
    std::unordered_map<std::string, Entry> index;
    for (Lexer lexer(text_); !lexer.at_end();) {
        auto word = lexer.peek();
        if (word == ".version" || word == ".target" || word == ".address_size" || word == ".file") {
            lexer.skip_line();
            continue;
        }
        lexer.next();
        size_t start = lexer.position() - text_.data();
        auto add = [&](std::string_view name, Kind kind) {
            index.insert_or_assign(std::string(name), Entry{kind, start, lexer.position() - text_.data() - start});
        };
        if (word == ".entry" || word == ".func") {
            if (lexer.accept("(")) skip_past(lexer, ")");
            auto name = lexer.next();
            while (lexer.peek() != "{" && lexer.peek() != ";")
                lexer.next() == ".pragma" ? skip_past(lexer, ";") : void();
            if (lexer.accept(";")) continue;  // only declared
            lexer.skip_block();
            add(name, Kind::function);
        } else if (word == ".global" || word == ".const" || word == ".shared") {
            while (lexer.peek().starts_with('.') || lexer.at_number()) lexer.next();
            auto name = lexer.peek();
            skip_past(lexer, ";");
            add(name, word == ".shared" ? Kind::shared : Kind::global);
        } else if (word == ".section") {
            lexer.next();
            if (lexer.peek() != "{") malformed("a section has no body");
            lexer.skip_block();
        } else if (word == ".pragma") {
            skip_past(lexer, ";");
        } else if (word != ".visible" && word != ".extern" && word != ".weak" && word != ".common") {
            malformed("'", word.substr(0, 80), "' stands outside any function");
        }
    }
    index_ = std::move(index);
}

Module::Entry* Module::find(std::string_view name, Kind kind) {
    if (!index_) make_index();
    auto found = index_->find(std::string(name));
    return found != index_->end() && found->second.kind == kind ? &found->second : nullptr;
}

std::string_view Module::text_of(const Entry& entry) {
    if (text_.empty()) text_ = read_();
    return std::string_view(text_).substr(entry.start, entry.length);
}

std::optional<std::string_view> Module::function(std::string_view name) {
    Entry* entry = find(name, Kind::function);
    return entry ? std::optional(text_of(*entry)) : std::nullopt;
}

std::optional<Declaration> Module::shared_variable(std::string_view name) {
    Entry* entry = find(name, Kind::shared);
    if (!entry) return std::nullopt;
    Lexer lexer(text_of(*entry));
    return read_declaration(lexer);
}

std::optional<uint64_t> Module::global_variable(std::string_view name) {
    Entry* entry = find(name, Kind::global);
    if (!entry) return std::nullopt;
    if (!entry->address) {
        Lexer lexer(text_of(*entry));
        Declaration declared = read_declaration(lexer);
        std::string bytes = lexer.accept("=") ? initial_bytes(lexer, declared) : "";
        if (declared.bytes && bytes.size() > declared.bytes) malformed(declared.name, " has too many initial values");
        if (declared.bytes) bytes.resize(declared.bytes);
        if (bytes.empty()) lacks("variables that another module defines, such as ", declared.name);
        char* memory = allocate(bytes.size(), EVERY_DEVICE);
        memcpy(memory, bytes.data(), bytes.size());
        entry->address = reinterpret_cast<uint64_t>(memory);
    }
    return entry->address;
}
