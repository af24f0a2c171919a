// Package reshard plans how tensors move from one sharding to another, as when a trainer
// hands its weights to an inference engine.
//
// # Words
//
//   - A box is a rectangular part of a tensor. A shard is a box, with the ranks that have it.
//   - A holder of a box has it before the move, and a receiver must have it afterwards. One
//     rank may be both.
//   - Like tensors have the same shape, element size and shards, as a model's layers and experts
//     do. A stack is like tensors, taken as one tensor with a new first dimension.
//   - A part is a box that lies wholly inside or wholly outside each shard of its tensor.
//   - A route is all the parts that have the same holders and the same receivers.
//   - A bucket is a list of a route's parts that travel as one.
//   - A transfer takes a bucket from one rank to another. It is a relay if its sender is not a
//     holder, but passes on what it has received.
//   - A step is at most one transfer from each rank and at most one to it. A rank starts its
//     two together, and waits for both before its next step. There are no barriers: the
//     earliest unfinished step always has all its ranks, so nothing can deadlock.
//
// # Stages
//
//	tensors ─ stack ─▶ stacks ─ cut ─▶ routes ─ fold ─▶ routes ─ fill ─▶ buckets ─ chain ─▶ transfers ─ order ─▶ Plan
//
// [NewStackedPlan] stacks all like tensors, and [NewPlan] gives each tensor a stack of its own.
//
// Each bucket leaves one holder once and passes along a chain of its receivers, so a rank
// sends about as much as it receives however many replicas there are. All transfers are
// between two ranks, and need no process groups of their own.
//
// Every decision uses integers and a fixed amount of work, so the same input gives the same
// plan on any machine. [Check] and [CheckStacked] verify a plan without sharing any code with
// the search.
package reshard
