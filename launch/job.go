package launch

import (
	"errors"
	"fmt"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// A Job describes what to run.
type Job struct {
	Roles []Role
	// Groups say which roles share a node or spread. The others take few nodes.
	Groups []cluster.Group

	// Nodes, if it is not zero, runs all the roles with their counts on each of so many nodes.
	Nodes int
	// MinNodes lets such a job start with fewer, and go on with those that remain after a loss.
	MinNodes int
	// Rendezvous says that each of those nodes has a launcher of its own, and where they meet.
	Rendezvous *Rendezvous

	// MasterAddr and MasterPort are where the ranks meet. The defaults are the address of rank
	// 0's node and a free port there. The port of a Rendezvous also stands for a free one.
	MasterAddr string
	MasterPort int
	// ID names the job to its ranks and its log directory. The default is a random one.
	ID string

	// MaxRestarts is how often all ranks start again after a failure.
	MaxRestarts int
	// Grace is the grace period. The default is 30 seconds.
	Grace time.Duration
	// StallTimeout, if it is not zero, fails an attempt when no rank has printed for so long.
	StallTimeout time.Duration
	// HangTimeout, if it is not zero, fails an attempt when a collective has waited for so long.
	HangTimeout time.Duration
	// NoWatch leaves the ranks' Python alone, so nothing is known of who waits.
	NoWatch bool

	// Dir is where the ranks run. The default is where the engine starts its commands.
	Dir string
	// Python is the interpreter for commands that begin with "python". The default is python3.
	Python string
	// LogDir, if it is set, gets a directory for the job with two files for each rank and attempt.
	LogDir string
	// Hide keeps streams off the console, by local rank. [OtherRanks] stands for those not listed.
	Hide map[int]Streams
}

// A Role is a kind of rank.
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

const (
	defaultRole    = "default"
	defaultGrace   = 30 * time.Second
	defaultTimeout = 10 * time.Minute
)

// validate checks what package cluster does not.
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

// request asks for the job's workers, on so many nodes if it counts them.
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

func (j Job) elastic() bool { return j.MinNodes > 0 && j.MinNodes < j.Nodes }

func (j Job) hidden(localRank int) Streams {
	if streams, listed := j.Hide[localRank]; listed {
		return streams
	}
	return j.Hide[OtherRanks]
}
