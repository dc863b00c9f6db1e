// A linear layer's three products: its output, its input's gradient and its weight's gradient.

#pragma once
#include "lanes.h"

#define GROUPS 8  // of PACK tokens, per pass of `add_outer_products`: so many stay in the L1 cache

// Memory that the next layer will need. The products, which are busy with arithmetic, fetch it.
typedef struct { const vec *at, *end; } Ahead;

INLINE void fetch(Ahead *ahead, count vectors) {
  if (ahead->at >= ahead->end) return;
  UNROLLED(i, vectors) __builtin_prefetch(ahead->at + i, 0, 2);
  ahead->at += vectors;
}

// An (outs, ins) matrix, or the transpose of an (ins, outs) one, in the order that `product` reads.
static void arrange(const float *weight, count ins, count outs, int transposed, packed *to) {
  for (count o = 0; o < outs; o += LANES) {
    for (count i = 0; i < ins; i += LANES, to += LANES / PACK) {
      vec square[LANES];
      UNROLLED(j, LANES) {
        square[j] = *(const vec *)(weight + (transposed ? (i + j) * outs + o : (o + j) * ins + i));
      }
      if (!transposed) transpose(square);
      put(to, square, LANES);
    }
  }
}

// STORE and ADD give fp32, and the others packed numbers. IF_ACTIVE keeps a sum only where `active`
// is positive, which is ReLU's gradient.
typedef enum { STORE, ADD, PACKED, RELU, IF_ACTIVE } Finish;

// y[t][o] = bias[o] + the sum over i of weight[o][i] * x[t][i].
INLINE void product(const packed *x, count tokens, count ins, count outs, const packed *arranged,
                    const float *bias, Finish finish, const packed *active, vec *y, Ahead *ahead) {
  count depth = ins / PACK;
  for (count t = 0; t < tokens; t += 2) {
    count pair = t + 1 < tokens ? 2 : 1;
    const packed *first = x + t * depth, *second = first + (pair - 1) * depth;
    for (count o = 0; o < outs; o += TILE) {
      const float *weights = (const float *)(arranged + o / LANES * depth) + o % LANES;
      vec sums[2][TILE];
      UNROLLED(j, TILE) sums[0][j] = sums[1][j] = bias ? splat(bias[o + j]) : ZERO;
      fetch(ahead, 8);
      EACH(i, depth) {
        packed a = first[i], b = second[i];
        UNROLLED(j, TILE) {
          packed weight = splat_packed(weights + i * LANES + j);
          sums[0][j] = add_product(sums[0][j], a, weight);
          sums[1][j] = add_product(sums[1][j], b, weight);
        }
      }
      UNROLLED(k, 2) if (k < pair) {
        count at = (t + k) * outs + o;
        UNROLLED(j, TILE) {
          vec sum = sums[k][j];
          if (finish == STORE) y[at + j] = sum;
          if (finish == ADD) y[at + j] += sum;
          if (finish == RELU) sums[k][j] = at_least(sum, ZERO);
          if (finish == IF_ACTIVE) sums[k][j] = choose(get(active + at / PACK, j) > ZERO, sum, ZERO);
        }
        if (finish >= PACKED) put(y + at / PACK, sums[k], TILE);
      }
    }
  }
}

// n numbers from `at` of token t and its neighbours, packed across tokens instead of along them.
INLINE void across_tokens(const packed *x, count tokens, count width, count t, count at, count n,
                          packed *to) {
  UNROLLED(i, n / PACK) {
    packed each[PACK];
    UNROLLED(k, PACK) each[k] = t + k < tokens ? x[((t + k) * width + at) / PACK + i] : ZERO;
    UNROLLED(k, PACK) to[PACK * i + k] = repack(each, k);
  }
}

// total[i][j] += the sum over tokens and lanes of wide[i] * narrow[j]. `narrow` is turned into rows
// first, GROUPS * narrows vectors of them, so that the sum over lanes needs no shuffles.
static void add_outer_products(const packed *wide, count wides, const packed *narrow, count narrows,
                               count tokens, float *total, packed *rows, Ahead *ahead) {
  count across = narrows / LANES;
  for (count t = 0; t < tokens; t += GROUPS * PACK) {
    count left = (tokens - t + PACK - 1) / PACK, groups = left < GROUPS ? left : GROUPS;
    EACH(g, groups) EACH(j, across) {
      packed square[LANES];
      across_tokens(narrow, tokens, narrows, t + g * PACK, j * LANES, LANES, square);
      transpose(square);
      UNROLLED(lane, LANES) rows[(j * GROUPS + g) * LANES + lane] = square[lane];
    }
    for (count i = 0; i < wides; i += TILE) {
      packed tile[GROUPS][TILE] __attribute__((aligned(64)));
      EACH(g, groups) across_tokens(wide, tokens, wides, t + g * PACK, i, TILE, tile[g]);
      for (count j = 0; j < across; j += 2) {
        count pair = j + 1 < across ? 2 : 1;
        const packed *first = rows + j * GROUPS * LANES, *second = first + (pair - 1) * GROUPS * LANES;
        vec sums[2][TILE];
        UNROLLED(m, TILE) sums[0][m] = sums[1][m] = ZERO;
        EACH(g, groups) {
          fetch(ahead, 6);
          _Pragma("GCC unroll 1") EACH(lane, LANES) {
            packed a = first[g * LANES + lane], b = second[g * LANES + lane];
            UNROLLED(m, TILE) {
              packed factor = splat_packed((const float *)&tile[g][m] + lane);
              sums[0][m] = add_product(sums[0][m], a, factor);
              sums[1][m] = add_product(sums[1][m], b, factor);
            }
          }
        }
        UNROLLED(k, 2) if (k < pair) UNROLLED(m, TILE) {
          *(vec *)(total + (i + m) * narrows + (j + k) * LANES) += sums[k][m];
        }
      }
    }
  }
}

// total[i] += the sum over tokens and lanes of x[t][i].
static void add_sums(const packed *x, count tokens, count width, float *total) {
  for (count i = 0; i < width; i += LANES) {
    vec sums[LANES];
    UNROLLED(j, LANES) sums[j] = ZERO;
    EACH(t, tokens) UNROLLED(j, LANES) sums[j] += get(x + (t * width + i) / PACK, j);
    add_across_lanes(sums, total + i);
  }
}
