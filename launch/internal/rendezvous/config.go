package rendezvous

import (
	"net"
	"strconv"
	"strings"
	"time"
)

// AnyNodeRank is the node rank of a launcher that takes whichever place the host gives it.
const AnyNodeRank = -1

// A Config describes one launcher and the job that it wants to join. No field has a default.
type Config struct {
	// Host and Port are the endpoint.
	Host string
	Port int
	// JobID and Program must be the same for all launchers of the job.
	JobID, Program string
	// MinNodes and MaxNodes bound the number of active members. They too must be the same for all.
	MinNodes, MaxNodes int

	// NodeName is the name of this launcher's node.
	NodeName string
	// NodeRank is the node's place among the active members, or [AnyNodeRank].
	NodeRank int
	// Roles has the name of the role of each rank on this node.
	Roles []string

	// JoinTimeout is how long a member waits for the host, and the host for MinNodes members.
	JoinTimeout time.Duration
	// LastCall is how long the host waits for more members at the start, once it has MinNodes.
	LastCall time.Duration
	// LostAfter is how long the other end of a connection may be silent before it counts as lost.
	LostAfter time.Duration
	// Grace is the time that ranks have between a signal to stop and SIGKILL.
	Grace time.Duration

	// Printf shows the user a line. Its format is that of hint.Textf.
	Printf func(format string, args ...any)
}

func (c Config) endpoint() string { return net.JoinHostPort(c.Host, strconv.Itoa(c.Port)) }

// listenAddress returns an address on all interfaces, unless the endpoint is spelled as a loopback
// address. It does not resolve the name, because a node's own name often resolves to loopback on
// that node and to its real address on all others.
func (c Config) listenAddress() string {
	if strings.EqualFold(c.Host, "localhost") || net.ParseIP(c.Host).IsLoopback() {
		return c.endpoint()
	}
	return ":" + strconv.Itoa(c.Port)
}
