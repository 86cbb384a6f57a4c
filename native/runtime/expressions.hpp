// A program's sizes, as arithmetic on the numbers that it is given.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/failure.hpp"

namespace primcache {

// `Expression` in core/program.py. Those that it refers to come before it.
struct Expression {
    enum Operation { constant, input, add, multiply, floor_divide, modulo, maximum, minimum };

    Operation operation;
    int64_t first, second;
};

// Gives each expression's value. `number_at` takes the position of an input.
template <typename Read>
std::vector<int64_t> evaluate(const std::vector<Expression> &expressions, Read number_at) {
    std::vector<int64_t> values;
    values.reserve(expressions.size());
    const auto value_of = [&](const Expression &expression) {
        if (expression.operation == Expression::constant) return expression.first;
        if (expression.operation == Expression::input) return number_at(expression.first);
        const int64_t a = values.at(expression.first), b = values.at(expression.second);
        if (expression.operation == Expression::add) return a + b;
        if (expression.operation == Expression::multiply) return a * b;
        if (expression.operation == Expression::maximum) return std::max(a, b);
        if (expression.operation == Expression::minimum) return std::min(a, b);
        if (b == 0) throw Failure(PC_FAILED, "expected a size to divide by, got 0");
        const int64_t quotient = a / b - (a % b != 0 && (a < 0) != (b < 0));
        return expression.operation == Expression::modulo ? a - quotient * b : quotient;
    };
    for (const Expression &expression : expressions) values.push_back(value_of(expression));
    return values;
}

} // namespace primcache
