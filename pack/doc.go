// Package pack plans an epoch of training for all ranks at once: the fewest steps that it
// can find, then the least waiting within each step.
//
// # Words
//
//   - A sample is one row of the dataset, known only by its length in tokens.
//   - A batch is what one rank runs in one forward pass. Its budget is [Options.MaxTokens].
//   - A round is one batch on every rank, and a step is [Options.Accum] rounds.
//   - A sample's [Cost] is its modelled time. A step takes as long as its costliest rank.
//   - A packed batch holds its samples end to end. A padded batch is a rectangle: it has a
//     row for each sample, and its width is the longest of them, aligned.
//   - An item is what the planner places: a sample, a group, or a run of a divided group's rows.
//     A sample that is split becomes several samples, which do not attend to each other.
//   - With context parallelism an item may be cut into pieces, which lie on several ranks of one
//     round. A rank fetches the earlier tokens of its samples that others hold. A token's depth is
//     its place in its sample, and an item over the budget is oversize.
//   - A stream is a sequence of rows that is too long to plan at once. A window is the run of its
//     rows that is planned together.
//   - A kind is a set of items that are interchangeable, usually those of one length.
//   - A pattern is a list of kinds that fits the budget, with a number of copies.
//     Each copy becomes one batch.
//
// # Stages
//
//	lengths ─ histogram ─▶ kinds ─ fill or LPT ──▶ patterns ─ arrange ─▶ rounds ─┐
//	              └───▶ items of each kind, shuffled by seed and epoch ───────┴─ assign ─▶ Plan
//
// In the padded layout the patterns are cut from a stack of the kinds, sorted by width.
//
// Context parallelism adds a stage at either end. The first sets the oversize items apart, in
// steps of their own. The last cuts the rounds that do not fit or would wait:
//
//	round ─ sweep, to an ever earlier deadline ─▶ pieces on each rank
//
// The search sees kinds and patterns only, so its work follows the number of distinct
// lengths and not the number of samples. The number of steps comes from a search that
// ignores seed, epoch and cost, which is why it never changes.
//
// A single step with [Options.Prefixes] or [Options.Sizes] has a search of its own, because the time
// of a batch then depends on which rows meet in it. The items stand in a line, sorted by their tokens
// or in the padded layout by their width. A tree is the items that share some prefix, and a draft is
// the step's batches while they are being chosen:
//
//	line ─ place the trees, or cut the line ─▶ a draft for each number of batches ─ improve ─▶ Plan
//
// Every decision uses integers and a fixed amount of work, so the same input gives the same
// plan on any machine and any number of threads. [Check] verifies a plan without sharing
// any code with the search.
package pack
