package cluster

import (
	"context"
	"io"
	"time"
)

// Traits are what defaults depend on. An engine has them if it has a method Traits() Traits.
// The zero value suits a cluster of which nothing more is known.
type Traits struct {
	// OneMachine says that the only node is this machine. Its processes take turns on the CPUs,
	// and it is never out of reach.
	OneMachine bool
	// SharedFiles says that the nodes have this machine's files, under the same paths.
	SharedFiles bool
	// Confines says that a process cannot use more CPUs than it has reserved.
	Confines bool
	// OneGPUEach says that a process can use only one GPU, so that it must be told which.
	OneGPUEach bool
	// Refills says that an allocation takes other nodes for those that it has lost.
	Refills bool

	// HeldNodes is the size of an allocation that this process runs in, or 0.
	HeldNodes int
	// MoreRoom says how to enlarge that allocation.
	MoreRoom string
	// Warning names something about this process that will waste it.
	Warning string
}

// TraitsOf returns an engine's traits.
func TraitsOf(engine Engine) Traits {
	if e, ok := engine.(interface{ Traits() Traits }); ok {
		return e.Traits()
	}
	return Traits{}
}

// An Outlook tells of nodes that are not live. An engine has one if it has a method
// Outlook(context.Context) (Outlook, error).
type Outlook struct {
	AbsentGPUs bool // some node with GPUs is out of service
	Autoscales bool // nodes of unknown kinds may be added for a claim that waits
}

// OutlookOf returns an engine's outlook.
func OutlookOf(ctx context.Context, engine Engine) (Outlook, error) {
	if e, ok := engine.(interface {
		Outlook(context.Context) (Outlook, error)
	}); ok {
		return e.Outlook(ctx)
	}
	return Outlook{}, nil
}

// A Requeuer is an engine that can have the job that this process runs in started again.
type Requeuer interface {
	// TimeLeft returns the time until the job's limit, or why it could not be queued again.
	TimeLeft(ctx context.Context) (time.Duration, error)
	// Requeue may end this process.
	Requeue(ctx context.Context) error
}

// A Shipper is an engine that sends the nodes a copy of a directory, in which commands start.
type Shipper interface {
	// Files lists the paths in the directory that are sent, or says why it cannot be.
	Files() ([]string, error)
	// Written lists the files that commands have written in the copy on a worker's node, which keeps them.
	Written(ctx context.Context, w *Worker) ([]string, error)
}

// A Detacher is an engine whose cluster can run the driver itself.
type Detacher interface {
	// Detach starts a driver, and returns its id once it runs.
	Detach(ctx context.Context, driver Driver) (id string, err error)
	// Attach copies a driver's output to w from start to end, and returns its exit status.
	Attach(ctx context.Context, id string, w io.Writer) (code int, err error)
	// Stop returns once a driver has ended, with whether it was still running.
	Stop(ctx context.Context, id string) (stopped bool, err error)
}

// A Driver is a run of this program on the cluster, which goes on when its client has gone.
// There an engine finds the cluster by itself.
type Driver struct {
	// Args are readable by the cluster's other users.
	Args []string
	// Input is its standard input. It is not shown, so it can hold secrets.
	Input []byte
	// Grace is how long it has between SIGTERM and SIGKILL when it is stopped.
	Grace time.Duration
}
