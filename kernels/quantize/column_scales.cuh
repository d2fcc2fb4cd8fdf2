// What the levels of column scales stand for. It follows src/reference/columns.rs.
#pragma once
#include "common.cuh"

constexpr u32 USUAL_LEVEL = 3, LEVELS = 16;
constexpr float LARGEST_COLUMN_FACTOR = 0x1p23f;

// A level's factor is 2 to this power.
INLINE int exponent_of(int level) { return level + max(level - 9, 0) + max(level - 13, 0); }
