package rendezvous

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/rendezvous/transport"
)

const (
	// The delay between two tries to reach the host grows from the first value to the second. So
	// launchers that start together join at once, and a long wait makes few connections.
	minDialDelay = 10 * time.Millisecond
	maxDialDelay = 2 * time.Second

	// announceWaitAfter is how long a launcher waits for others before it says so. The launchers of a
	// job usually start within this time of each other, and then print nothing.
	announceWaitAfter = 5 * time.Second
)

// Join makes this launcher a member of the job at the endpoint. If the endpoint turns out to be a port
// of this launcher, Join also returns a host, on which the caller must supervise the job. Otherwise
// the host is nil.
//
// No launcher knows beforehand whether the endpoint is its own machine. So each launcher tries to listen
// on the endpoint's port, connects to the endpoint, and learns from the welcome whether it has reached itself.
//
// If the host has rejected this launcher, the error is a [*Failure].
func Join(ctx context.Context, config Config) (*Member, *Host, error) {
	identity := transport.NewIdentity(protocolVersion, config.JobID, config.Program)
	launcherID := rand.Text()
	var host *Host
	if config.NodeRank == 0 || config.NodeRank == AnyNodeRank {
		host = listen(config, identity, launcherID)
	}
	member, err := connect(ctx, config, identity, launcherID)
	if host != nil && (err != nil || !member.isHost) {
		host.StopListening()
		host = nil
	}
	return member, host, err
}

// connect sends the host a hello, and waits for the answer.
func connect(ctx context.Context, config Config, identity *transport.Identity, launcherID string) (*Member, error) {
	lines, err := dial(ctx, config, identity)
	if err != nil {
		return nil, err
	}
	conn := newConnection(lines, sentByHost)
	conn.send(hello{
		LauncherID: launcherID,
		NodeName:   config.NodeName,
		NodeRank:   config.NodeRank,
		Roles:      config.Roles,
		MinNodes:   config.MinNodes,
		MaxNodes:   config.MaxNodes,
	})
	switch answer := (<-conn.received).(type) {
	case welcome:
		return &Member{config: config, conn: conn, isHost: answer.IsHost}, nil
	case rejected:
		err = &answer.Reason
	case nil:
		err = hostLost(config, conn.err)
	default:
		err = hostLost(config, fmt.Errorf("it answered hello with %s", answer.kind()))
	}
	conn.close()
	return nil, err
}

// refusalFixes tells the user what to do when two launchers refuse each other.
var refusalFixes = map[transport.Refusal]string{
	transport.ErrOtherJob:     "give all of a job's launchers the same {ID}, and each job its own port",
	transport.ErrOtherRelease: "install the same release of Lockstep on all nodes, and give each job its own port",
	transport.ErrOtherUser:    "give each job its own port; to run one job as several users, set " + transport.SecretVariable + " to the same random text for all of its launchers",
	transport.ErrOtherSecret:  "give each job its own port; if the launchers are of one job, set " + transport.SecretVariable + " to the same random text for all of them",
	transport.ErrOtherProgram: "give each job its own port; if the launchers are of one job, give all of them the same {ID}",
}

// dial connects to the endpoint, and tries again until a launcher listens there.
func dial(ctx context.Context, config Config, identity *transport.Identity) (*transport.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	endpoint, deadline := config.endpoint(), suspendaware.After(ctx, config.JoinTimeout)
	for start, announced := time.Now(), false; ; {
		conn, err := transport.Dial(ctx, endpoint, identity, config.LostAfter)
		if err == nil {
			return conn, nil
		}
		if refusal, refused := errors.AsType[transport.Refusal](err); refused {
			return nil, hint.With(fmt.Errorf("%s: %w", endpoint, err), refusalFixes[refusal])
		}
		if !announced && (time.Since(start) > announceWaitAfter || errors.Is(err, transport.ErrNoLauncher)) {
			announced = true
			config.Printf("waiting up to %v for the launcher at %s: %v", config.JoinTimeout, endpoint, err)
		}
		select {
		case <-time.After(min(minDialDelay+time.Since(start)/2, maxDialDelay)):
		case <-deadline:
			return nil, hint.With(fmt.Errorf("found no launcher at %s within %v: %w", endpoint, config.JoinTimeout, err),
				"start the launcher on that node with this endpoint and not localhost, and check that no other job uses the port, and no other launcher this {NodeRank}")
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func hostLost(config Config, cause error) *Failure {
	return NewFailure(hint.With(fmt.Errorf("lost the launcher at %s, which hosts the job: %w", config.endpoint(), cause),
		"start the job again, with its endpoint on the node that is least likely to go"))
}
