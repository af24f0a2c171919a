"""The kernels that prepare a batch, sample from it and record the result."""

import torch

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "get_scheduler_metadata",
    "gumbel_sample_cpu",
    "init_cpu_memory_env",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def spans(idx, starts):
    """List each request's place in the batch, its row of state, and where its tokens are."""
    starts = starts.tolist()
    return [(b, r, starts[b], starts[b + 1]) for b, r in enumerate(idx.tolist())]


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*args):
    return None


def gather_block_table_cpu(table, out, idx, num_blocks, rows):
    out[: len(idx)] = table[idx.long()]


def compute_slot_mapping_cpu(table, slots, idx, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(idx, starts) if enabled else ():
        slots[a:b] = table[r, positions[a:b] // size] * size + positions[a:b] % size


def prepare_prefill_inputs_cpu(ids, following, idx, starts, tokens, prefill, done):
    for _, r, a, b in spans(idx, starts):
        if (n := int(done[r])) < prefill[r]:
            ids[a:b] = tokens[r, n : n + b - a]
            if n + b - a < prefill[r]:
                following[..., r] = tokens[r, n + b - a]


def get_prompt_logprobs_token_ids_cpu(count, starts, idx, done, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, r, a, b in spans(idx, starts):
        row = tokens[r, done[r] + 1 : done[r] + 1 + b - a]
        out[a : a + len(row)] = row
    return out


def prepare_pos_seq_lens_cpu(idx, starts, done, positions, lengths):
    lengths.zero_()
    for i, r, a, b in spans(idx, starts):
        lengths[i] = done[r] + b - a
        positions[a:b] = done[r] + torch.arange(b - a)


def combine_sampled_and_draft_tokens_cpu(
    ids, idx, last, starts, lengths, prefill, drafts, cu, count, new
):
    assert count == len(idx), "no speculative decoding"
    for i, r, _, b in spans(idx, starts):
        if lengths[i] > prefill[r]:
            ids[b - 1] = int(last[r])
    return starts[1 : len(idx) + 1].long() - 1


def post_update_cpu(idx, done, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for i, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for token in sampled[i, : num_sampled[i]].tolist():
            last[r] = tokens[r, total[r]] = token
            total[r] += 1
            if counts is not None:
                counts[r, token] += 1
        done[r] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


def gumbel_sample_cpu(logits, idx, temperature, seeds, positions, divide, drafting, fp64):
    out = []
    for row, r, position in zip(logits.float(), idx.tolist(), positions.tolist(), strict=True):
        if t := float(temperature[r]):
            rng = torch.Generator().manual_seed(hash((int(seeds[r]), position)) % 2**63)
            row = (
                row / (t if divide else 1) - torch.empty_like(row).exponential_(generator=rng).log()
            )
        out.append(int(row.argmax()))
    return torch.tensor(out, dtype=torch.int64)
