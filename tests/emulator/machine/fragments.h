// Which element of each operand a lane holds, for the products of one warp.
#pragma once

#include <cstdint>
#include <vector>

#include "instructions.h"
#include "lane_maps.h"

namespace jax_mma::emulator {

// An operand's blocks lie one below the other, and the columns of a sparse A count stored elements.
struct Fragment {
  Position at(uint32_t lane, uint32_t element) const {
    return positions[lane * elements + element];
  }

  uint32_t elements;  // of each lane
  std::vector<Position> positions;
};

struct Fragments {
  Fragment a, b, d;
};

// Computed once for each form.
const Fragments& fragments_of(const MmaForm& form);

// PTX leaves wmma's fragments unspecified. These are scrambled, so that a kernel which assumes a
// layout, or multiplies a matrix in another order than it was loaded in, gets a wrong result.
uint32_t wmma_elements(const WmmaMatrix& matrix);
Position wmma_position(const WmmaMatrix& matrix, uint32_t lane, uint32_t element);

}  // namespace jax_mma::emulator
