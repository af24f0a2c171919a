// Package chunk keeps part of a file's tensors in a fixed amount of memory.
//
// # Words
//
//   - A chunk is a group of tensors that are loaded and evicted together.
//   - A block is the memory of one chunk. A [Pool] has public blocks, all of one size, which
//     chunks take in turns, and private blocks of exact size, which are never evicted.
//   - A chunk is resident while a block has its bytes, and held while someone uses them.
//   - A trace lists the chunks that each step uses.
//   - A [Scheduler] ranks the chunks that are resident and not held, for eviction.
//
// A [Cache] puts these together:
//
//	       Acquire, Prefetch            Release
//	file ────────────────────▶ held ◀───────────▶ evictable ─── Top ───▶ free block
//	                                   Acquire
//
// It decides as it goes. Package offload plans ahead instead, and needs no equal blocks.
package chunk
