// The encoder's layers, forward and backward. `encoder.Layer` is the plain version.
//
// LANES rows at a time go through all layers, so that their activations stay in the cache. An
// activation is (tokens, width) vectors. The width is a multiple of 16, and a head's size of PACK.
// In the bf16 build, the residual stream, the norms, the softmax and every sum are still fp32.

#include <string.h>

#include "attention.h"
#include "muon.h"
#include "products.h"
#include "similarities.h"

// With `last_norm`, a norm follows the layers, and its two parameters follow theirs.
typedef struct { count tokens, width, heads, layers, pre_norm, last_norm, across; } Shape;

// One layer's parameters, or their gradients, in the order of `Layer.parameters()`.
typedef struct { float *weight, *bias; count ins, outs; packed *arranged; } Affine;
typedef struct { Affine project, combine, attention_norm, expand, contract, feed_forward_norm; } Layer;

// What a layer keeps for the way back. A block is attention or feed-forward, with its norm.
typedef struct { packed *input, *normal; vec *inverse_deviation; } Block;
typedef struct { Block attention, feed_forward; packed *projected, *mixed, *hidden; vec *softmax; } Kept;

typedef struct { vec *x, *narrow; packed *d, *wide; vec *spare; packed *arranged; Ahead *ahead; } Scratch;

count lanes(void) { return LANES; }

count kept_vectors(const Shape *s) {  // per layer
  return s->tokens * (12 * s->width / PACK + 2 + 2 * s->heads);
}

static count last_vectors(const Shape *s) { return s->last_norm * s->tokens * (s->width / PACK + 1); }

count all_kept_vectors(const Shape *s) { return s->layers * kept_vectors(s) + last_vectors(s); }

static count arranged_vectors(const Shape *s) { return 12 * s->width * s->width / (PACK * LANES); }

static count spare_vectors(const Shape *s) {  // for attention, rows, or a weight's transpose
  return s->tokens * (5 * s->width / s->heads + 1) + GROUPS * s->width + 4 * s->width * s->width / LANES;
}

count scratch_vectors(const Shape *s) {
  return 7 * s->tokens * s->width + spare_vectors(s) + s->layers * arranged_vectors(s);
}

static Scratch scratch_at(const Shape *s, vec *at, Ahead *ahead) {
  count n = s->tokens * s->width;
  return (Scratch){at, at + n, at + 2 * n, at + 3 * n, at + 7 * n, at + 7 * n + spare_vectors(s), ahead};
}

// `index` counts layers, through one set of LANES rows after another. Each set ends with its last norm.
static vec *start_of(const Shape *s, vec *all, count index) {
  return all + index * kept_vectors(s) + index / s->layers * last_vectors(s);
}

static Kept kept_at(const Shape *s, vec *all, count index) {
  count n = s->tokens * s->width / PACK;
  vec *at = start_of(s, all, index), *rest = at + 12 * n;
  return (Kept){{at, at + n, rest}, {at + 2 * n, at + 3 * n, rest + s->tokens},
                at + 4 * n, at + 7 * n, at + 8 * n, rest + 2 * s->tokens};
}

static Ahead ahead_at(const Shape *s, vec *all, count index) {
  return index < 0 ? (Ahead){0} : (Ahead){start_of(s, all, index), start_of(s, all, index + 1)};
}

static Block last_at(const Shape *s, vec *all, count row) {
  vec *at = all + (row / LANES + 1) * all_kept_vectors(s) - last_vectors(s);
  return (Block){NULL, at, at + s->tokens * s->width / PACK};
}

// A norm has one input, and nothing to arrange.
static Affine take_affine(float ***next, packed **arranged, count ins, count outs) {
  Affine affine = {(*next)[0], (*next)[1], ins, outs, *arranged};
  *next += 2;
  if (ins > 1) *arranged += ins * outs / (PACK * LANES);
  return affine;
}

static Layer layer_at(const Shape *s, float **all, Scratch scratch, count index) {
  count w = s->width;
  float **next = all + 12 * index;
  packed *arranged = scratch.arranged + index * arranged_vectors(s);
  Layer layer;
  layer.project = take_affine(&next, &arranged, w, 3 * w);
  layer.combine = take_affine(&next, &arranged, w, w);
  layer.attention_norm = take_affine(&next, &arranged, 1, w);
  layer.expand = take_affine(&next, &arranged, w, 4 * w);
  layer.contract = take_affine(&next, &arranged, 4 * w, w);
  layer.feed_forward_norm = take_affine(&next, &arranged, 1, w);
  return layer;
}

