#include "instructions/decoder.h"

#include <algorithm>

namespace {

// The temporaries lie at the start of a frame, the narrow ones first. They are numbered after the kernel's registers.
constexpr unsigned TEMPORARIES = 20;

using ByTypes = std::array<Definitions::Define, 3>;

std::unordered_map<std::string_view, ByTypes>& opcodes() {
    static auto& table = *new std::unordered_map<std::string_view, ByTypes>;
    return table;
}

Definitions::Types types_of(std::string_view last_modifier) {
    if (last_modifier.starts_with("f16") || last_modifier.starts_with("bf16")) return Definitions::halves;
    return last_modifier.starts_with("f32") || last_modifier == "f64" ? Definitions::floats : Definitions::any;
}

void raise_gap(Warp& warp, const Instruction& instruction, Mask) {
    throw Error(Status::not_supported, text(*instruction.note, ", in the kernel ", warp.block->kernel));
}

void run_rounded(Warp& warp, const Instruction& instruction, Mask lanes) {
    _mm_setcsr(_MM_MASK_MASK | instruction.number << 13);
    instruction.rounded(warp, instruction, lanes);
    _mm_setcsr(_MM_MASK_MASK);
}

}  // namespace

Definitions::Definitions(Types types, std::span<const Entry> definitions) {
    for (auto [opcode, define] : definitions) opcodes()[opcode][types] = define;
}

Program decode(Function function) {
    fuse_multiplications(function);
    Program program{function.signature};
    program.code.reserve(function.statements.size() * 9 / 8);
    Decoder decoder(function, program);
    std::vector<size_t> starts;
    for (const Statement& statement : function.statements) {
        starts.push_back(program.code.size());
        decoder.add(statement);
    }
    for (Instruction& each : program.code)
        if (each.flow == Flow::branch) each.number = starts[each.number];
    return program;
}

Decoder::Decoder(const Function& function, Program& program)
    : function_(function),
      program_(program),
      frame_(allocate_registers(function, TEMPORARIES * (row_bytes(false) + row_bytes(true)))) {
    program.frame_bytes = frame_.bytes;
    for (uint32_t index = 0, offset = 0; index < 2 * TEMPORARIES; offset += row_bytes(index++ >= TEMPORARIES))
        frame_.offsets.push_back(offset);
}

void Decoder::add(const Statement& statement) {
    statement_ = &statement;
    size_t start = program_.code.size();
    try {
        translate();
    } catch (const Error& gap) {  // a kernel may hold instructions that it never comes to
        program_.code.resize(start);
        emit(raise_gap, {}).note = &program_.notes.emplace_back(gap.what());
    }
    if (!statement.is_guarded()) return;
    if (!is_predicate(statement.guard)) malformed("a guard is no predicate");
    for (size_t at = start; at < program_.code.size(); at++) {
        Instruction& each = program_.code[at];
        each.is_guarded = true;
        each.guard_is_negated = statement.guard.negated;
        each.guard = Slot(Slot::registers, frame_.offsets[statement.guard.bits]);
    }
}

void Decoder::translate() {
    modifiers_.clear();
    widenings_.clear();
    temporaries_[0] = temporaries_[1] = 0;
    Definitions::Types types = Definitions::any;
    for (auto rest = statement_->mnemonic.substr(statement_->opcode().size()); !rest.empty();) {
        modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
        rest.remove_prefix(modifiers_.back().size() + 1);
        if (bytes_of_type(modifiers_.back())) types = types_of(modifiers_.back());
    }
    auto found = opcodes().find(statement_->opcode());
    Definitions::Define define = found == opcodes().end() ? nullptr
                                 : found->second[types]   ? found->second[types]
                                                          : found->second[Definitions::any];
    if (!define) lack();
    define(*this);
    if (!modifiers_.empty()) lack();
    for (auto [target, narrow, is_signed] : std::exchange(widenings_, {})) {
        if (is_signed) map([](int32_t a) { return int64_t(a); }, {target, narrow});
        else map([](uint32_t a) { return uint64_t(a); }, {target, narrow});
    }
}

void Decoder::lack() const { lacks("the instruction ", statement_->mnemonic.substr(0, 200)); }

bool Decoder::take(std::string_view modifier) {
    auto found = std::ranges::find(modifiers_, modifier);
    if (found == modifiers_.end()) return false;
    modifiers_.erase(found);
    return true;
}

std::string_view Decoder::take_one_of(std::initializer_list<std::string_view> modifiers) {
    for (auto each : modifiers)
        if (!modifiers_.empty() && take(each)) return each;
    return {};
}

std::string_view Decoder::take_type() {
    auto found = std::ranges::find_if(modifiers_, bytes_of_type);
    if (found == modifiers_.end()) lack();
    auto type = *found;
    modifiers_.erase(found);
    return type;
}

void Decoder::take_with_prefix(std::string_view prefix) {
    std::erase_if(modifiers_, [&](std::string_view each) { return each.starts_with(prefix); });
}

std::optional<Rounding> Decoder::take_rounding() {
    auto mode = take_one_of({"rn", "rm", "rp", "rz"});
    return mode.empty() ? std::nullopt : std::optional(Rounding(std::string_view("nmpz").find(mode[1])));
}

