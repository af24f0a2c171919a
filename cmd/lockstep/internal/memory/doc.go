// Package memory says how large a training batch may be, and how many layers it must recompute.
//
// # Words
//
//   - The budget is the memory that one batch may use, beside the weights, the gradients and the
//     optimizer's state.
//   - A kept layer holds its activations until the backward pass. A recomputed layer holds only
//     its input, and runs again in the backward pass. A batch recomputes its first layers.
//   - A probe is a forward and backward pass whose memory was measured.
//   - A contrast is two probes with the same tokens, divided into different numbers of samples.
//   - A profile is all the probes of one model.
//
// # The bound
//
// The size of a tensor is a constant, such as that of a weight's gradient, or it grows in
// proportion to the tokens, perhaps only up to the size of a tile. So k times a probe's tokens need
// at most k times the probe's memory, and fewer tokens need no more than the probe did. A line
// fitted to small probes would give no such bound, since a constant can hide the slope. Each probe
// gives a bound, and the least one counts. A probe close to a batch's size makes the bound tight.
//
// Three things do not follow the tokens, and are added: pairs of tokens where attention stores its
// scores, samples where a layer pads each sample, and the copies of shared keys. A contrast shows
// the first two.
//
// [NewPlan] turns the bound and the probes' times into ranges of batch sizes, [Choose] decides for
// one batch, and [Check] verifies a plan.
package memory