static void arrange_all(const Shape *s, float **parameters, Scratch scratch, int back) {
  EACH(l, s->layers) {
    Layer layer = layer_at(s, parameters, scratch, l);
    Affine each[] = {layer.project, layer.combine, layer.expand, layer.contract};
    EACH(i, 4) {
      Affine a = each[i];
      arrange(a.weight, back ? a.outs : a.ins, back ? a.ins : a.outs, back, a.arranged);
    }
  }
}

static void pack_all(const Shape *s, const vec *x, packed *to) {
  EACH(i, s->tokens * s->width / PACK) to[i] = pack(x + PACK * i);
}

// Loops over a token go four numbers at a time, into four sums that do not wait for each other.
#define FOURS(i, n) for (count i = 0; i < (n); i += 4)
INLINE vec mean_of(const vec *sums, count n) { return (sums[0] + sums[1] + (sums[2] + sums[3])) * (1.0f / n); }

// Before a block, the output is its input. After one, it replaces x.
static void norm(const Shape *s, Affine affine, vec *x, Block kept) {
  count w = s->width;
  for (count t = 0; t < s->tokens; t++, x += w) {
    vec sums[4] = {0}, squares[4] = {0}, inverse;
    FOURS(i, w) UNROLLED(j, 4) sums[j] += x[i + j];
    vec mean = mean_of(sums, w);
    FOURS(i, w) UNROLLED(j, 4) squares[j] += (x[i + j] - mean) * (x[i + j] - mean);
    vec variance = mean_of(squares, w) + 1e-5f;
    EACH(lane, LANES) inverse[lane] = 1 / __builtin_sqrtf(variance[lane]);
    kept.inverse_deviation[t] = inverse;
    FOURS(i, w) {
      vec normal[4], y[4];
      UNROLLED(j, 4) normal[j] = (x[i + j] - mean) * inverse;
      UNROLLED(j, 4) y[j] = normal[j] * affine.weight[i + j] + affine.bias[i + j];
      put(kept.normal + (t * w + i) / PACK, normal, 4);
      if (s->pre_norm) put(kept.input + (t * w + i) / PACK, y, 4);
      else UNROLLED(j, 4) x[i + j] = y[j];
    }
  }
}

// From the gradient of a norm's output, that of its input: added to the stream's, or in its place.
static void norm_back(const Shape *s, Affine affine, Affine gradient, Block kept, Scratch scratch) {
  count w = s->width;
  const vec *d_y = s->pre_norm ? scratch.narrow : scratch.x;
  vec *d_x = scratch.x, *d_weight = scratch.spare, *d_bias = d_weight + w;
  EACH(i, 2 * w) d_weight[i] = ZERO;
  for (count t = 0; t < s->tokens; t++, d_y += w, d_x += w) {
    const packed *normal = kept.normal + t * w / PACK;
    vec sums[4] = {0}, slopes[4] = {0};
    FOURS(i, w) UNROLLED(j, 4) {
      vec d = d_y[i + j], along = d * get(normal + i / PACK, j);
      d_weight[i + j] += along;
      d_bias[i + j] += d;
      sums[j] += d * affine.weight[i + j];
      slopes[j] += along * affine.weight[i + j];
    }
    vec mean = mean_of(sums, w), slope = mean_of(slopes, w), inverse = kept.inverse_deviation[t];
    FOURS(i, w) UNROLLED(j, 4) {
      vec d = (d_y[i + j] * affine.weight[i + j] - mean - slope * get(normal + i / PACK, j)) * inverse;
      if (s->pre_norm) d += d_x[i + j];
      d_x[i + j] = d;
    }
  }
  for (count i = 0; i < w; i += LANES) {
    add_across_lanes(d_weight + i, gradient.weight + i);
    add_across_lanes(d_bias + i, gradient.bias + i);
  }
}

static Attention attention_of(const Shape *s, Kept kept, Scratch scratch) {
  return (Attention){s->tokens, s->width, s->heads, s->across,
                     kept.projected, kept.mixed, kept.softmax, scratch.spare};
}

INLINE void linear(const Shape *s, Affine a, const packed *x, Finish finish, vec *y, Scratch scratch) {
  product(x, s->tokens, a.ins, a.outs, a.arranged, a.bias, finish, NULL, y, scratch.ahead);
}

