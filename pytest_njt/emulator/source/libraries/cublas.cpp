// The stand-in for cuBLAS: its matrix products, as loops on the host. Half precision is summed in float32.
#include <complex>

#include "instructions/formats.h"
#include "libraries/session.h"
#include "machine/access.h"

namespace {

constexpr int INVALID_VALUE = 7;
enum Operation { PLAIN, TRANSPOSED, CONJUGATED };
enum DataType { FLOAT32 = 0, FLOAT64 = 1, FLOAT16 = 2, BFLOAT16 = 14 };  // of `cudaDataType`
constexpr int COMPUTE_16F = 64;

struct Handle {
    int math_mode = 0, pointer_mode = 0;
};

template <class Format>
struct Half {
    uint16_t bits;

    Half(float value) : bits(Format::nearest(value)) {}
    operator float() const { return Format::widened(bits); }
};

// A matrix in memory: its element (row, column) is `row * row_step + column * column_step` elements from `start`.
struct Matrix {
    const void* start;
    int64_t row_step, column_step, batch_step;
    bool is_conjugated;

    template <class T>
    T* checked(int64_t batch, int64_t rows, int64_t columns, Access access) const {
        T* first = static_cast<T*>(const_cast<void*>(start)) + batch * batch_step;
        if (rows && columns)
            check_range("cuBLAS", first, sizeof(T) * ((rows - 1) * row_step + (columns - 1) * column_step + 1), access);
        return first;
    }
};

Matrix column_major(const void* start, int64_t leading, int operation = PLAIN, int64_t batch_step = 0) {
    return {start, operation ? leading : 1, operation ? 1 : leading, batch_step, operation == CONJUGATED};
}

template <class T>
T times(T a, T b) {
    return a * b;
}

// Without C's rescue of infinite products, as on a GPU.
template <class T>
std::complex<T> times(std::complex<T> a, std::complex<T> b) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

template <class Sum, class T>
std::vector<Sum> packed_columns(const Matrix& matrix, int64_t batch, int64_t rows, int64_t columns) {
    const T* start = matrix.checked<T>(batch, rows, columns, Access::read);
    std::vector<Sum> packed(rows * columns);
    for (int64_t column = 0; column < columns; column++)
        for (int64_t row = 0; row < rows; row++) {
            Sum& value = packed[column * rows + row] = start[row * matrix.row_step + column * matrix.column_step];
            if constexpr (!std::is_floating_point_v<Sum>) value = matrix.is_conjugated ? std::conj(value) : value;
        }
    return packed;
}

// C (m x n) = alpha A (m x k) B (k x n) + beta C. As in any BLAS, what has a factor of zero is not read.
struct Product {
    int64_t m, n, k, batches;
    Matrix a, b, c;

    template <class Sum, class In = Sum, class Out = In>
    int run(Sum alpha, Sum beta) const {
        int status = runtime_call([&] {
            check_usable();
            for (int64_t batch = 0; batch < batches && m && n; batch++) one<Sum, In, Out>(batch, alpha, beta);
        });
        if (status)
            throw std::runtime_error(
                text("CUDA error: ", message_of(status)));  // cuBLAS has no status that could say why
        return 0;
    }

