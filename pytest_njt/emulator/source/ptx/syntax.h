// A kernel as the parser leaves it: one flat list of statements, with names resolved and calls inlined.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

// PTX's state spaces. Constant memory counts as global.
enum class Space : uint8_t { generic, global, shared, local, param };

struct Value {
    enum Kind : uint8_t { reg, integer, float32, float64, special, clock, label, sink };

    Kind kind = sink;
    bool negated = false;          // a predicate that is written `!p`
    Space space = Space::generic;  // of the variable whose address this integer is
    uint64_t bits = 0;             // a literal's bits; the index of a register or a special one; a label's statement

    static Value number(uint64_t bits, Space space = Space::generic) { return {integer, false, space, bits}; }
    static Value in_register(uint64_t index) { return {.kind = reg, .bits = index}; }
};

struct Operand {
    Value value;               // for an address, its base
    std::vector<Value> items;  // of a vector `{a, b}` or a pair `a|b`, in place of `value`
    bool is_address = false;
    int64_t offset = 0;
};

struct Statement {
    std::string_view mnemonic;  // such as "ld.global.f32"; a call to a function outside the module has that one's name
    Value guard;                // the `p` of `@p`, or a sink
    std::vector<Operand> operands;

    std::string_view opcode() const { return mnemonic.substr(0, mnemonic.find('.')); }
    bool is_guarded() const { return guard.kind != Value::sink; }
    bool is_branch() const { return !operands.empty() && operands[0].value.kind == Value::label; }

    // Whether the first operand is written, and not read.
    bool has_destination() const {
        if (operands.empty() || operands[0].is_address || is_branch()) return false;
        if (opcode() == "bar" || opcode() == "barrier") return mnemonic.find(".red") != mnemonic.npos;
        return opcode() != "nanosleep";
    }

    // Calls `visit(register, is_written)`, for those that are read first.
    template <class Visit>
    void each_register(Visit visit) const {
        auto visit_all = [&](const Operand& operand, bool is_written) {
            if (operand.value.kind == Value::reg) visit(operand.value.bits, is_written);
            for (const Value& item : operand.items)
                if (item.kind == Value::reg) visit(item.bits, is_written);
        };
        if (guard.kind == Value::reg) visit(guard.bits, false);
        bool writes = has_destination();
        for (size_t index = writes; index < operands.size(); index++) visit_all(operands[index], false);
        if (writes) visit_all(operands[0], true);
    }
};

struct Parameter {
    uint32_t offset, bytes;
};

// What a launch has to know of a kernel, besides its code.
struct Signature {
    std::vector<Parameter> parameters;
    uint64_t parameter_bytes = 0, local_bytes = 0, shared_bytes = 0;
    uint64_t most_threads = 1024;
};

struct Function {
    Signature signature;
    std::vector<Statement> statements;
    std::vector<uint8_t> register_bytes;  // the declared size of each register; 0 for a predicate

    // For each statement, and for the end: whether a branch leads there.
    std::vector<bool> branch_targets() const {
        std::vector<bool> targets(statements.size() + 1);
        for (const Statement& each : statements)
            if (each.is_branch()) targets[each.operands[0].value.bits] = true;
        return targets;
    }
};