// With more inputs than outputs, the weight's gradient is left transposed: see `turn_over`.
INLINE void linear_back(const Shape *s, Affine a, Affine gradient, const packed *x, const packed *d_y,
                        Finish finish, vec *d_x, Scratch scratch) {
  product(d_y, s->tokens, a.outs, a.ins, a.arranged, NULL, finish, x, d_x, scratch.ahead);
  add_sums(d_y, s->tokens, a.outs, gradient.bias);
  float *total = gradient.weight;
  if (a.ins <= a.outs) add_outer_products(d_y, a.outs, x, a.ins, s->tokens, total, scratch.spare, scratch.ahead);
  else add_outer_products(x, a.ins, d_y, a.outs, s->tokens, total, scratch.spare, scratch.ahead);
}

static void turn_over(Affine gradient, float *spare) {
  count ins = gradient.ins, outs = gradient.outs;
  EACH(i, ins * outs) spare[i] = gradient.weight[i];
  EACH(o, outs) EACH(i, ins) gradient.weight[o * ins + i] = spare[i * outs + o];
}

static void enter(const Shape *s, Affine affine, Block kept, vec *x) {
  if (s->pre_norm) norm(s, affine, x, kept);
  else pack_all(s, x, kept.input);
}

static void layer_forward(const Shape *s, Layer layer, Kept kept, Scratch scratch) {
  vec *x = scratch.x;
  enter(s, layer.attention_norm, kept.attention, x);
  linear(s, layer.project, kept.attention.input, PACKED, kept.projected, scratch);
  attend(attention_of(s, kept, scratch));
  linear(s, layer.combine, kept.mixed, ADD, x, scratch);
  if (!s->pre_norm) norm(s, layer.attention_norm, x, kept.attention);

  enter(s, layer.feed_forward_norm, kept.feed_forward, x);
  linear(s, layer.expand, kept.feed_forward.input, RELU, kept.hidden, scratch);
  linear(s, layer.contract, kept.hidden, ADD, x, scratch);
  if (!s->pre_norm) norm(s, layer.feed_forward_norm, x, kept.feed_forward);
}

// Returns the gradient of a block's output.
static const packed *leave_back(const Shape *s, Affine affine, Affine gradient, Block kept, Scratch scratch) {
  if (!s->pre_norm) norm_back(s, affine, gradient, kept, scratch);
  if (PACK == 1) return scratch.x;
  pack_all(s, scratch.x, scratch.d);
  return scratch.d;
}

// Goes back through a block's first product, from `scratch.wide` into the residual stream.
static void enter_back(const Shape *s, Affine first, Affine d_first, Affine norm, Affine d_norm, Block kept,
                       Scratch scratch) {
  if (s->pre_norm) {
    linear_back(s, first, d_first, kept.input, scratch.wide, STORE, scratch.narrow, scratch);
    norm_back(s, norm, d_norm, kept, scratch);
  } else {
    linear_back(s, first, d_first, kept.input, scratch.wide, ADD, scratch.x, scratch);
  }
}

static void layer_back(const Shape *s, Layer layer, Layer d, Kept kept, Scratch scratch) {
  Block block = kept.feed_forward;
  const packed *d_y = leave_back(s, layer.feed_forward_norm, d.feed_forward_norm, block, scratch);
  linear_back(s, layer.contract, d.contract, kept.hidden, d_y, IF_ACTIVE, scratch.wide, scratch);
  enter_back(s, layer.expand, d.expand, layer.feed_forward_norm, d.feed_forward_norm, block, scratch);

  block = kept.attention;
  d_y = leave_back(s, layer.attention_norm, d.attention_norm, block, scratch);
  linear_back(s, layer.combine, d.combine, kept.mixed, d_y, PACKED, scratch.narrow, scratch);
  attend_back(attention_of(s, kept, scratch), scratch.narrow, scratch.wide);
  enter_back(s, layer.project, d.project, layer.attention_norm, d.attention_norm, block, scratch);
}

// The last norm works like one that comes after a block.
static Shape post_norm(Shape s) {
  s.pre_norm = 0;
  return s;
}

static Affine last_of(const Shape *s, float **all) { return (Affine){all[12 * s->layers], all[12 * s->layers + 1]}; }

static void finish(const Shape *s, float **parameters, Block kept, Scratch scratch) {
  Shape last = post_norm(*s);
  if (s->last_norm) norm(&last, last_of(s, parameters), scratch.x, kept);
}

