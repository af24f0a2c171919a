package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
	"github.com/lockstep/lockstep/launch/internal/rendezvous"
)

// A Rendezvous makes a launcher one of several, each of which runs the job's roles on its own node.
// All of the launchers must have the same user, [Job.ID] and Program. The launcher at the endpoint is
// the host. The host supervises all ranks under its own settings, and the job ends when the host does.
type Rendezvous struct {
	// Host and Port are the endpoint, at which the launchers meet. The host holds the port until the job
	// ends, so that no other job can take it. The ranks meet at another port.
	Host string
	Port int
	// NodeRank is this node's place among the nodes, counted from 0, or -1 to take any place.
	NodeRank int
	// Program tells jobs apart when nobody has chosen their ID. It can be any text.
	Program string
	// LastCall is how long the host waits for more nodes at the start, once it has [Job.MinNodes].
	// The default is 30 seconds.
	LastCall time.Duration
}

// runAsMember allocates this launcher's own node, joins the other launchers, and runs the node's ranks
// as the host says. If this launcher turns out to be the host, it also supervises the job.
func runAsMember(ctx context.Context, job Job, own *allocation, console *label.Console, options Options) (*Summary, error) {
	if err := runInterruptibly(ctx, options.Signals, own.acquire); err != nil {
		return nil, err
	}
	var member *rendezvous.Member
	var host *rendezvous.Host
	err := runInterruptibly(ctx, options.Signals, func(ctx context.Context) (err error) {
		member, host, err = rendezvous.Join(ctx, rendezvousConfig(job, own.workers(), console, options.Patience))
		return err
	})
	// A signal can arrive just as Join succeeds, so there may be a host and a member despite an error.
	if host != nil {
		defer startHosting(ctx, job, host, options.Requeue)()
	}
	if member != nil {
		defer member.Close()
	}
	if err != nil {
		return nil, fromRendezvousError(err)
	}
	outcome, err := member.Run(ctx, ownNode{job, own}, options.Signals, console.Abandoned())
	if err != nil {
		return nil, fromRendezvousError(err)
	}
	return fromOutcome(outcome)
}

func rendezvousConfig(job Job, workers []*cluster.Worker, console *label.Console, patience cluster.Patience) rendezvous.Config {
	config := rendezvous.Config{
		Host:        job.Rendezvous.Host,
		Port:        job.Rendezvous.Port,
		JobID:       job.ID,
		Program:     job.Rendezvous.Program,
		MinNodes:    job.MinNodes,
		MaxNodes:    job.Nodes,
		NodeName:    workers[0].Node.Name,
		NodeRank:    max(job.Rendezvous.NodeRank, rendezvous.AnyNodeRank),
		JoinTimeout: cmp.Or(patience.Timeout, defaultTimeout),
		LastCall:    cmp.Or(job.Rendezvous.LastCall, defaultLastCall),
		LostAfter:   cmp.Or(patience.LostAfter, defaultLostAfter),
		Grace:       job.Grace,
		Printf:      console.Printf,
	}
	for _, w := range workers {
		config.Roles = append(config.Roles, w.Role)
	}
	return config
}

// startHosting supervises the job in the background, and then tells the members how the job has ended.
// The returned function waits for that, and first kills the job if it is still running.
func startHosting(ctx context.Context, job Job, host *rendezvous.Host, requeuer cluster.Requeuer) (stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		console := label.NewConsole(io.Discard, host) // Every member prints the supervisor's messages.
		summary, err := newSupervisor(job, memberNodes{host}, console, host.Signals(), requeuer).run(ctx)
		_ = console.Close() // Writing to a host cannot fail.
		host.Finish(toOutcome(summary, err))
	}()
	return func() {
		cancel(errors.New("the launcher that hosts the job has failed"))
		<-done
	}
}

// A sentSummary is a summary as the host sends it. A Summary's own JSON leaves out the timelines.
type sentSummary struct {
	Summary   Summary
	Timelines [][]uint8 // by rank
}

// toOutcome converts the supervisor's results to the form in which the host sends them.
func toOutcome(summary *Summary, err error) (outcome rendezvous.Outcome) {
	if err != nil {
		outcome.Failure = rendezvous.NewFailure(err)
	}
	if f, ok := errors.AsType[*Failure](err); ok {
		outcome.Failure.Code, outcome.Failure.Rank, outcome.Failure.Where = f.Code, f.Rank, f.Where
	}
	if summary != nil {
		sent := sentSummary{Summary: *summary}
		for _, r := range summary.Ranks {
			sent.Timelines = append(sent.Timelines, r.Timeline)
		}
		outcome.Summary, _ = json.Marshal(sent) // It holds only text and finite numbers, so this cannot fail.
	}
	return outcome
}

// fromOutcome is the inverse of toOutcome.
func fromOutcome(outcome rendezvous.Outcome) (_ *Summary, err error) {
	if outcome.Failure != nil {
		err = fromRendezvousError(outcome.Failure)
	}
	if outcome.Summary == nil {
		return nil, err
	}
	var sent sentSummary
	if unreadable := json.Unmarshal(outcome.Summary, &sent); unreadable != nil {
		return nil, errors.Join(err, fmt.Errorf("cannot read the host's summary: %w", unreadable))
	}
	for i := range min(len(sent.Timelines), len(sent.Summary.Ranks)) {
		sent.Summary.Ranks[i].Timeline = sent.Timelines[i]
	}
	return &sent.Summary, err
}

// fromRendezvousError converts a failure of package rendezvous to a [*Failure]. It returns any other error as it is.
func fromRendezvousError(err error) error {
	f, ok := errors.AsType[*rendezvous.Failure](err)
	if !ok {
		return err
	}
	err = &Failure{Rank: f.Rank, Code: f.Code, Where: f.Where, text: hint.Text(f.Message)}
	if f.Fix != nil {
		err = hint.With(err, "%s", hint.Text(f.Fix))
	}
	return err
}
