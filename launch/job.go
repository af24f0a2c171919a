package launch

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// A Job describes what to run.
type Job struct {
	Roles []Role
	// Groups say which roles share a node, and which are spread over the nodes. Roles that are in no
	// group take as few nodes as they can.
	Groups []cluster.Group

	// Nodes, if it is not zero, is a number of nodes. Each of them runs every role, with the role's full count.
	Nodes int
	// MinNodes, if it is below Nodes, lets the job start on fewer nodes, and continue on the remaining
	// nodes after a loss.
	MinNodes int
	// Rendezvous, if it is set, says that each node has a launcher of its own, and where the launchers meet.
	Rendezvous *Rendezvous

	// MasterAddr and MasterPort are where the ranks meet. The defaults are the address of rank
	// 0's node and a free port there. A MasterPort that equals the port of the Rendezvous also
	// means a free port.
	MasterAddr string
	MasterPort int
	// ID is given to the ranks as TORCHELASTIC_RUN_ID, and names the log directory. The default is random.
	ID string

	// MaxRestarts is how often all ranks start again after a failure.
	MaxRestarts int
	// Grace is the time that ranks have between a signal to stop and SIGKILL. The default is 30 seconds.
	Grace time.Duration
	// StallTimeout, if it is not zero, fails an attempt when no rank has printed for that long.
	StallTimeout time.Duration
	// HangTimeout, if it is not zero, fails an attempt when a collective has waited for that long.
	HangTimeout time.Duration
	// NoWatch keeps the launcher from starting its observer in the ranks' Python. The launcher then cannot
	// tell which ranks are waiting, or for whom.
	NoWatch bool

	// Dir is where the ranks run. The default is where the engine starts its commands.
	Dir string
	// Python is the interpreter for commands that begin with "python". The default is python3.
	Python string
	// LogDir, if it is set, gets a directory for the job with two files for each rank and attempt.
	LogDir string
	// Hide says, by local rank, which streams to keep off the console. The key [OtherRanks] stands for all
	// ranks that are not listed.
	Hide map[int]Streams
}

// A Role is a command, together with the number of ranks that run it and their resources.
type Role struct {
	Name      string // by default "default", as in torchrun
	Command   []string
	Env       []string // NAME=value pairs
	Count     int
	Resources cluster.Resources // of each rank
}

// Streams is a set of a rank's output streams, numbered as in torchrun.
type Streams int

// The streams.
const (
	Stdout Streams = 1 << iota
	Stderr
)

// OtherRanks is the key of the default in [Job.Hide].
const OtherRanks = -1

// These defaults are documented, and are the same as those of the command's flags.
const (
	defaultRole      = "default"
	defaultGrace     = 30 * time.Second
	defaultTimeout   = 10 * time.Minute
	defaultLostAfter = 30 * time.Second
	defaultLastCall  = 30 * time.Second
)

// validate checks the parts of the job that package cluster does not check.
func (j Job) validate() error {
	for _, role := range j.Roles {
		if len(role.Command) == 0 {
			return fmt.Errorf("role %q has no command", role.Name)
		}
	}
	switch r := j.Rendezvous; {
	case j.MinNodes < 0 || j.MinNodes > j.Nodes:
		return fmt.Errorf("the job cannot have at least %d nodes and at most %d", j.MinNodes, j.Nodes)
	case j.MaxRestarts < 0 || j.Grace < 0 || j.StallTimeout < 0 || j.HangTimeout < 0:
		return errors.New("the restarts, the grace period and the timeouts cannot be negative")
	case j.MasterPort < 0 || j.MasterPort > 65535:
		return fmt.Errorf("%d is not a port", j.MasterPort)
	case j.NoWatch && j.HangTimeout > 0:
		return hint.Errorf("{HangTimeout} cannot work with {NoWatch}")
	case r == nil:
	case r.Host == "" || r.Port < 1 || r.Port > 65535 || j.MinNodes < 1 || j.ID == "":
		return errors.New("a rendezvous needs a host, a port, a number of nodes and the job's id")
	case r.NodeRank >= j.Nodes || r.NodeRank >= 0 && j.elastic():
		return fmt.Errorf("node rank %d is not one of exactly %d nodes, which count from 0", r.NodeRank, j.Nodes)
	}
	return nil
}

// request asks for the job's workers on the given number of nodes, or on any number if that is 0. With a
// rendezvous, each launcher asks only for its own node.
func (j Job) request(nodes int) cluster.Request {
	if j.Rendezvous != nil {
		nodes = 1
	}
	r := cluster.Request{Groups: j.Groups, Nodes: nodes}
	if nodes > 0 {
		r.Placement = cluster.Together
	}
	for _, role := range j.Roles {
		r.Roles = append(r.Roles, cluster.Role{Name: role.Name, Count: role.Count, Resources: role.Resources})
	}
	return r
}

// role returns the role with a name. In a rendezvous, another launcher may have roles that this one does
// not know, and of those only the name is returned.
func (j Job) role(name string) Role {
	if i := slices.IndexFunc(j.Roles, func(r Role) bool { return r.Name == name }); i >= 0 {
		return j.Roles[i]
	}
	return Role{Name: name}
}

// elastic reports whether the number of the job's nodes may vary.
func (j Job) elastic() bool { return j.MinNodes > 0 && j.MinNodes < j.Nodes }

func (j Job) hiddenStreams(localRank int) Streams {
	if streams, listed := j.Hide[localRank]; listed {
		return streams
	}
	return j.Hide[OtherRanks]
}
