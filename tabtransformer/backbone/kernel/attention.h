// Self-attention for tiny heads. No matrix of weights is stored: the way back computes them anew.

#pragma once
#include "lanes.h"

typedef struct {
  count tokens, width, heads;
  count across;             // if not 0, the lanes hold so many tokens of one row: see `forward_row`
  const packed *projected;  // (tokens, 3, width): queries, keys and values
  packed *mixed;            // (tokens, width)
  vec *softmax;             // (heads, tokens, 2): the top score, and one over the sum of the weights
  vec *scratch;             // tokens * (5 * size + 1)
} Attention;

#define LOG2_E 1.44269504f

INLINE vec dot(vec sum, const packed *a, const packed *b, count size) {
  UNROLLED(i, size / PACK) sum = add_product(sum, a[i], b[i]);
  return sum;
}

// Scaled so that a score is the exponent of a power of two.
INLINE void read_query(Attention a, count size, count head, count t, packed *query) {
  const packed *from = a.projected + (3 * t * a.width + head * size) / PACK;
  vec scaled[size];
  UNROLLED(i, size) scaled[i] = get(from, i) * (LOG2_E / __builtin_sqrtf(size));
  put(query, scaled, size);
}

// Copies one head's keys (part 1) or values (part 2) side by side, packed or in fp32.
INLINE void gather(Attention a, count size, count head, count part, packed *as_packed, vec *plain) {
  EACH(u, a.tokens) {
    const packed *from = a.projected + ((3 * u + part) * a.width + head * size) / PACK;
    if (as_packed) UNROLLED(i, size / PACK) as_packed[u * (size / PACK) + i] = from[i];
    if (plain) UNROLLED(i, size) plain[u * size + i] = get(from, i);
  }
}

// The same where the lanes hold one row's tokens: each key or value goes to all lanes.
INLINE void spread(Attention a, count size, count head, count part, packed *as_packed, vec *plain) {
  EACH(u, a.across) {
    const packed *from = a.projected + ((3 * (u / LANES) + part) * a.width + head * size) / PACK;
    packed own[size / PACK];
    UNROLLED(i, size / PACK) own[i] = splat_packed((const float *)(from + i) + u % LANES);
    if (as_packed) UNROLLED(i, size / PACK) as_packed[u * (size / PACK) + i] = own[i];
    if (plain) UNROLLED(i, size) plain[u * size + i] = get(own, i);
  }
}

INLINE void attend_sized(Attention a, count size) {
  count tokens = a.across ? a.across : a.tokens, depth = size / PACK;
  vec *restrict keys = a.scratch, *restrict values = keys + tokens * depth;
  vec *restrict scores = values + tokens * size;
  EACH(head, a.heads) {
    if (a.across) spread(a, size, head, 1, keys, NULL), spread(a, size, head, 2, NULL, values);
    else gather(a, size, head, 1, keys, NULL), gather(a, size, head, 2, NULL, values);
    EACH(t, a.tokens) {
      vec query[depth], sums[size], top = splat(-__builtin_inff()), total = ZERO;
      read_query(a, size, head, t, query);
      EACH(u, tokens) top = at_least(top, scores[u] = dot(-ZERO, query, keys + u * depth, size));
      UNROLLED(i, size) sums[i] = ZERO;
      EACH(u, tokens) {
        vec weight = power_of_two(scores[u] - top);
        total += weight;
        UNROLLED(i, size) sums[i] += weight * values[u * size + i];
      }
      vec share = 1 / total, *softmax = a.softmax + 2 * (head * a.tokens + t);
      softmax[0] = top, softmax[1] = share;
      UNROLLED(i, size) sums[i] *= share;
      put(a.mixed + (t * a.width + head * size) / PACK, sums, size);
    }
  }
}

// Takes PACK queries at a time, so that one product adds all their parts to a key's gradient.
INLINE void attend_back_sized(Attention a, count size, const packed *d_mixed, packed *d_projected) {
  count tokens = a.tokens, w = a.width, depth = size / PACK, n = tokens * size;
  vec *keys = a.scratch, *values = keys + n, *plain_keys = PACK > 1 ? values + n : keys;
  vec *restrict d_keys = values + 2 * n, *restrict d_values = d_keys + n;
  EACH(head, a.heads) {
    gather(a, size, head, 1, keys, PACK > 1 ? plain_keys : NULL);
    gather(a, size, head, 2, values, NULL);
    EACH(i, n) d_keys[i] = d_values[i] = ZERO;
    for (count first = 0; first < tokens; first += PACK) {
      packed query[PACK][depth], d_out[PACK][depth], queries[size], d_outs[size];
      vec d_query[PACK][size], less_top[PACK], less_mean[PACK];
      UNROLLED(k, PACK) {
        count t = first + k < tokens ? first + k : first, at = (t * w + head * size) / PACK;
        const vec *softmax = a.softmax + 2 * (head * tokens + t);
        vec shared[size], share = softmax[1] * (float)(t == first + k);  // 0 beyond the last token
        UNROLLED(i, size) shared[i] = get(d_mixed + at, i) * share;
        UNROLLED(i, size) d_query[k][i] = ZERO;
        put(d_out[k], shared, size);
        read_query(a, size, head, t, query[k]);
        less_top[k] = -softmax[0];
        less_mean[k] = -dot(ZERO, d_out[k], a.mixed + at, size);
      }
      UNROLLED(i, size) {
        packed of_query[PACK], of_d_out[PACK];
        UNROLLED(k, PACK) of_query[k] = query[k][i / PACK], of_d_out[k] = d_out[k][i / PACK];
        queries[i] = repack(of_query, i % PACK), d_outs[i] = repack(of_d_out, i % PACK);
      }
      EACH(u, tokens) {
        vec weight[PACK], d_score[PACK];
        UNROLLED(k, PACK) {
          weight[k] = power_of_two(dot(less_top[k], query[k], keys + u * depth, size));
          d_score[k] = weight[k] * dot(less_mean[k], d_out[k], values + u * depth, size);
          UNROLLED(i, size) d_query[k][i] += d_score[k] * plain_keys[u * size + i];
        }
        packed weights = pack(weight), d_scores = pack(d_score);
        UNROLLED(i, size) {
          d_keys[u * size + i] = add_product(d_keys[u * size + i], d_scores, queries[i]);
          d_values[u * size + i] = add_product(d_values[u * size + i], weights, d_outs[i]);
        }
      }
      UNROLLED(k, PACK) if (first + k < tokens) {
        UNROLLED(i, size) d_query[k][i] *= 1 / __builtin_sqrtf(size);
        put(d_projected + (3 * (first + k) * w + head * size) / PACK, d_query[k], size);
      }
    }
    EACH(u, tokens) {
      UNROLLED(i, size) d_keys[u * size + i] *= 1 / LOG2_E;
      put(d_projected + ((3 * u + 1) * w + head * size) / PACK, d_keys + u * size, size);
      put(d_projected + ((3 * u + 2) * w + head * size) / PACK, d_values + u * size, size);
    }
  }
}

// A size that the compiler knows keeps a query in registers.
static void attend(Attention a) {
  count size = a.width / a.heads;
  if (size == 4) attend_sized(a, 4);
  else if (size == 8) attend_sized(a, 8);
  else attend_sized(a, size);
}

static void attend_back(Attention a, const packed *d_mixed, packed *d_projected) {
  count size = a.width / a.heads;
  if (size == 4) attend_back_sized(a, 4, d_mixed, d_projected);
  else if (size == 8) attend_back_sized(a, 8, d_mixed, d_projected);
  else attend_back_sized(a, size, d_mixed, d_projected);
}
