// Attention and its gradient, with the scores only ever in registers.
//
// A block *owns* 64 rows of one member of the batch, 16 for each warp, and walks through the *other* rows a
// tile at a time. It owns queries and walks through keys, except for the gradients of the keys and the values.
// Nothing is added atomically, so every run gives the same bits. A head that is wider than a tile is cut into
// *chunks* of columns: the dot products take them in turn, and each chunk of the result has its own block.
//
// Throughout, `top` is the block's first own row, `start` is the first row of a tile of the others, and `of_x`
// is the gradient of x. Every thread must reach each barrier, even in a warp whose rows lie past the end.
#ifndef ATTENTION_CUH
#define ATTENTION_CUH

constexpr int OWN_ROWS = 64, ATTENTION_THREADS = OWN_ROWS * 2;
constexpr float LOWEST_FLOAT = -0x1.fffffep127f;
// No dot product of elements below this bound overflows.
constexpr float MODERATE_ELEMENT = 0x1p32f;
// A score this far below the largest of its row has a weight of exactly 0.
constexpr float UNDERFLOWING = -128;

__device__ inline float minus_infinity() { return __uint_as_float(0xFF800000); }

// The softmax of a row, or of a part of it. A weight is `exp(score - peak) / total`. The peak is never -inf,
// so that a score of -inf gets the weight 0 and not NaN. Only the gradient uses `reciprocal`, which is that of
// `total`, and `mean`, which is the sum of the weights times their own gradients.
struct alignas(16) RowSummary {
    float peak = LOWEST_FLOAT, total = 0, mean = 0, reciprocal = 0;
};

