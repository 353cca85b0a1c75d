#include "fragments.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace jax_mma::emulator {
namespace {

constexpr uint32_t kCdnaLanes = 64;

// One lane's element of one operand.
struct Slot {
  Operand operand;
  uint32_t lane, element;
};

Type type_of(const MmaForm& form, Operand operand) {
  return operand == Operand::a ? form.a_type : operand == Operand::b ? form.b_type : form.d_type;
}

// The rows and columns that are stored of one block.
Position extent_of(const MmaForm& form, Operand operand) {
  if (operand == Operand::a) return {form.m, form.sparse ? form.k / 2 : form.k};
  return {operand == Operand::b ? form.k : form.m, form.n};
}

// A and B mirror each other: `line` is a row of A, or a column of B.
Position input_position(const MmaForm& form, Operand operand, uint32_t block, uint32_t line,
                        uint32_t k) {
  if (operand == Operand::a) return {block * form.m + line, k};
  return {block * form.k + k, line};
}

// Along k, `groups` of lanes take turns to hold a run of elements.
uint32_t k_in_runs(uint32_t run, uint32_t group, uint32_t groups, uint32_t element) {
  return run * (group + groups * (element / run)) + element % run;
}

// PTX ISA, "Matrix Fragments for mma.m16n8k*" and "mma.m8n8k*".
Position mma_position(const MmaForm& form, Slot slot) {
  const auto [operand, lane, element] = slot;
  if (operand == Operand::accumulator) return accumulator_position(lane, element);
  if (operand == Operand::a && form.m == 16) return a_position(form.a_type, lane, element);
  const uint32_t run = per_register(type_of(form, operand));
  return input_position(form, operand, 0, lane / 4, k_in_runs(run, lane % 4, 4, element));
}

// Volta's m8n8k4: each product belongs to a quad of lanes and the quad 16 lanes further on.
Position quad_pair_position(const MmaForm& form, Slot slot) {
  const auto [operand, lane, element] = slot;
  const uint32_t block = lane / 4 % 4, half = 4 * (lane / 16);
  if (operand != Operand::accumulator) {
    return input_position(form, operand, block, half + lane % 4, element);
  }
  if (form.d_type == Type::f16) return {8 * block + half + lane % 4, element};
  return {8 * block + half + (element & 2) + (lane & 1), (element & 5) + (lane & 2)};
}

Position cdna_position(const MmaForm& form, Slot slot, uint32_t elements) {
  const auto [operand, lane, element] = slot;
  const uint32_t line = lane % form.m, group = lane / form.m, groups = kCdnaLanes / form.m;
  if (operand == Operand::accumulator) {
    // The rows of later blocks simply carry on.
    return {k_in_runs(form.d_type == Type::f64 ? 1 : 4, group, groups, element), line};
  }
  // gfx950 splits its operands of 32 bytes into two runs.
  const bool split = elements * bits_of(type_of(form, operand)) == 256;
  const uint32_t k =
      k_in_runs(split ? elements / 2 : elements, group / form.blocks, groups, element);
  return input_position(form, operand, group % form.blocks, line, k);
}

Position rdna4_position(const MmaForm& form, Slot slot) {
  const auto [operand, lane, element] = slot;
  const uint32_t line = lane % 16, half = lane / 16;
  if (operand == Operand::accumulator) return {8 * half + element, line};
  const uint32_t run_bytes = form.sparse && operand == Operand::b ? 16 : 8;
  const uint32_t run = run_bytes / bytes_of(type_of(form, operand));
  return input_position(form, operand, 0, line, k_in_runs(run, half, 2, element));
}

Fragment make_fragment(const MmaForm& form, Operand operand) {
  const auto [rows, columns] = extent_of(form, operand);
  const WmmaMatrix matrix{
      .operand = operand,
      .rows = rows,
      .columns = columns,
      .type = type_of(form, operand),
      .column_major = operand == Operand::a ? form.a_column_major : form.b_column_major};
  const uint32_t lanes = form.family == Family::cdna ? kCdnaLanes : kWarpThreads;
  const uint32_t elements =
      form.family == Family::wmma ? wmma_elements(matrix) : form.blocks * rows * columns / lanes;
  const auto position = [&](Slot slot) {
    switch (form.family) {
      case Family::mma: return mma_position(form, slot);
      case Family::mma_quad_pairs: return quad_pair_position(form, slot);
      case Family::wmma: return wmma_position(matrix, slot.lane, slot.element);
      case Family::cdna: return cdna_position(form, slot, elements);
      case Family::rdna4: return rdna4_position(form, slot);
    }
    __builtin_unreachable();
  };
  Fragment fragment{elements};
  for (uint32_t lane = 0; lane < lanes; ++lane) {
    for (uint32_t element = 0; element < elements; ++element) {
      fragment.positions.push_back(position({operand, lane, element}));
    }
  }
  return fragment;
}

}  // namespace

const Fragments& fragments_of(const MmaForm& form) {
  thread_local std::deque<std::pair<MmaForm, Fragments>> known;  // the newest first
  const auto found = std::ranges::find(known, form, &std::pair<MmaForm, Fragments>::first);
  if (found != known.end()) return found->second;
  return known
      .emplace_front(form,
                     Fragments{make_fragment(form, Operand::a), make_fragment(form, Operand::b),
                               make_fragment(form, Operand::accumulator)})
      .second;
}

// An f16 input has eight registers whatever its shape, so it may hold an element several times.
uint32_t wmma_elements(const WmmaMatrix& matrix) {
  if (matrix.type == Type::f16 && matrix.operand != Operand::accumulator) return 16;
  return matrix.rows * matrix.columns / kWarpThreads;
}

Position wmma_position(const WmmaMatrix& matrix, uint32_t lane, uint32_t element) {
  // Sizes are powers of two, so any odd multiplier permutes. Accumulators have one layout only.
  const bool by_columns = matrix.operand != Operand::accumulator && matrix.column_major;
  const uint32_t multiplier = 37 + 6 * static_cast<uint32_t>(matrix.operand) + 48 * by_columns;
  const uint32_t index =
      ((lane * wmma_elements(matrix) + element) * multiplier + 11) % (matrix.rows * matrix.columns);
  return {index / matrix.columns, index % matrix.columns};
}

}  // namespace jax_mma::emulator
