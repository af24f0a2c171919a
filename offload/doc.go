// Package offload plans how a model whose state does not fit runs in a fixed arena: what
// stays resident, what is loaded, evicted and stored at each step, and where it lies.
//
// # Words
//
//   - A trace is one iteration of a loop: the tensors that each step reads. Time is a
//     circle, on which the first step follows the last. A read may also be a write, which
//     changes the tensor, or an overwrite, which changes it without needing its earlier contents.
//   - A chunk is what moves as one: a tensor, or a group of small ones.
//   - A gap is the time between one read of a chunk and the next. Either the chunk is kept
//     through it, or it is loaded again. A chunk that is kept through all its gaps is pinned.
//     A gap that ends in an overwrite is dead, and its load is blank: the chunk takes a place,
//     but no bytes move. Every other gap is live.
//   - A version of a chunk lasts from one write to the next. A store writes a version back, when
//     the chunk is first evicted for a live gap. The bytes moved are those loaded and stored.
//   - The lead of a load is the number of steps by which it precedes the read.
//   - The room of a step is the budget less what the step reads and what is being loaded.
//   - A stay lasts from a load to the eviction that follows, and has one place in the arena.
//   - A layout gives every stay its place. A rectangle is the steps and bytes that a stay takes.
//
// # Stages
//
//	trace ─ group ─▶ chunks ─ lead ─▶ gaps ─ keep ─▶ kept gaps ─ place, anneal ─▶ layout ─ issue ─▶ Plan
//
// Keeping a live gap saves the chunk's size once, and takes that much room at every step of the
// gap. Keeping all live gaps of a version saves the size once more. To choose the gaps is a
// knapsack problem at every step at once, and to place the stays is dynamic storage allocation.
// Both are NP-hard, so each is done greedily in a few orders. Where holes in the arena have cost
// loads, annealing then works on both at once.
//
// If part of a chunk could be kept, Belady's rule would be optimal: that gives the lower bound
// on loads, and another on stores. A Lagrangian relaxation bounds their sum.
//
// Every decision uses integers and a fixed amount of work, so the same input gives the same
// plan on any machine. [Check] verifies a plan without sharing any code with the search.
package offload
