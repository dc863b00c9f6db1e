// The similarities of the `gp` head to its anchors. `gp_head.similarity` is the plain version.
//
// Here a lane holds a pair of a sample and an anchor. A block of pairs stays in the cache while all
// rows pass.

#pragma once
#include "lanes.h"

#define BLOCK 4  // vectors

count block_floats(void) { return BLOCK * LANES; }

// cases: (rows, columns) places in a table. tables: (blocks, size, BLOCK) exponents of two.
// coefficients: (blocks, outputs, BLOCK). Adds to sums: (rows, outputs), lane by lane.
void add_similarities(count rows, count columns, count blocks, count size, count outputs,
                      const count *cases, const vec *tables, const vec *coefficients, vec *sums) {
  EACH(block, blocks) {
    const vec *table = tables + block * size * BLOCK, *own = coefficients + block * outputs * BLOCK;
    count ahead = rows && block + 1 < blocks ? size * BLOCK / rows : 0;
    EACH(row, rows) {  // each fetches a part of the next block
      EACH(i, ahead) __builtin_prefetch(table + size * BLOCK + row * ahead + i, 0, 2);
      vec total[BLOCK] = {0};
      EACH(column, columns) {
        const vec *entry = table + cases[row * columns + column] * BLOCK;
        UNROLLED(i, BLOCK) total[i] += entry[i];
      }
      UNROLLED(i, BLOCK) total[i] = power_of_two(total[i]);
      EACH(output, outputs) {
        vec sum = ZERO;
        UNROLLED(i, BLOCK) sum += total[i] * own[output * BLOCK + i];
        sums[row * outputs + output] += sum;
      }
    }
  }
}
