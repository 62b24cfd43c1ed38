#include "cpu/tile.h"

#include <algorithm>
#include <utility>

namespace qk::cpu {
namespace {

bool steps_fit_cells(const Cells& cells) { return cells.run() % kStep == 0 && cells.row() % kStep == 0; }

}  // namespace

// Among short cells, so few steps could broadcast that switching would cost more than it saved.
bool Tile::all_lanes(const Cells& cells) { return !steps_fit_cells(cells) && cells.run() < 2 * kStep; }

int64_t Tile::capacity(const Cells& cells) {
  if (all_lanes(cells)) return kTableEntries;
  // Where steps and cells are out of line, each boundary between cells may cost a step of lanes. The spare
  // cells cover the part-cells at either end, and a stretch with more than its share of short ones.
  const int64_t most_cells = (steps_fit_cells(cells) ? kTableEntries : kTableEntries / kStep) - 4;
  const int64_t mean_length = std::min<int64_t>(cells.row() / cells.per_row(), INT32_MAX);
  return most_cells * mean_length / kStep * kStep;
}

bool Tile::move(const Cells& cells, int64_t begin, int64_t length) {
  const int64_t first = cells.cell_of(begin);
  // Within one cell, where the tile starts makes no difference.
  const int64_t column = first == cells.cell_of(begin + length - 1) ? 0 : begin % cells.row();
  const bool same_shape = column == column_ && length == length_;
  if (!same_shape) cut(cells, column, length);
  return std::exchange(first_cell, first) != first || !same_shape;
}

void Tile::cut(const Cells& cells, int64_t column, int64_t length) {
  column_ = column;
  length_ = length;
  const int64_t padded = ceil_div(length, kStep) * kStep;
  lanes_are_cells = cells.run() == 1;
  if (lanes_are_cells) {
    cell_count = lane_count = static_cast<int>(padded);
    segments[0] = {.steps = lane_count / kStep, .entry = 0, .broadcast = false};
    return;
  }

  if (cells.run() % kStep == 0 && cells.row() % cells.run() == 0 && column % cells.run() == 0) {
    const auto steps = static_cast<int32_t>(std::min(cells.run(), padded) / kStep);
    cell_count = static_cast<int>(ceil_div(length, cells.run()));
    lane_count = 0;
    for (int cell = 0; cell < cell_count; ++cell) segments[cell] = {steps, static_cast<int16_t>(cell), true};
    return;
  }

  const bool may_broadcast = !all_lanes(cells);
  int count = 0;
  cell_count = lane_count = 0;
  int64_t left_in_cell = cells.run() - column % cells.run();
  for (int64_t at = 0; at < padded; ++cell_count, left_in_cell = cells.run()) {
    const int64_t cell_length = std::min(left_in_cell, cells.row() - column);
    column = column + cell_length == cells.row() ? 0 : column + cell_length;
    const int64_t end =
        at + cell_length < length ? at + cell_length : padded;  // the last cell takes the padding
    while (at < end) {
      if (at % kStep == 0) {
        if (const int64_t steps = (end - at) / kStep; steps > 0 && may_broadcast) {
          segments[count++] = {static_cast<int32_t>(steps), static_cast<int16_t>(cell_count), true};
          at += steps * kStep;
          continue;
        }
        if (count == 0 || segments[count - 1].broadcast) {
          segments[count++] = {0, static_cast<int16_t>(lane_count), false};
        }
        ++segments[count - 1].steps;
      }
      const int lanes = static_cast<int>(std::min(end - at, kStep - at % kStep));
      std::fill_n(cell_of_lane + lane_count, lanes, cell_count);
      lane_count += lanes;
      at += lanes;
    }
  }
}

Segment Tile::step(int64_t index) const {
  const Segment* segment = segments;
  for (; index >= segment->steps; ++segment) index -= segment->steps;
  return {1, static_cast<int16_t>(segment->entry + (segment->broadcast ? 0 : index * kStep)),
          segment->broadcast};
}

}  // namespace qk::cpu
