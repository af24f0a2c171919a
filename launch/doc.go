// Package launch starts the ranks of a distributed PyTorch job on any engine of package cluster,
// supervises them, and says why when the job fails. A program that uses it must begin its main
// function with cluster.Init.
//
// # Words
//
//   - A job is a set of roles whose ranks form one world.
//   - A role is a command, together with the number of ranks that run it and their resources.
//   - A rank is one process. Ranks are numbered node by node, and within a node role by role.
//   - A launcher is one call of [Run]. A job has one launcher, unless it has a [Rendezvous]. Then it has
//     one launcher on each node, and one of those launchers, the host, supervises all ranks.
//   - An attempt is one start of all ranks. The first rank to fail has the others stopped, and the
//     attempt ends when all ranks have ended.
//   - The grace period is the time that ranks have between a signal to stop and SIGKILL.
//   - A secondary failure is a rank's failure that only says that another rank has gone or has never come.
//
// # How the parts fit together
//
//	one launcher:     supervisor ─▶ attempt ─▶ allocation ─▶ rankRunner
//
//	a rendezvous,
//	  on the host:    supervisor ─▶ attempt ─▶ memberNodes ─▶ package rendezvous
//	  on each node:   package rendezvous ─▶ ownNode ─▶ allocation ─▶ rankRunner
//
// The supervisor gets the nodes and restarts the job. An attempt watches one start of the ranks and
// decides why it failed. Both reach the nodes only through the interface nodeSet. An allocation gets its
// nodes from an engine. With a rendezvous, the nodes are those of the launchers that have joined, and
// each launcher has an allocation of just its own node. A rankRunner starts one rank's process.
package launch
