// The encoder's layers, forward and backward, in fp32. `encoder.Layer` is the plain version.
//
// LANES rows at a time go through all layers, so that their activations stay in the cache. An
// activation is (tokens, width) vectors. The width is a multiple of 16.

#include "lanes.h"

typedef struct { count tokens, width, heads, layers, pre_norm; } Shape;

// One layer's parameters, or their gradients, in the order of `Layer.parameters()`.
typedef struct { float *weight, *bias; } Affine;
typedef struct { Affine project, combine, attention_norm, expand, contract, feed_forward_norm; } Layer;

// What a layer keeps for the way back. A block is attention or feed-forward, with its norm.
typedef struct { vec *input, *normal, *inverse_deviation; } Block;
typedef struct { Block attention, feed_forward; vec *projected, *mixed, *hidden; } Kept;

typedef struct { vec *x, *wide, *narrow, *rows, *head; } Scratch;

static Affine take_affine(float **next, count weights, count biases) {
  Affine affine = {*next, *next + weights};
  *next += weights + biases;
  return affine;
}

static Layer layer_at(const Shape *s, float *all, count index) {
  count w = s->width;
  float *next = all + index * (12 * w * w + 13 * w);
  Layer layer;
  layer.project = take_affine(&next, 3 * w * w, 3 * w);
  layer.combine = take_affine(&next, w * w, w);
  layer.attention_norm = take_affine(&next, w, w);
  layer.expand = take_affine(&next, 4 * w * w, 4 * w);
  layer.contract = take_affine(&next, 4 * w * w, w);
  layer.feed_forward_norm = take_affine(&next, w, w);
  return layer;
}

count lanes(void) { return LANES; }
count kept_vectors(const Shape *s) { return s->tokens * (12 * s->width + 2); }  // per layer
count scratch_vectors(const Shape *s) { return s->tokens * (11 * s->width + 2); }

static Kept kept_at(const Shape *s, vec *all, count index) {
  count n = s->tokens * s->width;
  vec *at = all + index * kept_vectors(s);
  return (Kept){{at, at + n, at + 12 * n}, {at + 2 * n, at + 3 * n, at + 12 * n + s->tokens},
                at + 4 * n, at + 7 * n, at + 8 * n};
}

static Scratch scratch_at(const Shape *s, vec *at) {
  count n = s->tokens * s->width;
  return (Scratch){at, at + n, at + 5 * n, at + 6 * n, at + 7 * n};
}

static void norm(const Shape *s, Affine affine, const vec *x, Block kept, vec *y) {
  count w = s->width;
  EACH(t, s->tokens) {
    vec mean = ZERO, variance = ZERO, inverse;
    EACH(i, w) mean += x[t * w + i];
    mean /= (float)w;
    EACH(i, w) variance += (x[t * w + i] - mean) * (x[t * w + i] - mean);
    variance = variance / (float)w + 1e-5f;
    EACH(lane, LANES) inverse[lane] = 1 / __builtin_sqrtf(variance[lane]);
    kept.inverse_deviation[t] = inverse;
    EACH(i, w) {
      vec normal = kept.normal[t * w + i] = (x[t * w + i] - mean) * inverse;
      y[t * w + i] = normal * affine.weight[i] + affine.bias[i];
    }
  }
}

// Turns the gradient of a norm's output into that of its input, in place.
static void norm_back(const Shape *s, Affine affine, Affine gradient, Block kept, vec *d) {
  count w = s->width;
  add_sums(d, kept.normal, s->tokens, w, gradient.weight);
  add_sums(d, NULL, s->tokens, w, gradient.bias);
  EACH(t, s->tokens) {
    const vec *normal = kept.normal + t * w;
    vec *token = d + t * w, mean = ZERO, slope = ZERO;
    EACH(i, w) {
      token[i] *= affine.weight[i];
      mean += token[i];
      slope += token[i] * normal[i];
    }
    mean /= (float)w;
    slope /= (float)w;
    EACH(i, w) token[i] = (token[i] - mean - slope * normal[i]) * kept.inverse_deviation[t];
  }
}

