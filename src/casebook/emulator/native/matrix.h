// Wave matrix multiply-accumulate: D = A x B + C on 16 x 16 tiles that are spread over a wave's lanes.
// The layouts are those of https://github.com/ROCm/amd_matrix_instruction_calculator.
#pragma once
#include "machine.h"

enum : u64 { RDNA4_LAYOUT = 1, BFLOAT_INPUTS = 2, NARROW_RESULT = 4 };

#ifdef LIBRARY
using Row = f32 __attribute__((ext_vector_type(16)));
struct Rows { Row of[LANES / 16]; };  // a register, 16 lanes at a time

INLINE Rows widened(V<u32> halves, bool is_bfloat) {
  return as<Rows>(is_bfloat ? as<V<f32>>(halves << 16) : to<f32>(as<V<f16>>(to<u16>(halves))));
}

INLINE V<u32> narrowed(V<f32> values, bool is_bfloat) {
  if (!is_bfloat) return to<u32>(as<V<u16>>(to<f16>(values)));
  V<u32> word = as<V<u32>>(values);
  return values != values ? V<u32>(0x7fc0) : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

INSTRUCTION(v_wmma) {
  constexpr int sets = LANES / 16, results = 16 / sets;
  bool rdna4 = m & RDNA4_LAYOUT, is_bfloat = m & BFLOAT_INPUTS;
  // Lane i of a set holds row i of A and column i of B. On RDNA3 each set holds all 16 terms of the sum, and on
  // RDNA4 the sets share them out.
  int terms = rdna4 ? 16 / sets : 16;
  Rows left[16], right[16], sums[results];
  for (int term = 0; term < terms; term++) {
    left[term] = widened(w.v[u32(a) + term / 2] >> 16 * (term % 2), is_bfloat);
    right[term] = widened(w.v[u32(b) + term / 2] >> 16 * (term % 2), is_bfloat);
  }
  auto place = [&](Operand first, int result) {
    if (kind_of(first) != VECTOR) return first & ~HIGH_HALF;
    return m & NARROW_RESULT && rdna4 ? (first + result / 2) | (result % 2 ? HIGH_HALF : 0) : first + result;
  };
  for (int result = 0; result < results; result++) {
    Operand before = place(c, result);
    if (!(m & NARROW_RESULT)) sums[result] = as<Rows>(read<f32>(w, before));
    else sums[result] = is_bfloat ? as<Rows>(bfloat(w, before)) : as<Rows>(read<f16>(w, before));
  }
  for (int set = 0; set < sets; set++)
    for (int k = 0; k < 16; k++) {
      int term = rdna4 ? k / sets : k, holder = rdna4 ? k % sets : set;
      const f32 *column = reinterpret_cast<const f32 *>(&left[term].of[holder]);
#pragma unroll
      for (int result = 0; result < results; result++) {
        int row = rdna4 ? result + 8 * (set % 2) + 4 * (set / 2) : result * sets + set;
        sums[result].of[set] = FMA(Row(column[row]), right[term].of[holder], sums[result].of[set]);
      }
    }
  for (int result = 0; result < results; result++) {
    V<f32> values = as<V<f32>>(sums[result]);
    if (m & NARROW_RESULT) write<u16>(w, place(d, result), narrowed(values, is_bfloat));
    else write<f32>(w, place(d, result), values);
  }
}
#else
extern "C" void v_wmma(OPERANDS);  // too long to gain from inlining
#endif
