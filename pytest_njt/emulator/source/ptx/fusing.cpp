#include "ptx/parser.h"

namespace {

constexpr size_t NOWHERE = -1;

// The type of an instruction such as `mul.f32` or `add.ftz.f32`, with its `ftz`. Empty if it can't be fused.
std::string_view fusable_type(const Statement& statement) {
    if (statement.operands.size() != 3 || statement.is_guarded() || statement.mnemonic.size() < 4) return {};
    auto type = statement.mnemonic.substr(3);
    return type == ".f32" || type == ".f64" || type == ".ftz.f32" ? type : "";
}

// These are no PTX: "fused" is a * b + c, and the modifiers say which of the two terms is negated.
std::string_view fused_mnemonic(std::string_view type, bool subtracts, bool product_is_first) {
    static constexpr std::string_view MNEMONICS[3][3] = {
        {"fused.f32", "fused.minus_addend.f32", "fused.minus_product.f32"},
        {"fused.f64", "fused.minus_addend.f64", "fused.minus_product.f64"},
        {"fused.ftz.f32", "fused.minus_addend.ftz.f32", "fused.minus_product.ftz.f32"},
    };
    return MNEMONICS[type == ".f32" ? 0 : type == ".f64" ? 1 : 2][!subtracts ? 0 : product_is_first ? 1 : 2];
}

}  // namespace

void fuse_multiplications(Function& function) {
    auto& code = function.statements;
    std::vector<uint32_t> mentions(function.register_bytes.size());
    for (const Statement& each : code) each.each_register([&](size_t reg, bool) { mentions[reg]++; });

    std::vector<size_t> last_write(mentions.size(), NOWHERE);
    std::vector<bool> targets = function.branch_targets();
    size_t block_start = 0;

    // The `mul` that gave `term`, if nothing else uses its product and its factors are still as they were.
    auto multiplication = [&](const Value& term, std::string_view type) -> Statement* {
        size_t at = term.kind == Value::reg && mentions[term.bits] == 2 ? last_write[term.bits] : NOWHERE;
        if (at == NOWHERE || at < block_start || code[at].opcode() != "mul" || fusable_type(code[at]) != type)
            return nullptr;
        bool is_intact = true;
        code[at].each_register([&](size_t reg, bool is_written) {
            is_intact &= is_written || last_write[reg] == NOWHERE || last_write[reg] < at;
        });
        return is_intact ? &code[at] : nullptr;
    };

    for (size_t at = 0; at < code.size(); at++) {
        Statement& sum = code[at];
        if (targets[at]) block_start = at;
        auto type = fusable_type(sum);
        bool subtracts = sum.opcode() == "sub";
        for (size_t term : {1, 2}) {
            if (type.empty() || (!subtracts && sum.opcode() != "add")) break;
            if (Statement* product = multiplication(sum.operands[term].value, type)) {
                sum.operands = {sum.operands[0], product->operands[1], product->operands[2], sum.operands[3 - term]};
                sum.mnemonic = fused_mnemonic(type, subtracts, term == 1);
                *product = {.mnemonic = "nop"};
                break;
            }
        }
        sum.each_register([&](size_t reg, bool is_written) {
            if (is_written) last_write[reg] = at;
        });
    }
}
