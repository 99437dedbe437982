// A PTX module: its text, and an index of its functions and variables. Nothing in it is parsed until it is needed.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "ptx/lexer.h"

class Module {
public:
    // `read` gives the text. It is called again after `forget_text`.
    explicit Module(std::function<std::string()> read) : read_(std::move(read)) {}

    // A function's text from its name, or from the results before that, to the end of its body.
    std::optional<std::string_view> function(std::string_view name);

    // A shared variable has a place in each kernel that uses it, so the module knows only its declaration.
    std::optional<Declaration> shared_variable(std::string_view name);

    // The address of a global or constant variable, which is allocated and initialized when it is first asked for.
    std::optional<uint64_t> global_variable(std::string_view name);

    size_t text_bytes() const { return text_.size(); }
    void forget_text() { std::string().swap(text_); }

private:
    enum class Kind { function, shared, global };
    struct Entry {
        Kind kind;
        size_t start, length;
        uint64_t address = 0;
    };

    void make_index();
    Entry* find(std::string_view name, Kind kind);
    std::string_view text_of(const Entry& entry);

    std::function<std::string()> read_;
    std::string text_;
    std::optional<std::unordered_map<std::string, Entry>> index_;
};
