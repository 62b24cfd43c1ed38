// A formula's prepared parameters for one tile, a column for each field.
#pragma once

#include <tuple>

#include "core/formula.h"
#include "cpu/tile.h"

namespace qk::cpu::QK_ISA {

template <class T>
struct Column {
  alignas(64) T entry[kTableEntries + 16];  // look_up reads a register past its first index
};

template <class Formula>
class Tables {
 public:
  using Params = typename Formula::template Params<Vec>;

  QK_INLINE void fill(const Formula formula, const Cells& cells, const Tile& tile) {
    using Sources = SourcesOf<Formula>;
    prepare_cells(formula, Sources{}, std::make_index_sequence<Sources::kCount>{}, cells, tile);
  }

  // For a tile that is used again: each lane gets an entry of its own.
  QK_INLINE void spread(const Tile& tile) {
    lanes_ = tile.lanes_are_cells ? &by_cell_ : &by_lane_;
    if (tile.lanes_are_cells) return;
    for (int i = 0, count = tile.lane_count; i < count; i += kLanes) {
      Params p = look_up_lanes<false>(tile.cell_of_lane + i);
      Formula::each_field([&](auto& column, auto field) { store(column.entry + i, field); }, by_lane_, p);
    }
  }

  template <bool kSlowly>
  QK_INLINE Params look_up_lanes(const int32_t* cells) const {
    return read(by_cell_, [&](const auto* entries) { return look_up<kSlowly>(entries, cells); });
  }

  // Calls run(segment, begin, end, params_at) for elements [begin, end) of each segment, until `steps` are
  // done. params_at(i) gives the parameters of the lanes from element i on.
  QK_INLINE void for_each_segment(const Segment* segment, int64_t steps, auto run) const {
    const Table* const lanes = lanes_;
    for (int64_t begin = 0, last = steps * kStep; begin < last; ++segment) {
      const Segment here = *segment;
      const int64_t end = qk::at_most(begin + int64_t{here.steps} * kStep, last);
      if (here.broadcast) {
        const Params p = read(by_cell_, [&](const auto* entries) { return entries[here.entry]; });
        run(here, begin, end, [&](int64_t) { return p; });
      } else {
        run(here, begin, end, [&](int64_t i) {
          return read(*lanes, [&](const auto* entries) { return load(entries + here.entry + (i - begin)); });
        });
      }
      begin = end;
    }
  }

 private:
  using Table = typename Formula::template Params<Column>;
  static constexpr int kBatch = 256;

  static QK_INLINE Params read(const Table& table, auto from_column) {
    Params p;
    Formula::each_field([&](auto& field, const auto& column) { field = from_column(column.entry); }, p,
                        table);
    return p;
  }

  template <class T>
  struct Batch {
    Batch() {}  // left uninitialised, even inside a tuple
    T values[kBatch];
  };

  template <class... Sources, size_t... kSlot>
  QK_INLINE void prepare_cells(const Formula& formula, TypeList<Sources...>, std::index_sequence<kSlot...>,
                               const Cells& cells, const Tile& tile) {
    std::tuple<Batch<Sources>...> room;
    for (int first = 0; first < tile.cell_count; first += kBatch) {
      const int count = qk::at_most(tile.cell_count - first, kBatch);
      prepare_batch(formula, first, count,
                    cells.gather(kSlot, tile.first_cell + first, count, std::get<kSlot>(room).values)...);
    }
  }

  template <class... Sources>
  QK_INLINE void prepare_batch(const Formula& formula, int first, int count,
                               const Sources* __restrict... source) {
    for (int i = 0; i < count; ++i) {
      const ScalarParams<Formula> prepared = formula.prepare(source[i]...);
      Formula::each_field([&](auto& column, auto value) { column.entry[first + i] = value; }, by_cell_,
                          prepared);
    }
  }

  Table by_cell_, by_lane_;
  const Table* lanes_;
};

}  // namespace qk::cpu::QK_ISA
