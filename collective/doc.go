// Package collective orders blocking transfers so that they cannot hang, and finish soon.
//
// # Words
//
//   - An actor does one thing at a time: a rank, a network card, a link.
//   - A task holds all its actors for its cost, which is a time in any unit. It may have to
//     follow other tasks.
//   - The order is one list of all tasks. Each actor runs its own tasks in that order and
//     blocks until the other actors arrive. The earliest unfinished task then always has all
//     its actors, so nothing can deadlock, and no barrier is needed.
//   - The makespan is the time at which the last task ends.
//   - An actor's load is the sum of its tasks' costs. The bottleneck has the largest.
//   - A wave is a set of tasks that share no actor. A barrier follows each wave.
//
// # Stages
//
//	         ┌─ greedy waves ────────┐
//	tasks ───┼─ longest-first waves ─┼─ the best ─ refit ─ retry ─ exact search ─▶ Plan
//	         └─ dispatch ────────────┘
//
// The three drafts take one pass each. Waves suit tasks with many actors, and the dispatch suits
// pairs. The later stages improve on the best draft until it meets the lower bound or their work
// is spent; the exact search is for small problems, and usually proves its result the shortest.
// [Run] carries a plan out.
//
// Every decision uses integers and a fixed amount of work, so the same input gives the same
// plan on any machine and any number of threads. [Check] replays a plan without sharing any
// code with the search.
package collective
