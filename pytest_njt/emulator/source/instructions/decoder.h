// Turns statements into instructions. Each file beside this one defines the opcodes of one group.
//
// A definition takes the modifiers that it knows. If one is left over, the statement is a gap, and raises when it runs.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <span>
#include <unordered_map>

#include "errors.h"
#include "instructions/formats.h"
#include "instructions/lanewise.h"
#include "ptx/parser.h"

Program decode(Function function);

class Decoder {
public:
    Decoder(const Function& function, Program& program);
    void add(const Statement& statement);

    // Modifiers. Those that return a name return an empty one if there is none.
    bool take(std::string_view modifier);
    std::string_view take_one_of(std::initializer_list<std::string_view> modifiers);
    std::string_view take_type();
    void take_with_prefix(std::string_view prefix);
    std::optional<Rounding> take_rounding();
    Space take_space();
    [[noreturn]] void lack() const;

    // Operands.
    size_t operand_count() const { return statement_->operands.size(); }
    const Operand& operand(size_t index) const;
    Value value(size_t index) const;               // one that is neither an address nor a vector
    std::vector<Value> items(size_t index) const;  // of a vector or a pair; a single value is a vector of one
    bool is_predicate(Value value) const { return value.kind == Value::reg && !bytes_of(value); }

    // A register for an intermediate result, which lasts until the end of the statement.
    Value temporary(bool is_wide = false);

    // The row to read or write. Where a register is wider than the instruction's type, a conversion is added.
    Slot source(Value value, bool is_wide);
    Slot destination(Value value, bool is_wide, bool is_signed = false);

    Instruction& emit(Handler run, std::initializer_list<Slot> slots, Flow flow = Flow::plain);
    Instruction& emit_access(Handler run, Space space, const Operand& address, std::initializer_list<Slot> slots = {});
    const Slot* keep(std::vector<Slot> slots) { return program_.lists.emplace_back(std::move(slots)).data(); }
    Program& program() { return program_; }

    // Adds `result = f(arguments...)` for each lane. `values` are the result and then the arguments.
    template <Style STYLE = Style::plain, class F>
    Instruction& map(F, std::initializer_list<Value> values) {
        return bind<F, STYLE>(&F::operator(), values.begin(), values.size());
    }

    // The same, on the statement's own operands.
    template <Style STYLE = Style::plain, class F>
    Instruction& map(F) {
        std::array<Value, 5> values;
        if (operand_count() > values.size()) lack();
        for (size_t index = 0; index < operand_count(); index++) values[index] = value(index);
        return bind<F, STYLE>(&F::operator(), values.data(), operand_count());
    }

    // Makes an instruction run under a rounding mode.
    static void round(Instruction& instruction, std::optional<Rounding> rounding);

    // Calls `f<T>()` with the one of `Types` that `type` names. A `.b32` is a `.u32`, and so on.
    template <class... Types, class F>
    void with_type(std::string_view type, F f) {
        if (!((is_named<Types>(type) && (f.template operator()<Types>(), true)) || ...)) lack();
    }

    template <class F>
    void with_integer(std::string_view type, F f) {
        with_type<int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>(type, f);
    }

private:
    template <class T>
    static bool is_named(std::string_view type) {
        if constexpr (std::is_class_v<T>) return type.starts_with(std::is_same_v<T, Float16> ? "f16" : "bf16");
        else if constexpr (std::is_floating_point_v<T>) return type == (sizeof(T) == 4 ? "f32" : "f64");
        else
            return type.size() > 1 && (std::is_signed_v<T> ? type[0] == 's' : type[0] == 'u' || type[0] == 'b') &&
                   type[1] != 'f' && bytes_of_type(type) == sizeof(T);
    }

    template <class F, Style STYLE, class Result, class... Arguments>
    Instruction& bind(Result (F::*)(Arguments...) const, const Value* values, size_t count) {
        static constexpr bool IS_WIDE[] = {sizeof(Result) == 8, (sizeof(Arguments) == 8)...};
        if (count != std::size(IS_WIDE)) lack();
        return bind(lanewise<F, STYLE, Result, Arguments...>, values, IS_WIDE, count, std::is_signed_v<Result>);
    }

    Instruction& bind(Handler run, const Value* values, const bool* is_wide, size_t count, bool is_signed);
    unsigned bytes_of(Value value) const;
    Slot constant(uint64_t bits, bool is_wide);
    void translate();

    struct Widening {
        Value target, narrow;
        bool is_signed;
    };

    const Function& function_;
    Program& program_;
    Frame frame_;
    std::unordered_map<uint64_t, uint32_t> constants_[2];  // the offset of each, narrow and wide
    // Of the statement at hand:
    const Statement* statement_ = nullptr;
    std::vector<std::string_view> modifiers_;
    std::vector<Widening> widenings_;
    unsigned temporaries_[2] = {};
};

// Registers definitions by opcode, as a file's static objects are constructed. Several files may define one opcode:
// that of `halves.cpp` gets the statements with a 16-bit float type, that of `floats.cpp` those with another float
// type.
struct Definitions {
    enum Types { any, floats, halves };
    using Define = void (*)(Decoder&);
    using Entry = std::pair<std::string_view, Define>;

    Definitions(Types types, std::span<const Entry> definitions);
};
