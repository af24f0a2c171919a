// Package launch starts the ranks of a distributed PyTorch job on any engine of package cluster,
// supervises them, and says why when the job fails. As there, main must begin with cluster.Init.
//
// # Words
//
//   - A job is roles whose ranks form one world.
//   - A role is a command, and how many ranks run it with what resources.
//   - A rank is one process. Ranks are numbered node by node, and on a node role by role.
//   - An attempt is one start of all ranks. It ends when all have, and the first to fail stops the rest.
//   - The grace period is the time that ranks have between a signal and SIGKILL.
//   - An echo is a rank's failure that only says that another rank has gone, or has not come.
//   - A fleet is the nodes of a job. In a rendezvous each has a launcher, a member, and one also hosts.
package launch