// One member of the batch. `Form` has the choices that are made at compile time; see `attention.py`.
template <class Form> struct Attention {
    typedef typename Form::Type Type;
    typedef Matrix<typename Type::Stored> Operand;
    static constexpr int OTHER_ROWS = Form::OTHER_ROWS, CHUNK = Form::CHUNK;
    typedef WarpTile<OTHER_ROWS> Scores;
    typedef WarpTile<CHUNK> Sums;

    // The forward pass has no second tile of its own, and is launched without the memory for that.
    struct Tiles {
        RowSummary summaries[OTHER_ROWS];
        SharedTile<Type, OTHER_ROWS, CHUNK> other[2];
        SharedTile<Type, OWN_ROWS, CHUNK> own[2];
    };

    Operand query, key, value, grad;
    Matrix<float> mask;
    Matrix<bool> visible;
    float scale, divisor, fill, dropout_scale;
    // Dropout hashes its `seed` with a weight's number: `first_number + query * number_stride + key`.
    i64 seed, first_number, number_stride;
    // One for each block of `survey`: whether it met an element that is huge or not finite.
    bool* flags;
    i64 flag_count;

    static __device__ Tiles& tiles() { return *(Tiles*)dynamic_shared(); }
    static __device__ int warp_top() { return threadIdx.x / 32 * 16; }

    static __device__ float exponential(float x) {
        // The quicker form errs by far less than the rounding of a weight to 16 bits.
        return sizeof(typename Type::Shared) == 2 ? exp2f(x * 1.44269504f) : expf(x);
    }

    static __device__ float as_used(float weight) { return Form::ZEROES_NAN && weight != weight ? 0 : weight; }

    __device__ float scaled(float x) const { return Form::DIVIDES ? x * scale / divisor : x * scale; }

    __device__ bool is_kept(i64 row, i64 column) const {
        return Form::is_kept(seed, first_number + row * number_stride + column);
    }

    __device__ float dropped(float x, bool is_kept) const { return !Form::DROPS ? x : is_kept ? x * dropout_scale : 0; }

    // A causal mask hides whole tiles. Leaving them out would change the result if an operand were huge or not
    // finite, since a weight of 0 times an infinity is NaN. So an earlier launch runs this to look for such
    // elements, and each of its blocks checks a share of the rows.
    __device__ void survey(int share) const {
        bool is_extreme = false;
        auto check = [&](const Operand& matrix) {
            constexpr int RUN = 16 / sizeof(*matrix.first);
            for (i64 row = share * 16 + threadIdx.x / 8; row < matrix.rows; row += flag_count * 16)
                for (i64 column = threadIdx.x % 8 * RUN; column < matrix.columns; column += 8 * RUN) {
                    const int count = clamped(matrix.columns - column, RUN);
                    auto run = load<RUN>(&matrix.at(row, column), matrix.column_stride, count);
#pragma unroll
                    for (int index = 0; index < RUN; ++index)
                        is_extreme |= !(fabsf(Type::widen(run[index])) < MODERATE_ELEMENT);
                }
        };
        check(value);
        if (Form::IS_GRADIENT) check(query), check(key), check(grad);
        is_extreme = __syncthreads_or(is_extreme);
        if (threadIdx.x == 0) flags[share] = is_extreme;
    }

    // Whether the block may leave out hidden tiles, given whether this thread's rows give them any weight.
    // It is a barrier.
    __device__ bool may_skip(bool has_weight) const {
        return !__syncthreads_or(has_weight || (threadIdx.x < flag_count && flags[threadIdx.x]));
    }

    // A hidden key has the score `fill`, and so has some weight unless that is far below the row's peak.
    __device__ bool weighs_hidden(const RowSummary& row) const { return !(fill - row.peak < UNDERFLOWING); }

    // The dot products of the block's own rows with a tile of the others: of queries with keys, and in the
    // gradient those of `grad` with values. Afterwards `tiles().other` holds the columns of chunk number `chunk`,
    // which takes one more step if there are several. With only one, the own rows are copied only if `is_first`.
    template <bool OWNS_KEYS>
    __device__ __forceinline__ void multiply(
        Scores& dots, Scores& of_weights, i64 top, i64 start, bool is_first, i64 chunk
    ) const {
        const Operand &own = OWNS_KEYS ? key : query, &second_own = OWNS_KEYS ? value : grad;
        const Operand &other = OWNS_KEYS ? query : key, &second_other = OWNS_KEYS ? grad : value;
        const i64 widest = key.columns > value.columns ? key.columns : value.columns;
        const int chunks = Form::HAS_CHUNKS ? (widest + CHUNK - 1) / CHUNK : 1;
        for (int step = 0; step < chunks + Form::HAS_CHUNKS; ++step) {
            const i64 left = (step < chunks ? step : chunk) * CHUNK;
            __syncthreads();
            if (Form::HAS_CHUNKS ? step < chunks : is_first) {
                tiles().own[0].template start_filling<ATTENTION_THREADS>(own, top, left);
                if (Form::IS_GRADIENT) tiles().own[1].template start_filling<ATTENTION_THREADS>(second_own, top, left);
            }
            tiles().other[0].template start_filling<ATTENTION_THREADS>(other, start, left);
            tiles().other[1].template start_filling<ATTENTION_THREADS>(second_other, start, left);
            finish_copies();
            __syncthreads();
            if (step == chunks || top + warp_top() >= own.rows) continue;
            add_dot_products(dots, tiles().own[0], warp_top(), tiles().other[0]);
            if (Form::IS_GRADIENT) add_dot_products(of_weights, tiles().own[1], warp_top(), tiles().other[1]);
        }
    }

    // Turns a warp's dot products into scores. Here `top` is the warp's first row. Hidden scores become `fill`,
    // and those past the last query or key -inf. The result has a bit set for each of the thread's scores that
    // was replaced in either way, since no gradient passes through those.
    template <bool OWNS_KEYS> __device__ __forceinline__ unsigned score(Scores& dots, i64 top, i64 start) const {
        constexpr int QUERIES = OWNS_KEYS ? OTHER_ROWS : 16, KEYS = OWNS_KEYS ? 16 : OTHER_ROWS;
        const i64 first_query = OWNS_KEYS ? start : top, first_key = OWNS_KEYS ? top : start;
        const int queries = clamped(query.rows - first_query, QUERIES), keys = clamped(key.rows - first_key, KEYS);
        // How many keys the first of these queries sees beyond the first of these keys.
        const int lead = Form::IS_CAUSAL ? clamped(first_query - first_key + QUERIES, QUERIES + KEYS) - QUERIES : KEYS;
        dots.each([&](float& x, int, int, int) { x = scaled(x); });
        unsigned hidden = 0;
        const bool is_whole = queries == QUERIES && keys == KEYS && lead >= KEYS - 1;
        if (is_whole && !Form::HAS_MASK && !Form::HAS_VISIBLE) return hidden;
        const float* masks = mask.first + first_query * mask.row_stride + first_key;
        const bool* seen = visible.first + first_query * visible.row_stride + first_key;
        dots.each([&](float& x, int half, int other, int index) {
            const int row = OWNS_KEYS ? other : Scores::row(half), column = OWNS_KEYS ? Scores::row(half) : other;
            const bool is_inside = row < queries && column < keys;
            if (Form::HAS_MASK && is_inside) x += masks[row * mask.row_stride + column];
            bool is_visible = is_inside && column <= row + lead;
            if (Form::HAS_VISIBLE && is_visible) is_visible = seen[row * visible.row_stride + column];
            x = is_visible ? x : is_inside ? fill : minus_infinity();
            hidden |= (unsigned)!is_visible << index;
        });
        return hidden;
    }

    // One step of an online softmax. It turns scores into weights, which are not yet divided by their total. A
    // row's peak may rise, so the caller must multiply its sums over earlier tiles by that row's factor. Each of
    // the four lanes that hold a row keeps its own share of the total, until `row_total` adds them.
    __device__ __forceinline__ void weigh(Scores& scores, RowSummary (&rows)[2], float (&factors)[2]) const {
        float peaks[] = {rows[0].peak, rows[1].peak};
        scores.each([&](float& x, int half, int, int) { peaks[half] = fmaxf(peaks[half], x); });
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            peaks[half] = row_maximum(peaks[half]);
            factors[half] = exponential(rows[half].peak - peaks[half]);
            rows[half].peak = peaks[half], rows[half].total *= factors[half];
        }
        scores.each([&](float& x, int half, int, int) { rows[half].total += x = exponential(x - peaks[half]); });
    }

    // Whether a block that owns the queries from `top` on has finished when it comes to the keys from `start` on.
    __device__ bool can_stop(const RowSummary (&rows)[2], i64 top, i64 start) const {
        if (!Form::IS_CAUSAL || start < top + OWN_ROWS) return false;
        const i64 left = query.rows - top - warp_top();
        auto has_weight = [&](int half) { return Scores::row(half) < left && weighs_hidden(rows[half]); };
        return may_skip(has_weight(0) || has_weight(1));
    }

    // An element of the result. The weights in `sum` were multiplied by `unit`, so that it cannot overflow.
    __device__ float normalized(float sum, float total, float unit) const {
        if (key.rows == 0 || (Form::ZEROES_NAN && !(total > 0))) return sum * 0;
        return dropped(sum / (total * unit), true);
    }

    // Attends to the keys from `start` to `end`. If other blocks have the rest of the keys, `parts` is not null.
    // It then takes the rows' summaries, and `result` takes sums that `merge` has yet to combine and normalize.
    template <class Result>
    __device__ void attend(const Matrix<typename Result::Stored>& result, i64 top, i64 chunk, i64 start, i64 end,
                           float unit, RowSummary* parts) const {
        const i64 own_top = top + warp_top();
        RowSummary rows[2];
        Sums sums;
        for (bool is_first = true; start < end && start < key.rows; start += OTHER_ROWS, is_first = false) {
            if (can_stop(rows, top, start)) break;
            Scores weights;
            multiply<false>(weights, weights, top, start, is_first, chunk);
            if (own_top >= query.rows) continue;
            float factors[2];
            score<false>(weights, own_top, start);
            weigh(weights, rows, factors);
            weights.each([&](float& x, int half, int column, int) {
                x = is_kept(own_top + Scores::row(half), start + column) ? as_used(x) * unit : 0;
            });
            sums.each([&](float& sum, int half, int, int) { sum *= as_used(factors[half]); });
            add_weighted_rows(sums, weights, tiles().other[1]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            rows[half].total = row_total(rows[half].total);
            const i64 row = own_top + Scores::row(half);
            if (parts && row < query.rows && chunk == 0 && threadIdx.x % 4 == 0) parts[row] = rows[half];
        }
        if (!parts) sums.each([&](float& sum, int half, int, int) { sum = normalized(sum, rows[half].total, unit); });
        sums.template write<Result>(result, own_top, chunk * CHUNK);
    }

    // An element of the result, from what `attend` left for `count` parts of the keys. The pointers lead to the
    // element's summary and sum in the first part. Each part has a summary and a row of sums for every query.
    __device__ float merge(const RowSummary* parts, const float* sums, int count, float unit) const {
        float peak = LOWEST_FLOAT, total = 0, sum = 0;
        for (int part = 0; part < count; ++part) peak = fmaxf(peak, parts[part * query.rows].peak);
        for (int part = 0; part < count; ++part) {
            const RowSummary row = parts[part * query.rows];
            const float factor = exponential(row.peak - peak);
            total += row.total * factor, sum += sums[part * query.rows * value.columns] * as_used(factor);
        }
        return normalized(sum, total, unit);
    }

    // The queries' gradient. A first walk through the keys makes the rows' summaries, which the next kernel
    // needs too, and a second one uses them.
    template <class Result>
    __device__ void query_gradient(
        const Matrix<typename Result::Stored>& result, i64 top, i64 chunk, RowSummary* summaries
    ) const {
        const i64 own_top = top + warp_top();
        RowSummary rows[2];
        i64 end = 0;
        for (; end < key.rows && !can_stop(rows, top, end); end += OTHER_ROWS) {
            Scores weights, of_weights;
            multiply<false>(weights, of_weights, top, end, end == 0, chunk);
            if (own_top >= query.rows) continue;
            float factors[2];
            score<false>(weights, own_top, end);
            weigh(weights, rows, factors);
            rows[0].mean *= factors[0], rows[1].mean *= factors[1];
            const int keys = clamped(key.rows - end, OTHER_ROWS);
            weights.each([&](float& weight, int half, int column, int index) {
                const float of_weight = dropped(of_weights[index], is_kept(own_top + Scores::row(half), end + column));
                if (column < keys) rows[half].mean = fmaf(weight, of_weight, rows[half].mean);
            });
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            RowSummary& row = rows[half];
            row.total = row_total(row.total);
            row.mean = row_total(row.mean) / row.total, row.reciprocal = 1 / row.total;
            const i64 number = own_top + Scores::row(half);
            if (number < query.rows && chunk == 0 && threadIdx.x % 4 == 0) summaries[number] = row;
        }
        Sums sums;
        for (i64 start = 0; start < end; start += OTHER_ROWS) {
            Scores scores, of_weights;
            multiply<false>(scores, of_weights, top, start, false, chunk);
            if (own_top >= query.rows) continue;
            const unsigned hidden = score<false>(scores, own_top, start);
            scores.each([&](float& x, int half, int column, int index) {
                const bool kept = is_kept(own_top + Scores::row(half), start + column);
                const float of_weight = dropped(of_weights[index], kept);
                x = hidden >> index & 1 ? 0 : of_dot(weight_of(x, rows[half]), of_weight, rows[half]);
            });
            add_weighted_rows(sums, scores, tiles().other[0]);
        }
        sums.template write<Result>(result, own_top, chunk * CHUNK);
    }

    static __device__ float weight_of(float score, const RowSummary& row) {
        return exponential(score - row.peak) * row.reciprocal;
    }

    __device__ float of_dot(float weight, float of_weight, const RowSummary& row) const {
        return scaled(weight * (of_weight - row.mean));
    }

    // The block owns keys and walks through the queries, whose `summaries` are from `query_gradient`.
    template <class Result>
    __device__ void key_and_value_gradients(
        const Matrix<typename Result::Stored>& of_key, const Matrix<typename Result::Stored>& of_value, i64 top,
        i64 chunk, const RowSummary* summaries
    ) const {
        const i64 own_top = top + warp_top();
        i64 first = 0;
        if (Form::IS_CAUSAL) {
            // The queries before `top` see none of these keys. One whose weights are NaN still reaches them.
            bool has_weight = false;
            for (i64 row = threadIdx.x; row < top && row < query.rows; row += ATTENTION_THREADS)
                has_weight |= weighs_hidden(summaries[row]) || !(summaries[row].total > 0);
            first = may_skip(has_weight) ? top : 0;
        }
        Sums key_sums, value_sums;
        for (i64 start = first; start < query.rows; start += OTHER_ROWS) {
            const int queries = clamped(query.rows - start, OTHER_ROWS);
            const RowSummary mine = threadIdx.x < queries ? summaries[start + threadIdx.x] : RowSummary();
            // This barrier ends the reads of the last tile's summaries. Those in `multiply` publish the new ones.
            __syncthreads();
            if (threadIdx.x < OTHER_ROWS) tiles().summaries[threadIdx.x] = mine;
            Scores weights, of_dots;
            multiply<true>(weights, of_dots, top, start, start == first, chunk);
            if (own_top >= key.rows) continue;
            const unsigned hidden = score<true>(weights, own_top, start);
            weights.each([&](float& x, int half, int number, int index) {
                const RowSummary row = tiles().summaries[number];
                const float weight = weight_of(x, row);
                const bool kept = is_kept(start + number, own_top + Scores::row(half));
                of_dots[index] = hidden >> index & 1 ? 0 : of_dot(weight, dropped(of_dots[index], kept), row);
                x = dropped(as_used(weight), kept);
            });
            add_weighted_rows(key_sums, of_dots, tiles().other[0]);
            add_weighted_rows(value_sums, weights, tiles().other[1]);
        }
        key_sums.template write<Result>(of_key, own_top, chunk * CHUNK);
        value_sums.template write<Result>(of_value, own_top, chunk * CHUNK);
    }
};

#endif