    template <class Sum, class In, class Out>
    void one(int64_t batch, Sum alpha, Sum beta) const {
        constexpr int64_t RUN = 64;  // terms are summed in runs, since one long sum would be less accurate than a GPU's
        int64_t depth = alpha == Sum(0) ? 0 : k;
        auto left = packed_columns<Sum, In>(a, batch, m, depth), right = packed_columns<Sum, In>(b, batch, depth, n);
        Out* result = c.checked<Out>(batch, m, n, Access::write);
        std::vector<Sum> sums(m), partial(m);
        for (int64_t column = 0; column < n; column++) {
            for (int64_t step = 0; step < depth; step++) {
                Sum factor = right[column * depth + step];
                for (int64_t row = 0; row < m; row++) partial[row] += times(left[step * m + row], factor);
                if ((step + 1) % RUN == 0 || step + 1 == depth)
                    for (int64_t row = 0; row < m; row++) sums[row] += std::exchange(partial[row], 0);
            }
            for (int64_t row = 0; row < m; row++) {
                Out& cell = result[row * c.row_step + column * c.column_step];
                Sum sum = std::exchange(sums[row], 0), scaled = alpha == Sum(1) ? sum : times(alpha, sum);
                cell = beta == Sum(0) ? scaled : scaled + times(beta, Sum(cell));
            }
        }
    }
};

// The arguments of a `gemm` that don't depend on its types. Empty if cuBLAS would refuse them.
std::optional<Product> gemm(int op_a, int op_b, int m, int n, int k, const void* a, int lda, int64_t step_a,
                            const void* b, int ldb, int64_t step_b, void* c, int ldc, int64_t step_c, int batches) {
    if (m < 0 || n < 0 || k < 0 || batches < 0 || lda < std::max(1, op_a ? k : m) || ldb < std::max(1, op_b ? n : k) ||
        ldc < std::max(1, m))
        return {};
    return Product{m,
                   n,
                   k,
                   batches,
                   column_major(a, lda, op_a, step_a),
                   column_major(b, ldb, op_b, step_b),
                   column_major(c, ldc, PLAIN, step_c)};
}

template <class T>
int run(const std::optional<Product>& product, const T* alpha, const T* beta) {
    return product ? product->run<T>(*alpha, *beta) : INVALID_VALUE;
}

template <class T>
int gemv(int op, int m, int n, const T* alpha, const T* a, int lda, const T* x, int step_x, const T* beta, T* y,
         int step_y) {
    if (m < 0 || n < 0 || lda < std::max(1, m) || step_x <= 0 || step_y <= 0) return INVALID_VALUE;
    if (!m || !n) return 0;
    return Product{op ? n : m, 1, op ? m : n, 1, column_major(a, lda, op), {x, step_x}, {y, step_y}}.run<T>(*alpha,
                                                                                                            *beta);
}

template <class Sum, class T = Sum>
int dot(Handle* handle, int n, const void* x, int step_x, const void* y, int step_y, void* result,
        bool conjugates = false) {
    if (!handle->pointer_mode || step_x < 0 || step_y < 0)
        lacks_in_library("cuBLAS's dot products with a result on the host, or with a negative step");
    return Product{1, 1, n, 1, {x, 0, step_x, 0, conjugates}, {y, step_y}, {result}}.run<Sum, T>(1, 0);
}

int run_mixed(const std::optional<Product>& product, int type_a, int type_b, int type_c, int compute, const void* alpha,
              const void* beta) {
    if (!product || type_a != type_b) return INVALID_VALUE;
    auto factor = [&](const void* given) {
        return compute == COMPUTE_16F ? Float16::widened(*static_cast<const uint16_t*>(given))
                                      : *static_cast<const float*>(given);
    };
    if (type_a == FLOAT32 && type_c == FLOAT32) return product->run<float>(factor(alpha), factor(beta));
    if (type_a == FLOAT16 && type_c == FLOAT16) return product->run<float, Half<Float16>>(factor(alpha), factor(beta));
    if (type_a == FLOAT16 && type_c == FLOAT32)
        return product->run<float, Half<Float16>, float>(factor(alpha), factor(beta));
    if (type_a == BFLOAT16 && type_c == BFLOAT16)
        return product->run<float, Half<BFloat16>>(factor(alpha), factor(beta));
    if (type_a == BFLOAT16 && type_c == FLOAT32)
        return product->run<float, Half<BFloat16>, float>(factor(alpha), factor(beta));
    lacks_in_library(text("cuBLAS's products of the data type number ", type_a));
}

}  // namespace

EXPORT int cublasCreate_v2(Handle** handle) { return *handle = new Handle, 0; }
EXPORT int cublasDestroy_v2(Handle* handle) { return delete handle, 0; }
EXPORT int cublasSetStream_v2(Handle*, void*) { return 0; }
EXPORT int cublasSetWorkspace_v2(Handle*, void*, size_t) { return 0; }
EXPORT int cublasSetMathMode(Handle* handle, int mode) { return handle->math_mode = mode, 0; }
EXPORT int cublasGetMathMode(Handle* handle, int* mode) { return *mode = handle->math_mode, 0; }
EXPORT int cublasSetPointerMode_v2(Handle* handle, int mode) { return handle->pointer_mode = mode, 0; }
EXPORT int cublasGetPointerMode_v2(Handle* handle, int* mode) { return *mode = handle->pointer_mode, 0; }