// All heads of `size`. With `d_mixed` it goes back instead, and computes the weights anew.
INLINE void attend_sized(const Shape *s, count size, const vec *projected, vec *mixed,
                         const vec *d_mixed, vec *d_projected, vec *restrict scratch) {
  count tokens = s->tokens, w = s->width, n = tokens * size;
  vec *keys = scratch, *values = keys + n, *d_keys = values + n, *d_values = d_keys + n;
  vec *weights = d_values + n;
  const float scale = 1 / __builtin_sqrtf(size), log2_e = 1.44269504f;
  for (count head = 0; head < w; head += size) {
    EACH(u, tokens) EACH(i, size) {
      keys[u * size + i] = projected[(3 * u + 1) * w + head + i];
      values[u * size + i] = projected[(3 * u + 2) * w + head + i];
      if (d_mixed) d_keys[u * size + i] = d_values[u * size + i] = ZERO;
    }
    EACH(t, tokens) {
      vec query[size], sums[size], top = splat(-__builtin_inff()), total = ZERO;
      UNROLLED(i, size) query[i] = projected[3 * t * w + head + i] * (scale * log2_e);
      UNROLLED(i, size) sums[i] = ZERO;
      EACH(u, tokens) {
        vec score = query[0] * keys[u * size];
        UNROLLED(i, size - 1) score += query[i + 1] * keys[u * size + i + 1];
        top = at_least(top, weights[u] = score);
      }
      EACH(u, tokens) total += weights[u] = power_of_two(weights[u] - top);
      vec share = 1 / total;
      if (!d_mixed) {
        EACH(u, tokens) UNROLLED(i, size) sums[i] += weights[u] * values[u * size + i];
        UNROLLED(i, size) mixed[t * w + head + i] = sums[i] * share;
        continue;
      }
      vec d_out[size], mean = ZERO;
      UNROLLED(i, size) d_out[i] = d_mixed[t * w + head + i] * share;
      UNROLLED(i, size) mean += d_out[i] * mixed[t * w + head + i];
      EACH(u, tokens) {
        vec weight = weights[u], d_score = -mean;
        UNROLLED(i, size) d_score += d_out[i] * values[u * size + i];
        d_score *= weight;
        UNROLLED(i, size) {
          sums[i] += d_score * keys[u * size + i];
          d_keys[u * size + i] += d_score * query[i];
          d_values[u * size + i] += weight * d_out[i];
        }
      }
      UNROLLED(i, size) d_projected[3 * t * w + head + i] = sums[i] * scale;
    }
    if (d_mixed) EACH(u, tokens) EACH(i, size) {
      d_projected[(3 * u + 1) * w + head + i] = d_keys[u * size + i] * (1 / log2_e);
      d_projected[(3 * u + 2) * w + head + i] = d_values[u * size + i];
    }
  }
}

// A size that the compiler knows keeps a query in registers.
INLINE void attend(const Shape *s, Kept kept, const vec *d_mixed, Scratch scratch) {
#define ATTEND(size) attend_sized(s, size, kept.projected, kept.mixed, d_mixed, scratch.wide, scratch.head)
  count size = s->width / s->heads;
  if (size == 4) ATTEND(4);
  else if (size == 8) ATTEND(8);
  else ATTEND(size);
}

INLINE void linear(const Shape *s, Affine affine, count ins, count outs, const vec *x, Finish finish,
                   vec *y) {
  product(x, s->tokens, ins, outs, affine.weight, ins, 1, affine.bias, finish, NULL, y);
}

INLINE void linear_back(const Shape *s, Affine affine, Affine gradient, count ins, count outs,
                        const vec *x, const vec *d_y, Finish finish, vec *d_x, Scratch scratch) {
  float *rows = (float *)scratch.rows;
  if (ins <= outs) add_outer_products(d_y, outs, x, ins, s->tokens, gradient.weight, ins, 1, rows);
  else add_outer_products(x, ins, d_y, outs, s->tokens, gradient.weight, 1, ins, rows);
  add_sums(d_y, NULL, s->tokens, outs, gradient.bias);
  product(d_y, s->tokens, outs, ins, affine.weight, 1, ins, NULL, finish, x, d_x);
}

