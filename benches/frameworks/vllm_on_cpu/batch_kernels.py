"""The bookkeeping of a batch, for which the newest vLLM has kernels that the CPU build lacks.

They are enough for greedy decoding without a draft model. `rows` says, for each request of the
batch, which row of the engine's tables is its own, and `starts` where its tokens begin.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _requests(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, slice]]:
    bounds = starts.tolist()
    for number, row in enumerate(rows.tolist()):
        yield row, slice(bounds[number], bounds[number + 1])


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    _for_drafts: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for row, span in _requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            input_ids[span] = tokens[row, computed[row] :][: span.stop - span.start]


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for number, (row, span) in enumerate(_requests(rows, starts)):
        lengths[number] = computed[row] + span.stop - span.start
        positions[span] = torch.arange(int(computed[row]), int(lengths[number]))


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_for_drafts: object,
) -> Tensor:
    ends = starts[1 : len(rows) + 1].long() - 1
    is_decoding = lengths[: len(rows)] > prompt_lengths[rows]
    input_ids[ends[is_decoding]] = last_sampled.flatten()[rows[is_decoding]].to(input_ids.dtype)
    return ends


def gather_block_table_cpu(
    table: Tensor, output: Tensor, rows: Tensor, counts: Tensor, _padded_rows: int
) -> None:
    for number, row in enumerate(rows.tolist()):
        output[number, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    _is_enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    for row, span in _requests(rows, starts):
        blocks = table[row, positions[span] // block_size]
        slots[span] = blocks * block_size + positions[span] % block_size


def gumbel_sample_cpu(logits: Tensor, *_for_random_choices: object) -> Tensor:
    return logits.argmax(dim=-1)


def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    _for_penalties: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected_counts: Tensor,
    starts: Tensor,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    for number, (row, span) in enumerate(_requests(rows, starts)):
        computed[row] += span.stop - span.start
        if sampled_counts[number]:
            last_sampled[row] = tokens[row, totals[row]] = sampled[number, 0]
            totals[row] += 1
