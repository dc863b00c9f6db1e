// Vector arithmetic in which each lane holds another table row, and the products built on it.
// Lanes never mix on the way forward, so a row's output does not depend on its batch.

#include <stddef.h>

#if defined(__AVX512F__)
#define LANES 16
#define TILE 8  // outputs per tile of a product; twice as many sums must fit in registers
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#define LANES 8
#define TILE 4
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define TILE 4
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef ptrdiff_t count;

#ifdef __clang__
#define ZIP(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define ZIP(a, b, order) __builtin_shuffle(a, b, (ivec){order})
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) for (count i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 16") EACH(i, n)
#define ZERO ((vec){0})

INLINE vec splat(float x) { return x - ZERO; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec at_least(vec x, vec floor) { return choose(x < floor, floor, x); }  // keeps a NaN in x

// 2 to the power of x <= 0, within 3e-7. The floor keeps slow denormal numbers out of the gradients.
INLINE vec power_of_two(vec x) {
  const float rounder = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  x = at_least(x, splat(-40));
  vec shifted = x + rounder, f = x - (shifted - rounder);
  vec p = 1.3400432e-3f * f + 9.6760367e-3f;
  p = (((p * f + 5.5503272e-2f) * f + 2.4022107e-1f) * f + 6.9314719e-1f) * f + 1.0000001f;
  return p * (vec)(((ivec)shifted - (ivec)splat(rounder) + 127) << 23);
}

INLINE void transpose(vec square[LANES]) {
  UNROLLED(round, __builtin_ctz(LANES)) {
    vec zipped[LANES];
    UNROLLED(i, LANES / 2) {
      zipped[2 * i] = ZIP(square[i], square[i + LANES / 2], ZIP_LOW);
      zipped[2 * i + 1] = ZIP(square[i], square[i + LANES / 2], ZIP_HIGH);
    }
    UNROLLED(i, LANES) square[i] = zipped[i];
  }
}

// (rows, length) floats -> (length) vectors. Lanes beyond the last row are zero.
static void to_lanes(const float *from, count rows, count length, vec *to) {
  for (count at = 0; at < length; at += LANES) {
    vec square[LANES];
    UNROLLED(i, LANES) square[i] = i < rows ? *(const vec *)(from + i * length + at) : ZERO;
    transpose(square);
    UNROLLED(i, LANES) to[at + i] = square[i];
  }
}

static void to_rows(const vec *from, count rows, count length, float *to) {
  for (count at = 0; at < length; at += LANES) {
    vec square[LANES];
    UNROLLED(i, LANES) square[i] = from[at + i];
    transpose(square);
    UNROLLED(i, LANES) if (i < rows) *(vec *)(to + i * length + at) = square[i];
  }
}

typedef enum { STORE, ADD, RELU, IF_ACTIVE } Finish;

// y[t][o] = bias[o] + the sum over i of weight[o * out_step + i * in_step] * x[t][i].
// IF_ACTIVE keeps that only where `active` is positive, which is ReLU's gradient.
INLINE void product(const vec *x, count tokens, count ins, count outs, const float *weight,
                    count out_step, count in_step, const float *bias, Finish finish,
                    const vec *active, vec *y) {
  for (count t = 0; t < tokens; t += 2) {
    count pair = t + 1 < tokens ? 2 : 1;
    const vec *first = x + t * ins, *second = first + (pair - 1) * ins;
    for (count o = 0; o < outs; o += TILE) {
      vec sums[2][TILE];
      UNROLLED(j, TILE) sums[0][j] = sums[1][j] = bias ? splat(bias[o + j]) : ZERO;
      EACH(i, ins) {
        vec a = first[i], b = second[i];
        UNROLLED(j, TILE) {
          float w = weight[(o + j) * out_step + i * in_step];
          sums[0][j] += w * a;
          sums[1][j] += w * b;
        }
      }
      UNROLLED(k, 2) if (k < pair) UNROLLED(j, TILE) {
        count at = (t + k) * outs + o + j;
        vec sum = sums[k][j];
        if (finish == ADD) sum += y[at];
        if (finish == RELU) sum = at_least(sum, ZERO);
        if (finish == IF_ACTIVE) sum = choose(active[at] > ZERO, sum, ZERO);
        y[at] = sum;
      }
    }
  }
}

// total[i * wide_step + j * narrow_step] += the sum over tokens and lanes of wide[i] * narrow[j].
// `narrow` is turned into rows first, so that the sum over lanes needs no shuffles.
static void add_outer_products(const vec *wide, count wides, const vec *narrow, count narrows,
                               count tokens, float *total, count wide_step, count narrow_step,
                               float *rows) {
  EACH(t, tokens) to_rows(narrow + t * narrows, LANES, narrows, rows + t * LANES * narrows);
  for (count j = 0; j < narrows; j += 2 * LANES) {
    count pair = j + LANES < narrows ? 2 : 1;
    for (count i = 0; i < wides; i += TILE) {
      vec sums[2][TILE];
      UNROLLED(m, TILE) sums[0][m] = sums[1][m] = ZERO;
      EACH(t, tokens) {
        const float *factors = (const float *)(wide + t * wides + i);
        _Pragma("GCC unroll 1") EACH(lane, LANES) {
          const vec *row = (const vec *)(rows + (t * LANES + lane) * narrows + j);
          vec a = row[0], b = row[pair - 1];
          UNROLLED(m, TILE) {
            sums[0][m] += factors[m * LANES + lane] * a;
            sums[1][m] += factors[m * LANES + lane] * b;
          }
        }
      }
      UNROLLED(k, 2) if (k < pair) UNROLLED(m, TILE) {
        float *to = total + (i + m) * wide_step + (j + k * LANES) * narrow_step;
        if (narrow_step == 1) {
          *(vec *)to += sums[k][m];
        } else {
          float spilled[LANES];
          *(vec *)spilled = sums[k][m];
          EACH(lane, LANES) to[lane * narrow_step] += spilled[lane];
        }
      }
    }
  }
}

// total[i] += the sum over tokens and lanes of x[t][i], times factor[t][i] if there is one.
INLINE void add_sums(const vec *x, const vec *factor, count tokens, count width, float *total) {
  for (count i = 0; i < width; i += LANES) {
    vec sums[LANES];
    UNROLLED(j, LANES) sums[j] = ZERO;
    EACH(t, tokens) UNROLLED(j, LANES) {
      count at = t * width + i + j;
      if (factor) sums[j] += x[at] * factor[at];
      else sums[j] += x[at];
    }
    transpose(sums);
    UNROLLED(j, LANES) *(vec *)(total + i) += sums[j];
  }
}