static void enter(const Shape *s, Affine affine, Block kept, const vec *x) {
  if (s->pre_norm) norm(s, affine, x, kept, kept.input);
  else EACH(i, s->tokens * s->width) kept.input[i] = x[i];
}

static void layer_forward(const Shape *s, Layer layer, Kept kept, Scratch scratch) {
  count w = s->width;
  vec *x = scratch.x;
  enter(s, layer.attention_norm, kept.attention, x);
  linear(s, layer.project, w, 3 * w, kept.attention.input, STORE, kept.projected);
  attend(s, kept, NULL, scratch);
  linear(s, layer.combine, w, w, kept.mixed, ADD, x);
  if (!s->pre_norm) norm(s, layer.attention_norm, x, kept.attention, x);

  enter(s, layer.feed_forward_norm, kept.feed_forward, x);
  linear(s, layer.expand, w, 4 * w, kept.feed_forward.input, RELU, kept.hidden);
  linear(s, layer.contract, 4 * w, w, kept.hidden, ADD, x);
  if (!s->pre_norm) norm(s, layer.feed_forward_norm, x, kept.feed_forward, x);
}

// Adds the gradient of a block's input, in `scratch.narrow`, to that of the residual stream.
static void enter_back(const Shape *s, Affine affine, Affine gradient, Block kept, Scratch scratch) {
  if (s->pre_norm) norm_back(s, affine, gradient, kept, scratch.narrow);
  EACH(i, s->tokens * s->width) scratch.x[i] += scratch.narrow[i];
}

static void layer_back(const Shape *s, Layer layer, Layer gradient, Kept kept, Scratch scratch) {
  count w = s->width;
  vec *d = scratch.x, *wide = scratch.wide, *narrow = scratch.narrow;
  Block block = kept.feed_forward;
  if (!s->pre_norm) norm_back(s, layer.feed_forward_norm, gradient.feed_forward_norm, block, d);
  linear_back(s, layer.contract, gradient.contract, 4 * w, w, kept.hidden, d, IF_ACTIVE, wide, scratch);
  linear_back(s, layer.expand, gradient.expand, w, 4 * w, block.input, wide, STORE, narrow, scratch);
  enter_back(s, layer.feed_forward_norm, gradient.feed_forward_norm, block, scratch);

  block = kept.attention;
  if (!s->pre_norm) norm_back(s, layer.attention_norm, gradient.attention_norm, block, d);
  linear_back(s, layer.combine, gradient.combine, w, w, kept.mixed, d, STORE, narrow, scratch);
  attend(s, kept, narrow, scratch);
  linear_back(s, layer.project, gradient.project, w, 3 * w, block.input, wide, STORE, narrow, scratch);
  enter_back(s, layer.attention_norm, gradient.attention_norm, block, scratch);
}

// x and y are (rows, tokens, width). With `keep`, `kept` has room for every layer of every LANES
// rows; without, for one.
void forward(const Shape *s, count rows, count keep, float *parameters, const float *x, float *y,
             vec *kept, vec *memory) {
  count length = s->tokens * s->width;
  Scratch scratch = scratch_at(s, memory);
  for (count row = 0; row < rows; row += LANES) {
    to_lanes(x + row * length, rows - row, length, scratch.x);
    EACH(l, s->layers) {
      Kept mine = kept_at(s, kept, keep ? row / LANES * s->layers + l : 0);
      layer_forward(s, layer_at(s, parameters, l), mine, scratch);
    }
    to_rows(scratch.x, rows - row, length, y + row * length);
  }
}

// Writes d_x, and adds to `gradients`.
void backward(const Shape *s, count rows, float *parameters, float *gradients, const float *d_y,
              float *d_x, vec *kept, vec *memory) {
  count length = s->tokens * s->width;
  Scratch scratch = scratch_at(s, memory);
  for (count row = 0; row < rows; row += LANES) {
    to_lanes(d_y + row * length, rows - row, length, scratch.x);
    for (count l = s->layers - 1; l >= 0; l--) {
      Kept mine = kept_at(s, kept, row / LANES * s->layers + l);
      layer_back(s, layer_at(s, parameters, l), layer_at(s, gradients, l), mine, scratch);
    }
    to_rows(scratch.x, rows - row, length, d_x + row * length);
  }
}
