#include "ptx/parser.h"

#include <algorithm>
#include <charconv>

#include "errors.h"
#include "machine/warp.h"

namespace {

constexpr size_t MOST_REGISTERS = 1 << 22, MOST_STATEMENTS = 1 << 21, DEEPEST_NESTING = 200;
constexpr int DEEPEST_RECURSION = 3;

// A declared name. With a `count` it stands for a family of registers, as `%r<8>` does for `%r0` to `%r7`.
struct Name {
    std::string_view text;
    Value value;
    uint64_t count = 0;
};

// A label, with the statement that it stands before, or a branch to one, with its own statement.
struct Label {
    std::string_view name;
    size_t statement;
};

uint64_t reserve(uint64_t& used, const Declaration& declared) {
    uint64_t offset = (used + declared.alignment - 1) & -declared.alignment;
    used = offset + declared.bytes;
    return offset;
}

// What a kernel's parser shares with those of the functions that it inlines.
struct Unit {
    Module& module;
    Function function = {};
    std::unordered_map<std::string_view, Value> module_names = {};
    std::vector<std::string_view> callers = {};
    size_t depth = 0;
};

class Parser {
public:
    Parser(Unit& unit, std::string_view source) : unit_(unit), code_(unit.function.statements), lexer_(source) {}

    void kernel() {
        Signature& signature = unit_.function.signature;
        lexer_.next();
        each_in_parentheses([&] {
            lexer_.expect(".param");
            Declaration declared = read_declaration(lexer_);
            uint64_t offset = reserve(signature.parameter_bytes, declared);
            if (signature.parameter_bytes > MOST_PARAMETER_BYTES) malformed("its parameters are too large");
            signature.parameters.push_back({uint32_t(offset), uint32_t(declared.bytes)});
            names_.push_back({declared.name, Value::number(offset, Space::param)});
        });
        body();
        code_.push_back({.mnemonic = "exit"});
        if (signature.local_bytes > MOST_LOCAL_BYTES)
            lacks("room for ", signature.local_bytes, " bytes of local memory");
        if (signature.shared_bytes > MOST_STATIC_SHARED_BYTES) malformed("it declares too much shared memory");
    }

private:
    // The callee's parameters become other names for the caller's.
    void inlined(const std::vector<Value>& results_and_arguments) {
        size_t bound = 0;
        auto bind = [&] {
            if (!lexer_.accept(".param")) lacks("functions that take or return registers");
            if (bound == results_and_arguments.size()) malformed("a call has too few arguments");
            names_.push_back({read_declaration(lexer_).name, results_and_arguments[bound++]});
        };
        each_in_parentheses(bind);
        lexer_.next();
        each_in_parentheses(bind);
        body();
    }

    template <class Read>
    void each_in_parentheses(Read read) {
        if (!lexer_.accept("(") || lexer_.accept(")")) return;
        do read();
        while (lexer_.accept(","));
        lexer_.expect(")");
    }

    void body() {
        while (!lexer_.accept("{")) {
            auto word = lexer_.next();
            if (word == ".maxntid" || word == ".reqntid") {
                uint64_t threads = 1;
                do threads = std::min<uint64_t>(threads * lexer_.count(), 1024);
                while (lexer_.accept(","));
                unit_.function.signature.most_threads = threads;
            }
        }
        scope();
        if (!branches_.empty()) malformed("there is no label ", branches_[0].name.substr(0, 80));
        for (size_t each : returns_) code_[each].operands[0].value.bits = code_.size();
    }

    void scope() {
        if (++unit_.depth > DEEPEST_NESTING) malformed("its blocks nest too deeply");
        size_t outer_names = names_.size(), outer_branches = branches_.size();
        std::unordered_map<std::string_view, size_t> labels;
        while (!lexer_.accept("}")) {
            if (lexer_.accept("{")) {
                scope();
            } else if (lexer_.peek().starts_with('.')) {
                directive();
            } else if (!lexer_.accept(";")) {
                Value guard = lexer_.accept("@") ? value() : Value{};
                auto word = lexer_.next();
                if (lexer_.accept(":")) labels[word] = code_.size();
                else statement(word, guard);
            }
        }
        auto unresolved = std::remove_if(branches_.begin() + outer_branches, branches_.end(), [&](const Label& branch) {
            auto found = labels.find(branch.name);
            if (found != labels.end()) code_[branch.statement].operands[0].value.bits = found->second;
            return found != labels.end();
        });
        branches_.erase(unresolved, branches_.end());
        names_.resize(outer_names);
        unit_.depth--;
    }

    void directive() {
        if (lexer_.peek() == ".loc") return lexer_.skip_line();
        auto word = lexer_.next();
        if (word == ".reg") {
            registers();
        } else if (word == ".pragma") {
            while (lexer_.peek() != ";") lexer_.next();
        } else if (word == ".local" || word == ".param" || word == ".shared") {
            // A call's parameters are private to each thread, just as local memory is.
            Declaration declared = read_declaration(lexer_);
            auto& local_bytes = unit_.function.signature.local_bytes;
            Value place =
                word == ".shared" ? shared(declared) : Value::number(reserve(local_bytes, declared), Space::local);
            names_.push_back({declared.name, place});
        } else {
            lacks("the directive ", word.substr(0, 80));
        }
        lexer_.expect(";");
    }

