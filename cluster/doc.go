// Package cluster starts workers on one machine, on Ray or on Slurm, and runs commands and Go
// functions on them. The engines own the cluster: there is no scheduler or daemon here.
//
// A program that uses it is shipped to the nodes and runs there too, so its main function must
// begin with [Init].
//
// # Words
//
//   - The driver is the process that calls [Start]. When it ends, so does all that it started.
//   - An engine reserves resources and starts agents. See packages local, ray and slurm.
//   - A job is what one call to Start got: workers, all at once or not at all.
//   - A worker is a share of one node's resources. Commands and functions run on it.
//   - A role is a kind of worker, with a count.
//   - A bundle is the sum of a job's workers on one node, which is what the engine reserves.
//   - An agent is the process that serves a bundle.
//
// # Trust
//
// Agents accept only their own job's driver and each other, over mutual TLS with keys made for
// that job. No private key leaves the process that made it.
package cluster
