// Package rendezvous joins launchers that the user has started on several nodes into one job.
//
// The package decides which launchers take part, and carries requests and reports between them. It
// neither supervises ranks nor starts processes. The caller supervises the job through a [Host], and
// starts the processes of its own node in its implementation of [Node].
//
// # Words
//
//   - The endpoint is the address that all launchers of a job are given.
//   - A member is any launcher that has joined. Each member runs the ranks of its own node.
//   - The host is the launcher that listens at the endpoint. It supervises the ranks of all nodes.
//     The host is a member too, and connects to itself as any other member does.
//   - The active members are those whose ranks form the job's world. A spare is a member that is
//     not active. A spare becomes active at a restart, if a place is free then.
//   - An attempt is one start of all ranks.
//   - The outcome says how the job ended. All members that have run ranks report the same outcome.
//
// # Order of messages
//
//	member                                     host
//	  │ ── hello ─────────────────────────────▶ │  Join
//	  │ ◀──────────────── welcome or rejected ─ │
//	  │                                         │  Host.AwaitMembers
//	  ├─ for each attempt ──────────────────────┤
//	  │ ◀──────────────────────── reservePort ─ │  Host.ReservePort, only to the first node
//	  │ ── portReserved ──────────────────────▶ │
//	  │ ◀────────────────────────── startRank ─ │  Host.RunRank, once for each rank
//	  │ ── rankPipeData, rankPrinted ─────────▶ │    while the rank runs
//	  │ ◀─────────────── signalRank, killRank ─ │    to stop the rank
//	  │ ── rankExited ────────────────────────▶ │
//	  │ ◀────────────────────────── clearNode ─ │  Host.PrepareRestart, unless the job is over
//	  │ ── nodeCleared ───────────────────────▶ │
//	  ├─────────────────────────────────────────┤
//	  │ ◀─────────────────────────── jobEnded ─ │  Host.Finish
//
// At any time after the welcome, the host may send printText, and a member may send
// launcherSignalled. A member that cannot do what the host asks stops its ranks and closes its
// connection, and the host treats that as the loss of the node.
//
// Messages hold only numbers and text to print. A member never takes a command, a variable or a path
// from the host. Package transport decides who may connect at all.
package rendezvous
