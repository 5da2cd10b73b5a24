// Apply or softmax. A warp walks one row tile by tile, and reads no hidden score.
// kernels.py defines the operation and the other names in capitals. Indices are 64 bits wide.

typedef long long Index;

#define load(address) (*(address))

// Runs a statement for each column `j` of this lane, with `visible[n]` and `scores[n]`.
// A tile's loads come first, so that they are all in flight together.
#define EACH_CELL(skip_state, ...)                                          \
  for (Index left = 0; left < columns; left += WIDTH) {                     \
    const int state = TILE;                                                 \
    if (state == skip_state) continue;                                      \
    bool visible[WIDTH / LANES];                                            \
    ELEMENT scores[WIDTH / LANES];                                          \
    _Pragma("unroll") for (int n = 0; n < WIDTH / LANES; n++) {             \
      const Index j = left + n * LANES + threadIdx.x;                       \
      visible[n] = j < columns && (state == 2 || (state == 1 && (CELL)));   \
      scores[n] = visible[n] ? x[j * x4] : (ELEMENT)0.f;                    \
    }                                                                       \
    _Pragma("unroll") for (int n = 0; n < WIDTH / LANES; n++) {             \
      const Index j = left + n * LANES + threadIdx.x;                       \
      if (j < columns) { __VA_ARGS__; }                                     \
    }                                                                       \
  }

extern "C" __global__ void masked(
    const ELEMENT* x, ELEMENT* out, const Index* sides, const signed char* tiles,
    Index sides_step, Index tiles_step, Index span, Index across, Index low, Index high,
    Index batch, Index groups, Index heads, Index rows, Index columns,
    Index x0, Index x1, Index x2, Index x3, Index x4,
    Index o0, Index o1, Index o2, Index o3, Index o4, Index fill) {
  const Index row = (Index)blockIdx.x * ROWS + threadIdx.y, matrix = row / rows;
  const Index i = row % rows, top = i - i % HEIGHT;
  const Index h = matrix % heads, g = matrix / heads % groups, b = matrix / heads / groups;
  if (b >= batch) return;
  x += b * x0 + g * x1 + h * x2 + i * x3;
  out += b * o0 + g * o1 + h * o2 + i * o3;
  sides += b * sides_step;
  tiles += b * tiles_step;

#if defined(APPLY)
  EACH_CELL(-1, out[j * o4] = visible[n] ? scores[n] : (ELEMENT)fill)
#elif defined(IN_PLACE)
  EACH_CELL(2, if (!visible[n]) out[j * o4] = (ELEMENT)fill)
#else
  // The sum is kept relative to the greatest score so far. That starts at the lowest finite number,
  // so a score of -inf adds 0, and NaN or +inf spoils the row.
  WIDE most = (WIDE)(sizeof(WIDE) == 8 ? -1.7976931348623157e308 : -3.4028234663852886e38);
  WIDE sum = 0;
  EACH_CELL(0, if (visible[n]) {
    const WIDE score = (WIDE)scores[n];
    if (score > most) {
      sum *= exp(most - score);
      most = score;
    }
    sum += exp(score - most);
  })
  for (int lanes = LANES / 2; lanes; lanes /= 2) {
    const WIDE other = __shfl_xor_sync(0xffffffff, most, lanes), both = fmax(most, other);
    sum *= exp(most - both);
    sum += __shfl_xor_sync(0xffffffff, sum, lanes);
    most = both;
  }
  const WIDE share = sum == 0 ? 0 : 1 / sum;
  EACH_CELL(-1, out[j * o4] = (ELEMENT)(visible[n] ? exp((WIDE)scores[n] - most) * share : 0))
#endif
}
