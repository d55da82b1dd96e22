// Attention on a CPU, one query row at a time, as the PyTorch operator `example::attention`.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <vector>

// q is [batch, q_len, heads, dim], and k and v are [batch, kv_len, kv_heads, dim], in float32.
at::Tensor attention(const at::Tensor& q_, const at::Tensor& k_, const at::Tensor& v_, bool causal) {
  const int64_t q_len = q_.size(1), kv_len = k_.size(1), dim = q_.size(3), dim_v = v_.size(3);
  const int64_t group = q_.size(2) / k_.size(2);
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  at::Tensor result = q_.new_zeros({q_.size(0), q_len, q_.size(2), dim_v});
  const auto q = q_.accessor<float, 4>(), k = k_.accessor<float, 4>(), v = v_.accessor<float, 4>();
  auto out = result.accessor<float, 4>();
  std::vector<float> scores(kv_len);

  for (int64_t b = 0; b < q_.size(0); ++b) {
    for (int64_t h = 0; h < q_.size(2); ++h) {
      for (int64_t i = 0; i < q_len; ++i) {
        const int64_t seen = causal ? i + kv_len - q_len + 1 : kv_len;
        const int64_t keys = std::clamp<int64_t>(seen, 0, kv_len);
        float top = -INFINITY, sum = 0;
        for (int64_t j = 0; j < keys; ++j) {
          float dot = 0;
          for (int64_t d = 0; d < dim; ++d) dot += q[b][i][h][d] * k[b][j][h / group][d];
          top = std::max(top, scores[j] = dot * scale);
        }
        for (int64_t j = 0; j < keys; ++j) sum += scores[j] = std::exp(scores[j] - top);
        for (int64_t j = 0; j < keys; ++j) {
          for (int64_t d = 0; d < dim_v; ++d) out[b][i][h][d] += scores[j] / sum * v[b][j][h / group][d];
        }
      }
    }
  }
  return result;
}

TORCH_LIBRARY(example, library) { library.def("attention", attention); }
