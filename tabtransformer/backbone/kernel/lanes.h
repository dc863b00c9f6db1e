// Vector arithmetic in which each lane holds another table row.
// Lanes never mix on the way forward, so a row's output does not depend on its batch.

#pragma once
#include <stddef.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TILE 8  // outputs per tile of a product; twice as many sums must fit in registers
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#include <immintrin.h>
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
typedef unsigned uvec __attribute__((vector_size(4 * LANES), aligned(4)));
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

#ifdef __AVX512F__
INLINE vec at_least(vec x, vec floor) { return _mm512_max_ps(floor, x); }  // keeps a NaN in x
INLINE vec nearest(vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
INLINE vec doubled(vec x, vec times) { return _mm512_scalef_ps(x, times); }
#else
#define ROUNDER 12582912.0f  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
#ifdef __AVX2__
INLINE vec at_least(vec x, vec floor) { return _mm256_max_ps(floor, x); }
#else
INLINE vec at_least(vec x, vec floor) { return choose(x < floor, floor, x); }
#endif
INLINE vec nearest(vec x) { return x + ROUNDER - ROUNDER; }
INLINE vec doubled(vec x, vec times) { return x * (vec)((uvec)(times + (ROUNDER + 127)) << 23); }
#endif

// The factors of products are `packed`: a lane holds PACK neighbouring numbers. Sums are fp32.
typedef vec packed;

#ifdef BF16
#define PACK 2
INLINE vec unpack(packed x, count k) { return (vec)(k ? (uvec)x & 0xffff0000 : (uvec)x << 16); }
// The k-th number of each of PACK vectors, in one.
INLINE packed repack(const packed *x, count k) {
  uvec a = (uvec)x[0], b = (uvec)x[1];
  return (packed)(k ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16);
}
#ifdef __AVX512BF16__
INLINE packed pack(const vec *x) {
  const uvec lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(x[1], x[0]);
  return (packed)_mm512_permutexvar_epi16((__m512i)(lane | (lane + LANES) << 16), halves);
}
INLINE vec add_product(vec sum, packed a, packed b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
INLINE packed splat_packed(const float *x) { return _mm512_set1_ps(*x); }
#else  // What those instructions compute, without them. It is slower than fp32.
INLINE uvec to_nearest_even(vec x) { return (uvec)x + 0x7fff + ((uvec)x >> 16 & 1); }
INLINE packed pack(const vec *x) {
  return (packed)(to_nearest_even(x[0]) >> 16 | (to_nearest_even(x[1]) & 0xffff0000));
}
INLINE vec add_product(vec sum, packed a, packed b) {
  return sum + unpack(a, 1) * unpack(b, 1) + unpack(a, 0) * unpack(b, 0);
}
INLINE packed splat_packed(const float *x) { return _mm256_set1_ps(*x); }
#endif
#else
#define PACK 1
INLINE packed pack(const vec *x) { return x[0]; }
INLINE vec unpack(packed x, count k) { return x; }
INLINE packed repack(const packed *x, count k) { return x[0]; }
INLINE vec add_product(vec sum, packed a, packed b) { return sum + a * b; }
INLINE packed splat_packed(const float *x) { return splat(*x); }
#endif

INLINE vec get(const packed *x, count i) { return unpack(x[i / PACK], i % PACK); }
INLINE void put(packed *to, const vec *from, count n) { UNROLLED(i, n / PACK) to[i] = pack(from + PACK * i); }

// 2 to the power of x <= 0, within 3e-7, or 1e-4 beside bf16. The floor keeps slow denormal numbers
// out of the gradients.
INLINE vec power_of_two(vec x) {
  x = at_least(x, splat(-40));
  vec whole = nearest(x), f = x - whole;
  if (PACK > 1) return doubled(((5.517167e-2f * f + 0.24261112f) * f + 0.69326099f) * f + 0.99992807f, whole);
  vec p = (1.3400432e-3f * f + 9.6760367e-3f) * f + 5.5503272e-2f;
  return doubled(((p * f + 2.4022107e-1f) * f + 6.9314719e-1f) * f + 1.0000001f, whole);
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

// total[i] += the sum over the lanes of x[i], for LANES values of i. Spoils x.
INLINE void add_across_lanes(vec *x, float *total) {
  transpose(x);
  UNROLLED(i, LANES) *(vec *)total += x[i];
}