static void finish_back(const Shape *s, float **parameters, float **gradients, Block kept, Scratch scratch) {
  Shape last = post_norm(*s);
  if (s->last_norm) norm_back(&last, last_of(s, parameters), last_of(s, gradients), kept, scratch);
}

// One row would leave all lanes but one idle, so here they hold its tokens. Each token goes through
// the same sums in the same order as among other rows.
static void forward_row(const Shape *whole, float **parameters, const float *x, float *y, vec *kept,
                        Scratch scratch) {
  Shape s = *whole;
  count w = s.width;
  s.across = s.tokens, s.tokens = (s.across + LANES - 1) / LANES;
  EACH(t, s.tokens) to_lanes(x + t * LANES * w, s.across - t * LANES, w, scratch.x + t * w);
  EACH(l, s.layers) layer_forward(&s, layer_at(&s, parameters, scratch, l), kept_at(&s, kept, 0), scratch);
  finish(&s, parameters, kept_at(&s, kept, 0).attention, scratch);
  EACH(t, s.tokens) to_rows(scratch.x + t * w, s.across - t * LANES, w, y + t * LANES * w);
}

// Returns how many rows there are, without the copies of the last one that pad a batch.
static count unpadded(const float *x, count rows, count length) {
  while (rows > 1 && !memcmp(x + (rows - 1) * length, x + (rows - 2) * length, length * sizeof *x)) rows--;
  return rows;
}

// x and y are (rows, tokens, width). With `keep`, `kept` has `all_kept_vectors` for every LANES
// rows; without, room for one layer.
void forward(const Shape *s, count rows, count keep, float **parameters, const float *x, float *y,
             vec *kept, vec *memory) {
  count length = s->tokens * s->width;
  Ahead ahead = {0};
  Scratch scratch = scratch_at(s, memory, &ahead);
  arrange_all(s, parameters, scratch, 0);
  count own = keep ? rows : unpadded(x, rows, length);
  for (count row = 0; row < own; row += LANES) {
    if (!keep && (own - row) * ((s->tokens + LANES - 1) / LANES + 1) < s->tokens && own - row < LANES) {
      for (count r = row; r < own; r++) forward_row(s, parameters, x + r * length, y + r * length, kept, scratch);
      break;
    }
    to_lanes(x + row * length, rows - row, length, scratch.x);
    EACH(l, s->layers) {
      count index = keep ? row / LANES * s->layers + l : 0;
      if (keep) ahead = ahead_at(s, kept, index + 1);
      layer_forward(s, layer_at(s, parameters, scratch, l), kept_at(s, kept, index), scratch);
    }
    finish(s, parameters, keep ? last_at(s, kept, row) : kept_at(s, kept, 0).attention, scratch);
    to_rows(scratch.x, rows - row, length, y + row * length);
  }
  for (count row = own; row < rows; row++) memcpy(y + row * length, y + (own - 1) * length, length * sizeof *y);
}

// Writes d_x, and `gradients`, which must be zero. The last rows go first: they are still cached.
void backward(const Shape *s, count rows, float **parameters, float **gradients, const float *d_y,
              float *d_x, vec *kept, vec *memory) {
  count length = s->tokens * s->width;
  Ahead ahead;
  Scratch scratch = scratch_at(s, memory, &ahead);
  arrange_all(s, parameters, scratch, 1);
  for (count row = ((rows + LANES - 1) / LANES - 1) * LANES; row >= 0; row -= LANES) {
    to_lanes(d_y + row * length, rows - row, length, scratch.x);
    finish_back(s, parameters, gradients, last_at(s, kept, row), scratch);
    for (count l = s->layers - 1; l >= 0; l--) {
      count index = row / LANES * s->layers + l;
      Kept mine = kept_at(s, kept, index);
      ahead = ahead_at(s, kept, index - 1);
      layer_back(s, layer_at(s, parameters, scratch, l), layer_at(s, gradients, scratch, l), mine, scratch);
    }
    to_rows(scratch.x, rows - row, length, d_x + row * length);
  }
  EACH(l, s->layers) turn_over(layer_at(s, gradients, scratch, l).contract, (float *)scratch.spare);
}

#ifdef __AVX512F__
#include <cpuid.h>

count has_bf16(void) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVX512BF16;
}

count is_amd(void) {
  unsigned vendor = 0;
  __get_cpuid_max(0, &vendor);
  return vendor == signature_AMD_ebx;
}
#endif