    void registers() {
        auto type = lexer_.next();
        unsigned bytes = bytes_of_type(type.substr(1));
        if (!bytes) lacks("registers of the type ", type.substr(0, 80));
        auto& sizes = unit_.function.register_bytes;
        do {
            Name name{lexer_.next(), Value::in_register(sizes.size())};
            if (lexer_.accept("<")) {
                name.count = lexer_.count();
                lexer_.expect(">");
            }
            if (sizes.size() + name.count > MOST_REGISTERS) malformed("it has too many registers");
            sizes.resize(sizes.size() + std::max<uint64_t>(name.count, 1), type == ".pred" ? 0 : bytes);
            names_.push_back(name);
        } while (lexer_.accept(","));
    }

    Value shared(const Declaration& declared) {
        if (!declared.bytes) return Value::number(DYNAMIC_SHARED_START, Space::shared);
        return Value::number(STATIC_SHARED_START + reserve(unit_.function.signature.shared_bytes, declared),
                             Space::shared);
    }

    void statement(std::string_view mnemonic, Value guard) {
        if (code_.size() > MOST_STATEMENTS) lacks("room for a kernel of over ", MOST_STATEMENTS, " instructions");
        Statement read{mnemonic, guard};
        auto opcode = read.opcode();
        if (opcode == "call") {
            call(guard);
        } else if (opcode == "bra") {
            branches_.push_back({lexer_.next(), branch(guard)});
        } else if (opcode == "ret") {
            returns_.push_back(branch(guard));
        } else {
            read.operands.reserve(4);
            for (bool has_more = lexer_.peek() != ";"; has_more; has_more = lexer_.accept(","))
                read.operands.push_back(operand());
            code_.push_back(std::move(read));
        }
        lexer_.expect(";");
    }

    // Adds a branch whose target is yet to be set, and returns its place.
    size_t branch(Value guard) {
        code_.push_back({"bra", guard, {Operand{.value = {.kind = Value::label}}}});
        return code_.size() - 1;
    }

    void call(Value guard) {
        std::vector<Value> passed;
        auto pass = [&] { passed.push_back(value()); };
        each_in_parentheses(pass);
        lexer_.accept(",");
        auto callee = lexer_.next();
        lexer_.accept(",");
        each_in_parentheses(pass);
        auto source = unit_.module.function(callee);
        if (!source || std::ranges::count(unit_.callers, callee) == DEEPEST_RECURSION) {
            code_.push_back({source ? "call.recursive" : callee, guard});
            for (Value each : passed) code_.back().operands.push_back({.value = each, .is_address = true});
            return;
        }
        guard.negated = !guard.negated;
        std::optional<size_t> skip = guard.kind == Value::sink ? std::nullopt : std::optional(branch(guard));
        unit_.callers.push_back(callee);
        Parser(unit_, *source).inlined(passed);
        unit_.callers.pop_back();
        if (skip) code_[*skip].operands[0].value.bits = code_.size();
    }

    Operand operand() {
        Operand read;
        if (lexer_.accept("{")) {
            do read.items.push_back(value());
            while (lexer_.accept(","));
            lexer_.expect("}");
            return read;
        }
        read.is_address = lexer_.accept("[");
        read.value = value();
        if (lexer_.accept("|")) {
            read.items = {std::exchange(read.value, {}), value()};
        } else if (lexer_.accept("+") || lexer_.peek() == "-") {
            uint64_t offset = lexer_.number().bits;
            if (read.is_address) read.offset = offset;
            else if (read.value.kind == Value::integer) read.value.bits += offset;
            else malformed("an offset is added to a register");
        }
        if (read.is_address && lexer_.peek() == ",") lacks("textures, surfaces and tensor maps");
        if (read.is_address) lexer_.expect("]");
        return read;
    }

    Value value() {
        if (lexer_.at_number()) return lexer_.number();
        bool negated = lexer_.accept("!");
        Value found = look_up(lexer_.next());
        found.negated = negated;
        return found;
    }

    Value look_up(std::string_view word) {
        size_t stem = word.find_last_not_of("0123456789") + 1;
        uint64_t number = UINT64_MAX;
        std::from_chars(word.begin() + stem, word.end(), number);
        for (auto name = names_.rbegin(); name != names_.rend(); ++name) {
            if (!name->count && name->text == word) return name->value;
            if (number < name->count && name->text == word.substr(0, stem))
                return Value::in_register(name->value.bits + number);
        }
        auto known = unit_.module_names.find(word);
        return known != unit_.module_names.end() ? known->second : unit_.module_names[word] = outside_function(word);
    }

    Value outside_function(std::string_view word) {
        if (word == "_") return {};
        if (word == "WARP_SZ") return Value::number(LANES);
        if (word == "%clock" || word == "%clock64" || word == "%globaltimer") return {.kind = Value::clock};
        if (auto special = std::ranges::find(SPECIAL_REGISTERS, word); special != std::end(SPECIAL_REGISTERS))
            return {.kind = Value::special, .bits = uint64_t(special - SPECIAL_REGISTERS)};
        if (auto declared = unit_.module.shared_variable(word)) return shared(*declared);
        if (auto address = unit_.module.global_variable(word)) return Value::number(*address, Space::global);
        if (unit_.module.function(word)) lacks("pointers to functions");
        lacks("the name '", word.substr(0, 80), "': it is neither declared nor a special register that it has");
    }

    Unit& unit_;
    std::vector<Statement>& code_;
    Lexer lexer_;
    std::vector<Name> names_;      // the innermost last
    std::vector<Label> branches_;  // whose label has not been seen
    std::vector<size_t> returns_;
};

}  // namespace

Function parse_kernel(Module& module, std::string_view source) {
    Unit unit{module};
    Parser(unit, source).kernel();
    return std::move(unit.function);
}
