// Package transport connects the launchers of one job over TLS, and carries lines of text between them.
//
// A launcher accepts another launcher only if the two agree on all of these:
//
//   - The version of the protocol, which each launcher states in its certificate.
//   - The job's id, from which both launchers derive the key of the TLS connection.
//   - The user. Launchers show this by a secret if they can have one in common. Otherwise the kernel
//     confirms it if they share a machine. If neither is possible, the user's name has to do.
//   - The program that the ranks run.
package transport
