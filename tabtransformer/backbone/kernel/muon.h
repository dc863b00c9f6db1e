// Muon's iteration on small square matrices. `muon.orthogonalised` has the plain version.
//
// Here the lanes hold neighbouring numbers of a matrix's row. Its size is a multiple of 16.

#pragma once
#include "lanes.h"

// out = alpha * a @ b + beta * b
static void multiply(count size, const float *a, const float *b, float alpha, float beta, float *out) {
  for (count i = 0; i < size; i += 8) {
    for (count j = 0; j < size; j += LANES) {
      vec sums[8];
      UNROLLED(m, 8) sums[m] = ZERO;
      EACH(k, size) {
        vec row = *(const vec *)(b + k * size + j);
        UNROLLED(m, 8) sums[m] += a[(i + m) * size + k] * row;
      }
      UNROLLED(m, 8) {
        count at = (i + m) * size + j;
        *(vec *)(out + at) = alpha * sums[m] + beta * *(const vec *)(b + at);
      }
    }
  }
}

static void turned(count size, const float *x, float *out) {
  for (count i = 0; i < size; i += LANES) {
    for (count j = 0; j < size; j += LANES) {
      vec square[LANES];
      UNROLLED(m, LANES) square[m] = *(const vec *)(x + (i + m) * size + j);
      transpose(square);
      UNROLLED(m, LANES) *(vec *)(out + (j + m) * size + i) = square[m];
    }
  }
}

// Works in place on n matrices. `scratch` has room for three more.
void orthogonalise(count n, count size, count iterations, const float *coefficients, float *x, float *scratch) {
  count cells = size * size;
  float *other = scratch, *gram = scratch + cells, *polynomial = scratch + 2 * cells;
  for (; n; n--, x += cells) EACH(turn, iterations) {
    turned(size, x, other);
    multiply(size, x, other, 1, 0, gram);
    multiply(size, gram, gram, coefficients[2], coefficients[1], polynomial);
    multiply(size, polynomial, x, 1, coefficients[0], other);
    __builtin_memcpy(x, other, cells * sizeof *x);
  }
}
