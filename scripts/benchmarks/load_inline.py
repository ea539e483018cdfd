"""The usual way to try a CUDA kernel from PyTorch. It prints the seconds that the build alone takes."""

import time

from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>

__global__ void gate_kernel(const float* gate, const float* up, float* out, long n) {
  long i = (long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = gate[i] / (1.f + expf(-gate[i])) * up[i];
}

torch::Tensor swiglu(torch::Tensor gate, torch::Tensor up) {
  auto out = torch::empty_like(gate);
  gate_kernel<<<(out.numel() + 255) / 256, 256>>>(
      gate.data_ptr<float>(), up.data_ptr<float>(), out.data_ptr<float>(), out.numel());
  return out;
}
"""

if __name__ == "__main__":
    start = time.perf_counter()
    load_inline("swiglu", "torch::Tensor swiglu(torch::Tensor, torch::Tensor);", SOURCE, functions=["swiglu"])
    print(time.perf_counter() - start)