Space Decoder::take_space() {
    auto name =
        take_one_of({"param", "global", "shared", "local", "const", "shared::cta", "param::entry", "param::func"});
    if (name.empty()) return Space::generic;
    return name.starts_with("param")    ? Space::param
           : name.starts_with("shared") ? Space::shared
           : name == "local"            ? Space::local
                                        : Space::global;
}

const Operand& Decoder::operand(size_t index) const {
    if (index >= operand_count()) lack();
    return statement_->operands[index];
}

Value Decoder::value(size_t index) const {
    const Operand& given = operand(index);
    if (given.is_address || given.items.size() > 1) lack();
    return given.items.empty() ? given.value : given.items[0];
}

std::vector<Value> Decoder::items(size_t index) const {
    return operand(index).items.empty() ? std::vector{value(index)} : operand(index).items;
}

unsigned Decoder::bytes_of(Value value) const {
    size_t declared = function_.register_bytes.size();
    if (value.kind != Value::reg) return 0;
    return value.bits < declared ? function_.register_bytes[value.bits] : value.bits - declared < TEMPORARIES ? 4 : 8;
}

Value Decoder::temporary(bool is_wide) {
    if (temporaries_[is_wide] == TEMPORARIES) lack();
    return Value::in_register(function_.register_bytes.size() + is_wide * TEMPORARIES + temporaries_[is_wide]++);
}

Slot Decoder::constant(uint64_t bits, bool is_wide) {
    auto& rows = program_.constants;
    auto [place, is_new] = constants_[is_wide].try_emplace(bits, rows.size() * sizeof(Row));
    if (is_new) {
        Row row;
        for (unsigned word = 0; word < LANES; word++) row.lanes[word] = is_wide && word % 2 ? bits >> 32 : bits;
        rows.insert(rows.end(), is_wide ? 2 : 1, row);
    }
    return {Slot::constants, place->second};
}

Slot Decoder::source(Value value, bool is_wide) {
    if (value.negated) {
        Value opposite = temporary();
        value.negated = false;
        map([](bool a) { return !a; }, {opposite, value});
        value = opposite;
    }
    if (value.kind == Value::integer) return constant(value.bits, is_wide);
    if (value.kind == Value::float32)
        return constant(
            is_wide ? std::bit_cast<uint64_t>(double(std::bit_cast<float>(uint32_t(value.bits)))) : value.bits,
            is_wide);
    if (value.kind == Value::float64)
        return constant(is_wide ? value.bits : std::bit_cast<uint32_t>(float(std::bit_cast<double>(value.bits))),
                        is_wide);
    if (value.kind == Value::special && !is_wide) {
        bool is_per_thread = value.bits < THREAD_REGISTERS;
        return {is_per_thread ? Slot::thread : Slot::block,
                uint32_t((value.bits - (is_per_thread ? 0 : THREAD_REGISTERS)) * sizeof(Row))};
    }
    if (value.kind != Value::reg || (is_wide && bytes_of(value) < 8)) lack();
    if (!is_wide && bytes_of(value) == 8) {
        Value narrow = temporary();
        map([](uint64_t a) { return uint32_t(a); }, {narrow, value});
        value = narrow;
    }
    return {Slot::registers, frame_.offsets[value.bits]};
}

Slot Decoder::destination(Value value, bool is_wide, bool is_signed) {
    if (value.kind == Value::sink) value = temporary(is_wide);
    if (value.kind != Value::reg || value.negated || (is_wide && bytes_of(value) < 8)) lack();
    if (!is_wide && bytes_of(value) == 8) {
        widenings_.push_back({value, temporary(), is_signed});
        value = widenings_.back().narrow;
    }
    return {Slot::registers, frame_.offsets[value.bits]};
}

Instruction& Decoder::emit(Handler run, std::initializer_list<Slot> slots, Flow flow) {
    Instruction& instruction = program_.code.emplace_back();
    instruction.run = run;
    instruction.flow = flow;
    std::ranges::copy(slots, instruction.slots);
    return instruction;
}

Instruction& Decoder::emit_access(Handler run, Space space, const Operand& address, std::initializer_list<Slot> slots) {
    if (!address.is_address) lack();
    Value base = address.value;
    int64_t offset = address.offset;
    if (base.kind == Value::integer) {
        if (base.space != Space::generic) space = base.space;  // a variable knows where it is
        offset += std::exchange(base.bits, 0);
    }
    bool is_wide = base.kind == Value::integer || bytes_of(base) == 8;
    Instruction& instruction = emit(run, {source(base, is_wide)});
    std::ranges::copy(slots, instruction.slots + 1);
    instruction.number = offset;
    instruction.space = space;
    instruction.has_wide_address = is_wide;
    return instruction;
}

Instruction& Decoder::bind(Handler run, const Value* values, const bool* is_wide, size_t count, bool is_signed) {
    Slot slots[5];
    for (size_t index = 1; index < count; index++) slots[index] = source(values[index], is_wide[index]);
    return emit(run, {destination(values[0], is_wide[0], is_signed), slots[1], slots[2], slots[3], slots[4]});
}

void Decoder::round(Instruction& instruction, std::optional<Rounding> rounding) {
    if (!rounding || rounding == Rounding::nearest) return;
    instruction.rounded = std::exchange(instruction.run, run_rounded);
    instruction.number = int(*rounding);
}
