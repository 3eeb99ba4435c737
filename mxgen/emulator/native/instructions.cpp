// The table from opcode to model, and the interpreter for the listings that translate.py writes.
#include <regex.h>

#include <cctype>
#include <cstdlib>
#include <string>

#include "machine.h"

namespace {

struct Row {
    regex_t pattern;
    Model (*make)(const Opcode&);
};

struct Instruction {
    bool negated;
    Operand guard;
    const char* opcode;
    std::vector<std::vector<Operand>> operands;
    Model model;  // none for a branch
};

using Statement = std::vector<Instruction>;

struct Listing {
    const char* text;
    std::vector<Statement> statements;
};

const struct {
    const char* name;
    u32 (*read)();
} SPECIAL_REGISTERS[] = {
    {"laneid", [] { return u32(self->lane()); }},
    {"tid.x", [] { return threadIdx.x; }},
    {"ctaid.x", [] { return blockIdx.x; }},
    {"cluster_ctarank", [] { return u32(self->block->rank); }},
    {"cluster_ctaid.x", [] { return u32(self->block->rank); }},
    {"cluster_nctarank", [] { return u32(launch.cluster); }},
    {"clusterid.x", [] { return blockIdx.x / launch.cluster; }},
    {"nclusterid.x", [] { return gridDim.x / launch.cluster; }},
    {"dynamic_smem_size", [] { return u32(launch.shared_bytes); }},
};

std::vector<Listing> listings;
const Statement* statements;

std::vector<Row>& table() {
    static std::vector<Row> rows;
    return rows;
}

regex_t compiled(const char* pattern) {
    std::string whole = "^(";
    for (const char* c = pattern; *c; ++c) whole += *c == '.' ? "\\." : std::string(1, *c);
    regex_t expression;
    if (regcomp(&expression, (whole + ")$").c_str(), REG_EXTENDED | REG_NOSUB)) fail("bad pattern: %s", pattern);
    return expression;
}

bool matches(const regex_t& pattern, const char* text) { return !regexec(&pattern, text, 0, nullptr, 0); }

Model model_for(const char* opcode) {
    for (const Row& row : table())
        if (matches(row.pattern, opcode)) return row.make(Opcode{opcode});
    fail("unknown instruction %s: add a model for it in mxgen/emulator/models/", opcode);
}

Operand parse_element(char* text) {
    Operand operand{*strsep(&text, ":"), 0, 0};
    const char* index = strsep(&text, ":");
    operand.index = atoi(index), operand.constant = strtoull(text, nullptr, 10);
    if (operand.kind != 's') return operand;
    for (const auto& special : SPECIAL_REGISTERS) {
        if (!strcmp(special.name, index)) return operand;
        ++operand.index;
    }
    fail("unknown special register %%%s", index);
}

Instruction parse_instruction(char* line) {
    Instruction instruction;
    instruction.negated = !strcmp(strsep(&line, " "), "unless");
    instruction.guard = parse_element(strsep(&line, " "));
    instruction.opcode = strsep(&line, " ");
    while (char* operand = strsep(&line, " ")) {
        instruction.operands.emplace_back();
        while (char* element = strsep(&operand, ",")) instruction.operands.back().push_back(parse_element(element));
    }
    if (!Opcode{instruction.opcode}.has("bra")) instruction.model = model_for(instruction.opcode);
    return instruction;
}

}  // namespace

TableEntry::TableEntry(const char* pattern, Model (*make)(const Opcode&)) {
    table().push_back({compiled(pattern), make});
}

bool Opcode::has(const char* modifier) const {
    return ("." + std::string(text) + ".").find("." + std::string(modifier) + ".") != std::string::npos;
}

int Opcode::number_after(const char* prefix) const {
    for (const char* at = text; (at = strstr(at, prefix)); ++at)
        if (isdigit(at[strlen(prefix)])) return atoi(at + strlen(prefix));
    return 0;
}

std::vector<const char*> Opcode::types() const {
    static const regex_t type = compiled("pred|([busf]|bf|tf)(8|16|32|64)(x2)?|u?e[0-9]m[0-9](x[24])?");
    std::vector<const char*> found;
    for (char* rest = strdup(text); const char* word = strsep(&rest, ".");)
        if (matches(type, word)) found.push_back(word);
    return found;
}

u64 Call::read_other(const Operand& from) const {
    switch (from.kind) {
        case 'h':
            return *reinterpret_cast<u16*>(values[from.index]) + from.constant;
        case 'd':
            return *reinterpret_cast<u64*>(values[from.index]) + from.constant;
        case 'r':
            return registers[from.index] + from.constant;
        case 's':
            return SPECIAL_REGISTERS[from.index].read();
        default:
            fail("a label is used as a value");
    }
}

void Call::write_other(const Operand& to, u64 value) {
    switch (to.kind) {
        case 'h':
            *reinterpret_cast<u16*>(values[to.index]) = value;
            break;
        case 'd':
            *reinterpret_cast<u64*>(values[to.index]) = value;
            break;
        case 'r':
            registers[to.index] = value;
            break;
        case 'c':
            break;  // the sink, _
        default:
            fail("it writes %%%d, which the asm statement lists as an input", to.index);
    }
}

u32* Call::variable(int operand, int element) const {
    const Operand& to = at(operand, element);
    if (to.kind != 'w') fail("operand %d must be a 32-bit output of the asm statement", operand);
    return reinterpret_cast<u32*>(values[to.index]);
}

void use_listing(const char* text) {
    for (const Listing& listing : listings)
        if (listing.text == text) return void(statements = listing.statements.data());
    std::vector<Statement> parsed(1);
    for (char* rest = strdup(text); char* line = strsep(&rest, "\n");) {
        if (*line)
            parsed.back().push_back(parse_instruction(line));
        else
            parsed.emplace_back();
    }
    listings.push_back({text, std::move(parsed)});
    statements = listings.back().statements.data();
}

extern "C" void emu_execute(int number, u64* values) {
    const Statement& statement = statements[number];
    Call call;
    call.values = values;
    for (size_t next = 0; next < statement.size();) {
        const Instruction& instruction = statement[next++];
        if (!call.read(instruction.guard) != instruction.negated) continue;
        call.operands = instruction.operands.data(), call.arity = instruction.operands.size();
        self->doing = instruction.opcode;
        if (instruction.model)
            instruction.model(call);
        else
            next = call.at(0, 0).index;
    }
    self->doing = nullptr;
}
