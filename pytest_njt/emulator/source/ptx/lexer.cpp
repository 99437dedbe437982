#include "ptx/lexer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>

#include "errors.h"

namespace {

constexpr uint64_t MOST_BYTES = 1 << 30;

constexpr auto IN_WORD = [] {
    std::array<bool, 256> table{};
    for (unsigned char each : std::string_view("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$%."))
        table[each] = true;
    return table;
}();

bool in_word(char each) { return IN_WORD[static_cast<unsigned char>(each)]; }

size_t word_length(std::string_view rest) {
    // `.reg.b32` is two directives, but `ld.shared::cta.b32` is one mnemonic.
    bool is_directive = rest[0] == '.';
    size_t length = 1;
    while (length < rest.size()) {
        if (in_word(rest[length]) && !(is_directive && rest[length] == '.')) length += 1;
        else if (rest.substr(length).starts_with("::")) length += 2;
        else break;
    }
    return length;
}

size_t string_length(std::string_view rest) {
    for (size_t at = 1; at < rest.size(); at += rest[at] == '\\' ? 2 : 1)
        if (rest[at] == '"') return at + 1;
    malformed("a string has no end");
}

uint64_t digits(std::string_view word, int base) {
    uint64_t value = 0;
    auto [end, error] = std::from_chars(word.begin(), word.end(), value, base);
    if (error != std::errc() || end != word.end()) malformed("'", word.substr(0, 80), "' is not a number");
    return value;
}

}  // namespace

void Lexer::skip_space() {
    for (;;) {
        while (!rest_.empty() && static_cast<unsigned char>(rest_[0]) <= ' ') rest_.remove_prefix(1);
        if (rest_.starts_with("//")) {
            rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
        } else if (rest_.starts_with("/*")) {
            size_t end = rest_.find("*/", 2);
            if (end == rest_.npos) malformed("a comment has no end");
            rest_.remove_prefix(end + 2);
        } else {
            return;
        }
    }
}

void Lexer::advance() {
    taken_up_to_ = rest_.data();
    skip_space();
    size_t length = rest_.empty()       ? 0
                    : in_word(rest_[0]) ? word_length(rest_)
                    : rest_[0] == '"'   ? string_length(rest_)
                                        : 1;
    token_ = rest_.substr(0, length);
    rest_.remove_prefix(length);
}

std::string_view Lexer::next() {
    if (at_end()) malformed("the PTX is cut off");
    auto token = token_;
    advance();
    return token;
}

bool Lexer::accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
}

void Lexer::expect(std::string_view token) {
    if (auto found = next(); found != token) malformed("expected '", token, "', found '", found.substr(0, 80), "'");
}

Value Lexer::number() {
    bool is_negative = accept("-");
    std::string_view word = token_;
    char form = word.size() > 2 && word[0] == '0' ? word[1] | 0x20 : 0;
    if (form != 'x' && form != 'f' && form != 'd' && word.find_first_of(".eE") != word.npos) {
        double real = 0;  // its exponent's sign lies beyond the word
        const char* last = rest_.data() + rest_.size();
        auto [end, error] = std::from_chars(word.data(), last, real);
        if (error != std::errc()) malformed("'", word.substr(0, 80), "' is not a number");
        rest_ = {end, last};
        advance();
        return {.kind = Value::float64, .bits = std::bit_cast<uint64_t>(is_negative ? -real : real)};
    }
    next();
    if (form == 'f') return {.kind = Value::float32, .bits = digits(word.substr(2), 16) ^ uint64_t(is_negative) << 31};
    if (form == 'd') return {.kind = Value::float64, .bits = digits(word.substr(2), 16) ^ uint64_t(is_negative) << 63};
    if (word.ends_with('U')) word.remove_suffix(1);
    uint64_t value = form == 'x'   ? digits(word.substr(2), 16)
                     : form == 'b' ? digits(word.substr(2), 2)
                                   : digits(word, word.starts_with('0') ? 8 : 10);
    return Value::number(is_negative ? -value : value);
}

uint64_t Lexer::count() {
    Value value = number();
    if (value.kind != Value::integer || value.bits > MOST_BYTES) malformed("a size is out of range");
    return value.bits;
}

void Lexer::skip_line() {
    rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    advance();
}

// Indexing a module skips tens of megabytes in this way, so it doesn't go token by token. The source has to lie in a
// string that ends with a NUL.
void Lexer::skip_block() {
    for (size_t depth = 1; depth;) {
        size_t plain = rest_.empty() ? 0 : strcspn(rest_.data(), "{}/\"");
        if (plain >= rest_.size()) malformed("the PTX is cut off");
        rest_.remove_prefix(plain);
        if (rest_.starts_with("//") || rest_.starts_with("/*")) {
            skip_space();
            continue;
        }
        depth += (rest_[0] == '{') - (rest_[0] == '}');
        rest_.remove_prefix(rest_[0] == '"' ? string_length(rest_) : 1);
    }
    advance();
}

unsigned bytes_of_type(std::string_view type) {
    if (type.size() >= 2 && std::string_view("busf").find(type[0]) != type.npos) {
        auto bits = type.substr(1);
        if (bits == "32" || bits == "16x2" || bits == "f16x2") return 4;
        if (bits == "64" || bits == "32x2") return 8;
        if (bits == "16" || bits == "f16") return 2;
        if (bits == "8") return 1;
    }
    if (type == "e4m3" || type == "e5m2") return 1;
    if (type == "e4m3x2" || type == "e5m2x2") return 2;
    return type == "tf32" || type == "pred" ? 4 : 0;
}

Declaration read_declaration(Lexer& lexer) {
    Declaration declared;
    uint64_t elements = 1;
    bool describes_target = false;  // after `.ptr`, an alignment is that of what the variable points to
    while (lexer.peek().starts_with('.')) {
        auto word = lexer.next().substr(1);
        if (word == "align") {
            uint64_t alignment = lexer.count();
            if (!std::has_single_bit(alignment) || alignment > 4096) malformed("an alignment of ", alignment);
            if (!describes_target) declared.alignment = alignment;
        } else if (word == "ptr") {
            describes_target = true;
        } else if (word == "v2" || word == "v4") {
            elements = word[1] - '0';
        } else if (bytes_of_type(word)) {
            declared.element_bytes = bytes_of_type(word);
        } else if (!describes_target) {
            lacks("variables of the kind .", word.substr(0, 80));
        }
    }
    declared.name = lexer.next();
    if (!declared.element_bytes) malformed("'", declared.name.substr(0, 80), "' has no type");
    declared.bytes = declared.element_bytes * elements;
    if (!declared.alignment) declared.alignment = declared.bytes;
    while (lexer.accept("[")) {
        declared.bytes *= lexer.peek() == "]" ? 0 : lexer.count();
        if (declared.bytes > MOST_BYTES) malformed("'", declared.name.substr(0, 80), "' is too large");
        lexer.expect("]");
    }
    return declared;
}
