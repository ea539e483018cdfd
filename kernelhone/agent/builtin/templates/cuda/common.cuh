#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
#define DEVICE __device__ __forceinline__

// Asking for few resident blocks lets the compiler spend registers on loads in flight.
#define RESIDENT (THREADS < 512 ? 512 / THREADS : 1)

#if WIDE
typedef long long Index;
#else
typedef int Index;
#endif

// Unlike fmaxf and fminf, these keep a NaN.
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }

// Good to 2 ulp, without the branches of exact division. The scaling keeps a huge divisor in range.
DEVICE float divide(float a, float b) {
  const float scale = fabsf(b) > 0x1p126f ? 0.25f : 1.0f;
  return __fdividef(a * scale, b * scale);
}