#define PRODUCTS(LETTER, T)                                                                                            \
    EXPORT int cublas##LETTER##gemm_v2(Handle*, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a,   \
                                       int lda, const T* b, int ldb, const T* beta, T* c, int ldc) {                   \
        return run(gemm(op_a, op_b, m, n, k, a, lda, 0, b, ldb, 0, c, ldc, 0, 1), alpha, beta);                        \
    }                                                                                                                  \
    EXPORT int cublas##LETTER##gemmStridedBatched(                                                                     \
        Handle*, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a, int lda, int64_t step_a,         \
        const T* b, int ldb, int64_t step_b, const T* beta, T* c, int ldc, int64_t step_c, int batches) {              \
        return run(gemm(op_a, op_b, m, n, k, a, lda, step_a, b, ldb, step_b, c, ldc, step_c, batches), alpha, beta);   \
    }                                                                                                                  \
    EXPORT int cublas##LETTER##gemv_v2(Handle*, int op, int m, int n, const T* alpha, const T* a, int lda, const T* x, \
                                       int step_x, const T* beta, T* y, int step_y) {                                  \
        return gemv(op, m, n, alpha, a, lda, x, step_x, beta, y, step_y);                                              \
    }

#define DOT(NAME, T, CONJUGATES)                                                                                     \
    EXPORT int cublas##NAME##_v2(Handle* handle, int n, const T* x, int step_x, const T* y, int step_y, T* result) { \
        return dot<T>(handle, n, x, step_x, y, step_y, result, CONJUGATES);                                          \
    }

PRODUCTS(S, float)
PRODUCTS(D, double)
PRODUCTS(C, std::complex<float>)
PRODUCTS(Z, std::complex<double>)
DOT(Sdot, float, false)
DOT(Ddot, double, false)
DOT(Cdotu, std::complex<float>, false)
DOT(Cdotc, std::complex<float>, true)
DOT(Zdotu, std::complex<double>, false)
DOT(Zdotc, std::complex<double>, true)

EXPORT int cublasDotEx(Handle* handle, int n, const void* x, int type, int step_x, const void* y, int, int step_y,
                       void* result, int, int) {
    if (type == FLOAT16) return dot<float, Half<Float16>>(handle, n, x, step_x, y, step_y, result);
    if (type == BFLOAT16) return dot<float, Half<BFloat16>>(handle, n, x, step_x, y, step_y, result);
    lacks_in_library(text("cublasDotEx for the data type number ", type));
}

EXPORT int cublasSgemmEx(Handle*, int op_a, int op_b, int m, int n, int k, const float* alpha, const void* a,
                         int type_a, int lda, const void* b, int type_b, int ldb, const float* beta, void* c,
                         int type_c, int ldc) {
    return run_mixed(gemm(op_a, op_b, m, n, k, a, lda, 0, b, ldb, 0, c, ldc, 0, 1), type_a, type_b, type_c, 0, alpha,
                     beta);
}

EXPORT int cublasGemmEx(Handle*, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a, int type_a,
                        int lda, const void* b, int type_b, int ldb, const void* beta, void* c, int type_c, int ldc,
                        int compute, int) {
    return run_mixed(gemm(op_a, op_b, m, n, k, a, lda, 0, b, ldb, 0, c, ldc, 0, 1), type_a, type_b, type_c, compute,
                     alpha, beta);
}

EXPORT int cublasGemmStridedBatchedEx(Handle*, int op_a, int op_b, int m, int n, int k, const void* alpha,
                                      const void* a, int type_a, int lda, int64_t step_a, const void* b, int type_b,
                                      int ldb, int64_t step_b, const void* beta, void* c, int type_c, int ldc,
                                      int64_t step_c, int batches, int compute, int) {
    return run_mixed(gemm(op_a, op_b, m, n, k, a, lda, step_a, b, ldb, step_b, c, ldc, step_c, batches), type_a, type_b,
                     type_c, compute, alpha, beta);
}
