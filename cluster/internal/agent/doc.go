// Package agent is what runs on a node, and the driver's end of the connection to it.
//
// An agent is the driver's own program, started with special arguments, as two processes:
//
//	engine ─▶ keeper ─▶ agent, in a session of its own ─▶ commands and function hosts
//
// Each adopts the orphans below it and outlives the other just long enough to kill them. So
// nothing survives when the engine kills the keeper, as Ray does, or when the agent is killed.
// The agent exits when its driver detaches, dies or goes silent.
//
// Calls are Connect RPCs over HTTP/2 and mutual TLS. Every process makes a key pair when it
// starts, and only public keys ever leave it: the driver's goes out in the agents' arguments,
// and each agent's comes back in its greeting, through the engine.
package agent
