// Cuts PTX into tokens: words such as `ld.global.f32`, `.reg` and `%tid.x`, strings, and single marks.
#pragma once

#include <cstdint>
#include <string_view>

#include "ptx/syntax.h"

class Lexer {
public:
    explicit Lexer(std::string_view source) : rest_(source) { advance(); }

    std::string_view peek() const { return token_; }
    bool at_end() const { return token_.empty(); }
    bool at_number() const { return !at_end() && (token_[0] == '-' || (token_[0] >= '0' && token_[0] <= '9')); }

    std::string_view next();  // raises at the end, as do all that need a token
    bool accept(std::string_view token);
    void expect(std::string_view token);
    Value number();
    uint64_t count();  // a size or an alignment

    void skip_line();   // from the current token
    void skip_block();  // from the current `{`, past its `}`

    // The end of the last token that was taken.
    const char* position() const { return taken_up_to_; }

private:
    void advance();
    void skip_space();

    std::string_view token_, rest_;
    const char* taken_up_to_ = nullptr;
};

// A variable's declaration without its state space and initializer, such as `.align 4 .b8 table[16]`.
struct Declaration {
    std::string_view name;
    uint64_t alignment = 0, element_bytes = 0;
    uint64_t bytes = 0;  // 0 for an array of open size
};

Declaration read_declaration(Lexer& lexer);

// The size of a type such as "f32" or "bf16x2", or 0 if it is none.
unsigned bytes_of_type(std::string_view type);
