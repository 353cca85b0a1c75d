// The products of one warp, of both vendors: all read their operands from registers.
#include <algorithm>
#include <cmath>
#include <iterator>

#include "cluster.h"
#include "fragments.h"
#include "product.h"

namespace jax_mma::emulator {
namespace {

// One product, at which all lanes have arrived.
class WarpProduct {
 public:
  explicit WarpProduct(const Thread& thread)
      : lanes_(&thread - thread.lane(), thread.warp.width),
        form_(operands(0).form),
        modifiers_(operands(0).modifiers),
        fragments_(fragments_of(form_)) {}

  void execute() {
    for (uint32_t lane = 1; lane < lanes_.size(); ++lane) {
      require(operands(lane).form == form_ && operands(lane).modifiers == modifiers_,
              "lanes 0 and ", lane, " execute different matrix instructions");
    }
    product_.arithmetic = form_.arithmetic;
    product_.a_type = form_.a_type;
    product_.d_type = form_.d_type;
    product_.m = form_.blocks * form_.m;
    product_.n = form_.n;
    product_.depth = form_.sparse ? form_.k / 2 : form_.k;
    gather(&Mma::a, form_.a_type, fragments_.a, product_.a, product_.depth);
    gather(&Mma::b, form_.b_type, fragments_.b, product_.b, form_.n);
    gather(&Mma::c, form_.d_type, fragments_.d, product_.d, form_.n);
    if (!form_.sparse) {
      broadcast_a();
      apply_scales();
      product_.face_densely(form_.m);
    } else if (form_.family == Family::mma) {
      read_nvidia_metadata();
    } else {
      read_amd_indices();
    }
    product_.accumulate();
    scatter();
  }

 private:
  const Mma& operands(uint32_t lane) const { return lanes_[lane].operands_as<Mma>(); }

  double flush(Type type, double value) const {
    return form_.arithmetic == Arithmetic::nearest_flushed ? flushed(type, value) : value;
  }

  void gather(const void* Mma::* operand, Type type, const Fragment& fragment, double* matrix,
              uint32_t columns) const {
    for (uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      const void* registers = operands(lane).*operand;
      for (uint32_t element = 0; element < fragment.elements; ++element) {
        const auto [row, column] = fragment.at(lane, element);
        matrix[row * columns + column] = flush(type, read_element(type, registers, element));
      }
    }
  }

  void scatter() const {
    for (uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      for (uint32_t element = 0; element < fragments_.d.elements; ++element) {
        const auto [row, column] = fragments_.d.at(lane, element);
        const double sum = flush(form_.d_type, product_.d[row * form_.n + column]);
        write_element(form_.d_type, operands(lane).d, element, sum);
      }
    }
  }

  // In each group of 2^cbsz blocks, all use the A of the one numbered abid.
  void broadcast_a() const {
    const uint32_t cbsz = modifiers_.cbsz, abid = modifiers_.abid;
    require(cbsz < 32 && 1u << cbsz <= form_.blocks && abid < 1u << cbsz, "cbsz ", cbsz,
            " with abid ", abid, " is illegal for ", form_.blocks, " blocks");
    const uint32_t size = form_.m * form_.k;
    for (uint32_t block = 0; block < form_.blocks; ++block) {
      const uint32_t source = (block >> cbsz << cbsz) + abid;
      if (source != block) std::copy_n(&product_.a[source * size], size, &product_.a[block * size]);
    }
  }

  // Block j covers 32 elements along k. Lane j * m + r holds its e8m0 scale for row r of A, and for
  // column r of B.
  void apply_scales() const {
    constexpr uint32_t kBlockK = 32;
    if (operands(0).a_scales.is_constant_zero && operands(0).b_scales.is_constant_zero) return;
    const auto factor = [](ScaleOperand scales, uint32_t byte) {
      require(byte < 4, "a scale operand has no byte ", byte);
      const int code = scales.word >> 8 * byte & 0xFF;
      return code == 255 ? std::nan("") : std::ldexp(1.0, code - 127);
    };
    for (uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      const uint32_t line = lane % form_.m, first_k = lane / form_.m * kBlockK;
      const double a = factor(operands(lane).a_scales, modifiers_.a_scale_byte);
      const double b = factor(operands(lane).b_scales, modifiers_.b_scale_byte);
      for (uint32_t k = first_k; k < first_k + kBlockK; ++k) {
        product_.a[line * form_.k + k] *= a;
        product_.b[k * form_.n + line] *= b;
      }
    }
  }

  void read_nvidia_metadata() const {
    const Type type = form_.a_type;
    require(modifiers_.selector < (bytes_of(type) == 1 ? 1 : 2), "sparsity selector ",
            modifiers_.selector, " is out of range for this type");
    for (uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      if (!supplies_metadata(type, lane, modifiers_.selector)) continue;
      for (uint32_t nibble = 0; nibble < 8; ++nibble) {
        read_nibble(lane, nibble, metadata_position(type, lane, nibble));
      }
    }
  }

  // A lane's indices describe its own pairs of A, in order. Its register holds one or more such
  // sets, of which abid picks one unless cbsz is set.
  void read_amd_indices() const {
    const uint32_t pairs = fragments_.a.elements / 2, sets = 8 / pairs;
    const uint32_t set = modifiers_.cbsz ? 0 : modifiers_.abid;
    require(set < sets, "abid ", set, " is out of range for ", sets, " index sets");
    for (uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      for (uint32_t pair = 0; pair < pairs; ++pair) {
        const auto [row, column] = fragments_.a.at(lane, 2 * pair);
        read_nibble(lane, set * pairs + pair, {row, column / 2});
      }
    }
  }

  void read_nibble(uint32_t lane, uint32_t nibble, Position group) const {
    const uint32_t indices = operands(lane).indices, code = indices >> 4 * nibble & 0xF;
    require(is_legal_nibble(form_.a_type, code, /*ordered=*/true), "nibble ", nibble,
            " of the sparse indices ", Hex{indices}, " in lane ", lane, " is illegal");
    product_.face_sparsely(group.row, group.column, code);
  }

  std::span<const Thread> lanes_;
  const MmaForm& form_;
  const MmaModifiers& modifiers_;
  const Fragments& fragments_;
  Product& product_ = Product::scratch();
};

}  // namespace

void mma(const Mma& operands) {
  Thread& thread = this_thread();
  thread.operands = &operands;
  thread.warp.execute({"a matrix instruction"}, [&] { WarpProduct(thread).execute(); });
}

void require_zero(const char* modifier, int value) {
  require(value == 0, modifier, " is ", value, ", and only 0 is emulated");
}

Type f8f6f4_type(unsigned format) {
  constexpr Type kTypes[] = {Type::e4m3, Type::e5m2, Type::e2m3, Type::e3m2, Type::e2m1};
  require(format < std::size(kTypes), "f8f6f4 has no format ", format);
  return kTypes[format];
}

}  // namespace jax_mma::emulator
