#ifdef V
// V neighbouring elements, moved in accesses of up to 16 bytes.
template <class T> struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Pack {
  T lanes[V];
  DEVICE T& operator[](int k) { return lanes[k]; }
};

// A DENSE tensor is always aligned with the lanes. The others are when the innermost size is a multiple
// of V, which is EVEN: then a vector is ADJACENT elements, or one that is REPEATED.
enum Access { DENSE, ADJACENT, REPEATED };

DEVICE bool within(Index i, Index end) { return i >= 0 && i < end; }

// Lanes i to i + V - 1, where `at` gives a lane's offset. Those outside [0, end) are zero.
template <Access ACCESS, class T, class At> DEVICE Pack<T> load(const T* __restrict__ from, Index i, Index end, At at) {
  Pack<T> pack = {};
  if (EVEN ? i < end : ACCESS == DENSE && i >= 0 && i + V <= end) {
    if (ACCESS == REPEATED) {
      const T value = from[at(i)];
      EACH(k, V) pack[k] = value;
    } else {
      pack = *reinterpret_cast<const Pack<T>*>(from + at(i));
    }
  } else if (!EVEN) {
    EACH(k, V) if (within(i + k, end)) pack[k] = from[at(i + k)];
  }
  return pack;
}

template <class T, class At> DEVICE void store(T* __restrict__ to, Pack<T> pack, Index i, Index end, At at) {
  if (EVEN ? i < end : i >= 0 && i + V <= end) {
    *reinterpret_cast<Pack<T>*>(to + at(i)) = pack;
  } else if (!EVEN) {
    EACH(k, V) if (within(i + k, end)) to[at(i + k)] = pack[k];
  }
}
#endif
